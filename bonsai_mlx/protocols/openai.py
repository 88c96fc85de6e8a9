"""OpenAI's /v1/chat/completions and /v1/completions."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

from bonsai_mlx.base.checks import check_number
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.reply import Piece, Reply, TokenLogprob
from bonsai_mlx.protocols import fields
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.completion_choice import TextChoice, score_prompts
from bonsai_mlx.protocols.reasoning import ChatReasoning
from bonsai_mlx.protocols.request import ApiRequest, Json, event, new_id, withheld
from bonsai_mlx.protocols.timings import timings
from bonsai_mlx.text.fim import Infill
from bonsai_mlx.text.messages import assistant_message, normalize, openai_call

MAX_N, MAX_CHOICES = 16, 256  # For each prompt, and for a whole request.
MAX_ECHOED = 2_000_000  # Log-probabilities of a request's prompts, alternatives included.


class _Completion(ApiRequest):
    """What chat and text completions share: sampling fields, choices, chunks and usage."""

    _id_prefix: str
    _object: str
    _chunk_object: str

    def read(self, body: Body) -> None:
        self._id = new_id(self._id_prefix)
        self.num_choices = check_number("n", body.raw("n", 1), int, 1, MAX_N)
        streaming = body.child("stream_options", "include_obfuscation")
        self._with_usage = streaming.take("include_usage", bool, False)
        length_fields = ("n_predict", "max_tokens", "max_completion_tokens")
        self.options = fields.read_sampling(body, *length_fields)
        self.options |= body.options("stop") | fields.read_logit_bias(body, self.tokenizer)
        body.accept_only("best_of", 1, self.num_choices)
        self.options |= fields.read_constraint(body, body.child("response_format"))

    @abstractmethod
    def _choice(self, index: int, reply: Reply) -> Json: ...

    def response(self, replies: list[Reply]) -> Json:
        choices = [
            {"index": n, "finish_reason": reply.finish_reason, **self._choice(n, reply)}
            for n, reply in enumerate(replies)
        ]
        return self._envelope(self._object, choices) | self._totals(replies)

    def end_events(self, replies: list[Reply]) -> Iterator[str]:
        if self._with_usage:
            yield event(self._envelope(self._chunk_object, []) | self._totals(replies))
        yield "data: [DONE]\n\n"

    def _chunk(self, index: int, reply: Reply | None = None, **content: Any) -> str:
        """A chunk of the choice `index`. Its last chunk has the `reply`."""
        finish = reply.finish_reason if reply else None
        choice = {"index": index, "logprobs": None, "finish_reason": finish, **content}
        extras: Json = {"usage": None} if self._with_usage else {}
        if reply:
            extras["timings"] = timings(reply)
        return event(self._envelope(self._chunk_object, [choice]) | extras)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self._id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices}

    def _totals(self, replies: list[Reply]) -> Json:
        return {"usage": self._usage(replies), "timings": timings(replies[0])}

    def _usage(self, replies: list[Reply]) -> Json:
        firsts = replies[:: self.num_choices]  # A prompt counts once, however many choices.
        prompt = sum(reply.prompt_tokens for reply in firsts)
        generated = sum(reply.generated_tokens for reply in replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)},
        }


class ChatCompletion(_Completion):
    """A request to /v1/chat/completions."""

    _id_prefix, _object, _chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def read(self, body: Body) -> None:
        super().read(body)
        self.prompts = [normalize(body.take("messages", list))]
        functions = fields.functions_in(body.take("tools", list, []))
        self.options |= fields.tool_options(functions, body.raw("tool_choice", "auto"))
        self.options |= body.options("parallel_tool_calls", "continue_final_message")
        body.accept_only("add_generation_prompt", not self.options.get("continue_final_message"))
        self._reasoning = ChatReasoning(body)
        self.options |= self._reasoning.options
        self.extra_options["template_variables"] = self._reasoning.variables or None
        self.options |= fields.read_logprobs(body)
        body.accept_only("modalities", ["text"])
        fields.accept_verbosity(body)
        fields.finish_openai(body, "prediction")
        self._calls_sent: Counter[int] = Counter()

    def _choice(self, index: int, reply: Reply) -> Json:
        ended = reply.finish_reason != "length"
        thought, text = self._reasoning.place(index, reply.reasoning or "", reply.text, ended=ended)
        message = assistant_message(text, thought, reply.tool_calls)
        return {"message": message | {"refusal": None}, "logprobs": self._logprobs(reply.logprobs)}

    def start_events(self, prompt_tokens: int) -> Iterator[str]:
        for index in range(self.num_choices):
            yield self._chunk(index, delta={"role": "assistant", "content": ""})

    def piece_events(self, index: int, piece: Piece) -> Iterator[str]:
        calls = enumerate(piece.tool_calls, self._calls_sent[index])
        ended = piece.reply is not None and piece.reply.finish_reason != "length"
        thought, text = self._reasoning.place(index, piece.reasoning, piece.text, ended=ended)
        delta = {
            "reasoning_content": thought,
            "content": text,
            "tool_calls": [openai_call(call) | {"index": n} for n, call in calls],
        }
        self._calls_sent[index] += len(piece.tool_calls)
        if any(delta.values()) or piece.logprob:
            logprobs = self._logprobs([piece.logprob] if piece.logprob else None)
            yield self._chunk(index, delta={k: v for k, v in delta.items() if v}, logprobs=logprobs)
        if piece.reply:
            yield self._chunk(index, piece.reply, delta={})

    def _logprobs(self, entries: list[TokenLogprob] | None) -> Json | None:
        if entries is None:
            return None
        return {"content": fields.logprobs_as_json(entries, self.tokenizer), "refusal": None}


class TextCompletion(_Completion):
    """A request to /v1/completions: raw prompts, which may be echoed with log-probabilities."""

    _id_prefix, _object, _chunk_object = "cmpl-", "text_completion", "text_completion"

    def read(self, body: Body) -> None:
        super().read(body)
        self.prompts = fields.one_or_many(body.raw("prompt"))
        if len(self.prompts) * self.num_choices > MAX_CHOICES:
            raise InputError(f"A request may ask for at most {MAX_CHOICES} completions.")
        self.options |= body.options("logprobs") | {"raw": True}
        self._echo = body.take("echo", bool, False)
        self._withholding = self.options.get("max_tokens") == 0
        if self._withholding:
            self.options["max_tokens"] = 1
        if suffix := body.take("suffix", str, ""):
            if self._echo:
                raise InputError("echo cannot go with a suffix.")
            self.prompts = [Infill(cast(str, prompt), suffix) for prompt in self.prompts]
        fields.finish_openai(body)

    def prepare(self, generations: list[Generation]) -> None:
        self._choices = []
        for index, made in enumerate(generations):
            echoed = self.prompts[index // self.num_choices] if self._echo else None
            self._choices.append(TextChoice(self.tokenizer, made, echoed))
        alternatives = self.options.get("logprobs", False)
        if not self._echo or alternatives is False:
            return
        count = (1 + int(alternatives)) * sum(made.prompt_length for made in generations)
        if count > MAX_ECHOED:
            raise InputError(
                f"This echo has {count:,} log-probabilities, and the limit is {MAX_ECHOED:,}. "
                "Send fewer prompts at a time, or lower logprobs."
            )
        score_prompts(self._choices, share=not self.stream)

    def _choice(self, index: int, reply: Reply) -> Json:
        return self._choices[index].part(reply.text, reply.logprobs)

    def response(self, replies: list[Reply]) -> Json:
        return super().response(list(map(self._visible, replies)))

    def piece_events(self, index: int, piece: Piece) -> Iterator[str]:
        text, entries = piece.text, [piece.logprob] if piece.logprob else None
        reply = self._visible(piece.reply) if piece.reply else None
        if reply and self._withholding:
            text, entries = reply.text, reply.logprobs
        if text or entries or reply:
            part = self._choices[index].part(text, entries)
            yield self._chunk(index, reply, **part)

    def end_events(self, replies: list[Reply]) -> Iterator[str]:
        return super().end_events(list(map(self._visible, replies)))

    def _visible(self, reply: Reply) -> Reply:
        """The reply as the client sees it, which is empty if max_tokens was 0."""
        return withheld(reply) if self._withholding else reply
