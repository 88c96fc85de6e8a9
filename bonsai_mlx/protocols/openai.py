"""OpenAI's /v1/chat/completions and /v1/completions."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bonsai_mlx.base.checks import check_number
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.reply import Piece, Reply, TokenLogprob
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.fields import (
    accept_verbosity,
    finish_openai,
    form_of,
    functions_in,
    logit_bias_of,
    one_or_many,
    sampling_of,
    tool_options,
)
from bonsai_mlx.protocols.protocol import ApiRequest, Json, event, new_id
from bonsai_mlx.protocols.reasoning import Reasoning
from bonsai_mlx.protocols.transcript import Transcript, score_together
from bonsai_mlx.text.messages import assistant_message, normalize, openai_call

MAX_COPIES, MAX_CHOICES = 16, 256
MAX_ECHOED = 2_000_000  # Log-probabilities of a request's prompts, alternatives included.


class _Completion(ApiRequest):
    _id_prefix: str
    _object: str
    _chunk_object: str

    def read(self, body: Body) -> None:
        self._id = new_id(self._id_prefix)
        self.copies = check_number("n", body.raw("n", 1), int, 1, MAX_COPIES)
        streaming = body.child("stream_options", "include_obfuscation")
        self._with_usage = streaming.take("include_usage", bool, False)
        self.options = sampling_of(body, "n_predict", "max_tokens", "max_completion_tokens")
        self.options |= body.options("stop") | logit_bias_of(body, self.tokenizer)
        body.only("best_of", 1, self.copies)
        self.options |= form_of(body, body.child("response_format"))

    @abstractmethod
    def _choice(self, index: int, reply: Reply) -> Json: ...

    def whole(self, replies: list[Reply]) -> Json:
        choices = [
            {"index": n, "finish_reason": reply.finish_reason, **self._choice(n, reply)}
            for n, reply in enumerate(replies)
        ]
        return self._envelope(self._object, choices) | {"usage": self._usage(replies)}

    def closing(self, replies: list[Reply]) -> Iterator[str]:
        if self._with_usage:
            yield event(self._envelope(self._chunk_object, []) | {"usage": self._usage(replies)})
        yield "data: [DONE]\n\n"

    def _chunk(self, index: int, finish: str | None = None, **fields: Any) -> str:
        choice = {"index": index, "logprobs": None, "finish_reason": finish, **fields}
        usage = {"usage": None} if self._with_usage else {}
        return event(self._envelope(self._chunk_object, [choice]) | usage)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self, replies: list[Reply]) -> Json:
        firsts = replies[:: self.copies]  # A prompt counts once, however many copies it has.
        prompt = sum(reply.prompt_tokens for reply in firsts)
        generated = sum(reply.generated_tokens for reply in replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)},
        }


class ChatCompletion(_Completion):
    _id_prefix, _object, _chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def read(self, body: Body) -> None:
        super().read(body)
        self.prompts = [normalize(body.take("messages", list))]
        functions = functions_in(body.take("tools", list, []))
        self.options |= tool_options(functions, body.raw("tool_choice", "auto"))
        self.options |= body.options("parallel_tool_calls", "continue_final_message")
        body.only("add_generation_prompt", not self.options.get("continue_final_message"))
        self._reasoning = Reasoning(body)
        self.options |= self._reasoning.options
        self.extras["template_variables"] = self._reasoning.variables or None
        alternatives = body.take("top_logprobs", int, 0)
        if body.take("logprobs", bool, False):
            self.options["logprobs"] = alternatives
        elif alternatives:
            raise InputError("top_logprobs needs logprobs to be true.")
        body.only("modalities", ["text"])
        accept_verbosity(body)
        finish_openai(body, "prediction")
        self._calls_sent: Counter[int] = Counter()

    def _choice(self, index: int, reply: Reply) -> Json:
        ended = reply.finish_reason != "length"
        thought, text = self._reasoning.worded(
            index, reply.reasoning or "", reply.text, ended=ended
        )
        message = assistant_message(text, thought, reply.tool_calls)
        return {"message": message | {"refusal": None}, "logprobs": self._logprobs(reply.logprobs)}

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        return (
            self._chunk(n, delta={"role": "assistant", "content": ""}) for n in range(self.copies)
        )

    def piece(self, index: int, piece: Piece) -> Iterator[str]:
        calls = enumerate(piece.tool_calls, self._calls_sent[index])
        ended = piece.reply is not None and piece.reply.finish_reason != "length"
        thought, text = self._reasoning.worded(index, piece.reasoning, piece.text, ended=ended)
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
            yield self._chunk(index, piece.reply.finish_reason, delta={})

    def _logprobs(self, entries: list[TokenLogprob] | None) -> Json | None:
        def worded(entry: TokenLogprob) -> Json:
            data = list(self.tokenizer.token_bytes(entry.token_id))
            return {"token": entry.text, "logprob": entry.logprob, "bytes": data}

        if entries is None:
            return None
        content = [worded(e) | {"top_logprobs": list(map(worded, e.top))} for e in entries]
        return {"content": content, "refusal": None}


class TextCompletion(_Completion):
    _id_prefix, _object, _chunk_object = "cmpl-", "text_completion", "text_completion"

    def read(self, body: Body) -> None:
        super().read(body)
        self.prompts = one_or_many(body.raw("prompt"))
        if len(self.prompts) * self.copies > MAX_CHOICES:
            raise InputError(f"A request may ask for at most {MAX_CHOICES} completions.")
        self.options |= body.options("logprobs") | {"raw": True}
        self._echo = body.take("echo", bool, False)
        # The prompt's last step gives one token for nothing. If none is wanted, it is withheld.
        self._withholding = self.options.get("max_tokens") == 0
        if self._withholding:
            self.options["max_tokens"] = 1
        body.only("suffix", "")
        finish_openai(body)

    def prepare(self, generations: list[Generation]) -> None:
        self._transcripts = [
            Transcript(self.tokenizer, made, self.prompts[n // self.copies] if self._echo else None)
            for n, made in enumerate(generations)
        ]
        if not self._echo or (rivals := self.options.get("logprobs", False)) is False:
            return
        count = (1 + int(rivals)) * sum(made.prompt_length for made in generations)
        if count > MAX_ECHOED:
            raise InputError(
                f"This echo has {count:,} log-probabilities, and the limit is {MAX_ECHOED:,}. "
                "Send fewer prompts at a time, or lower logprobs."
            )
        if not self.stream:
            score_together(self._transcripts)
            return
        for transcript in self._transcripts:  # Any of them may be the first to be worded.
            transcript.score_prompt()

    def _choice(self, index: int, reply: Reply) -> Json:
        return self._transcripts[index].part(reply.text, reply.logprobs)

    def whole(self, replies: list[Reply]) -> Json:
        return super().whole(list(map(self._shown, replies)))

    def opening(self, prompt_tokens: int) -> list[str]:
        return []

    def piece(self, index: int, piece: Piece) -> Iterator[str]:
        text, entries = piece.text, [piece.logprob] if piece.logprob else None
        reply = piece.reply and self._shown(piece.reply)
        if reply and self._withholding:
            text, entries = reply.text, reply.logprobs
        if text or entries or reply:
            part = self._transcripts[index].part(text, entries)
            yield self._chunk(index, reply.finish_reason if reply else None, **part)

    def closing(self, replies: list[Reply]) -> Iterator[str]:
        return super().closing(list(map(self._shown, replies)))

    def _shown(self, reply: Reply) -> Reply:
        if not self._withholding:
            return reply
        logprobs: list[TokenLogprob] | None = None if reply.logprobs is None else []
        return replace(
            reply, text="", logprobs=logprobs, generated_tokens=0, finish_reason="length"
        )
