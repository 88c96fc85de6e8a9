"""Ollama's /api/chat and /api/generate, which stream lines of JSON unless told not to."""

import json
import sys
import time
from abc import abstractmethod
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.reply import Piece, Reply
from bonsai_mlx.protocols import fields
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.request import ApiRequest, Json
from bonsai_mlx.protocols.timings import decode_seconds, prefill_seconds
from bonsai_mlx.text.fim import Infill
from bonsai_mlx.text.messages import Message, normalize

NDJSON = "application/x-ndjson"


def line(data: Json) -> str:
    return json.dumps(data) + "\n"


def timestamp(seconds: float) -> str:
    """A Unix time as RFC 3339 text."""
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class Stopwatch:
    """Times a request from its arrival, for `total_duration` and `load_duration`."""

    def __init__(self) -> None:
        self._start = self._loaded = time.perf_counter()

    def note_loaded(self) -> None:
        self._loaded = time.perf_counter()

    def durations(self) -> Json:
        return {
            "total_duration": _nanoseconds(time.perf_counter() - self._start),
            "load_duration": _nanoseconds(self._loaded - self._start),
        }


def _nanoseconds(seconds: float) -> int:
    return max(round(1e9 * seconds), 1)  # Clients divide by durations.


class OllamaRequest(ApiRequest):
    """What chat and generate share. As in Ollama, an unknown field is no error."""

    streams_by_default, stream_type = True, NDJSON

    def read(self, body: Body) -> None:
        self.stopwatch, self._calls_sent = Stopwatch(), 0
        self.options = fields.read_sampling(body, "max_tokens") | body.options("stop")
        if self.options.get("max_tokens") == -2:  # "Fill the context", which -1 does too.
            self.options["max_tokens"] = sys.maxsize
        self.options |= _read_format(body) | fields.read_logprobs(body)
        think = body.raw("think")
        is_level = isinstance(think, str)
        self.options |= fields.thinking_options(think) if is_level else {"think": think}
        body.ignore(*fields.LOADING, "keep_alive", "shift")

    @staticmethod
    @abstractmethod
    def is_empty(body: Body) -> bool:
        """Whether the body has no prompt, and so only asks to load or unload the model."""

    @staticmethod
    @abstractmethod
    def _content(part: Piece | Reply, calls_before: int = 0) -> Json:
        """The fields that hold a reply or a piece of one."""

    @classmethod
    def acknowledgement(cls, model: str, reason: str) -> Json:
        """The response to an empty request. The `reason` is "load" or "unload"."""
        return _head(model) | cls._content(Piece()) | {"done": True, "done_reason": reason}

    def response(self, replies: list[Reply]) -> Json:
        (reply,) = replies
        logprobs = fields.logprobs_as_json(reply.logprobs or [], self.tokenizer)
        whole = _head(self.model) | self._content(reply) | _unless_empty(logprobs=logprobs)
        return whole | self._ending(reply)

    def piece_events(self, index: int, piece: Piece) -> Iterator[str]:
        if piece.text or piece.reasoning or piece.tool_calls or piece.logprob:
            yield self._chunk(piece)
            self._calls_sent += len(piece.tool_calls)

    def end_events(self, replies: list[Reply]) -> Iterator[str]:
        yield line(_head(self.model) | self._content(Piece()) | self._ending(replies[0]))

    def keep_alive_event(self) -> str:
        return self._chunk(Piece())  # Some clients parse every line, so a blank one will not do.

    def error_event(self, status: int, message: str) -> str:
        return line(self.error_body(status, message))

    @staticmethod
    def error_body(status: int, message: str, code: str | None = None) -> Json:
        return {"error": message}

    def _chunk(self, piece: Piece) -> str:
        logprobs = fields.logprobs_as_json([piece.logprob] if piece.logprob else [], self.tokenizer)
        content = self._content(piece, self._calls_sent) | _unless_empty(logprobs=logprobs)
        return line(_head(self.model) | content | {"done": False})

    def _ending(self, reply: Reply) -> Json:
        return {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            **self.stopwatch.durations(),
            "prompt_eval_count": reply.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(prefill_seconds(reply)),
            "eval_count": reply.generated_tokens,
            "eval_duration": _nanoseconds(decode_seconds(reply)),
        }


class OllamaChat(OllamaRequest):
    """A request to /api/chat."""

    def read(self, body: Body) -> None:
        super().read(body)
        messages = normalize(_with_call_ids(list(map(_message, body.take("messages", list)))))
        self.prompts = [messages]
        if body.take("truncate", bool, True):
            self.truncatable = messages
        functions = fields.functions_in(body.take("tools", list, []))
        self.options |= fields.tool_options(functions, body.raw("tool_choice", "auto"))
        # As in Ollama, a final assistant message is continued. A grammar cannot start there.
        is_free = "schema" not in self.options and self.options["tool_choice"] in ("auto", "none")
        last = messages[-1]
        is_unfinished = last["role"] == "assistant" and "tool_calls" not in last
        self.options["continue_final_message"] = is_unfinished and is_free

    @staticmethod
    def is_empty(body: Body) -> bool:
        return body.peek("messages") in (None, [])

    @staticmethod
    def _content(part: Piece | Reply, calls_before: int = 0) -> Json:
        calls = [
            {"id": c.id, "function": {"index": n, "name": c.name, "arguments": c.arguments}}
            for n, c in enumerate(part.tool_calls, calls_before)
        ]
        extras = _unless_empty(thinking=part.reasoning, tool_calls=calls)
        return {"message": {"role": "assistant", "content": part.text, **extras}}


class OllamaGenerate(OllamaRequest):
    """A request to /api/generate: one question, a raw prompt, or the code around a cursor."""

    def read(self, body: Body) -> None:
        super().read(body)
        prompt, suffix = body.take("prompt", str, ""), body.take("suffix", str, "")
        system, images = body.take("system", str, ""), body.take("images", list, [])
        context = body.take("context", list, [])
        if body.take("template", str, ""):
            raise InputError("template is not supported. Send the whole prompt, with raw as true.")
        body.ignore("truncate")
        self.options |= _unless_empty(system=system)
        self.options["raw"] = body.take("raw", bool, False) or bool(suffix)
        if not self.options["raw"]:
            self.prompts = [[{"role": "user", "content": prompt, "images": images}]]
            self.extra_options["preceding_ids"] = context
        elif system or images or context:
            raise InputError("A raw prompt or a suffix cannot go with system, images or context.")
        else:
            self.prompts = [Infill(prompt, suffix) if suffix else prompt]

    @staticmethod
    def is_empty(body: Body) -> bool:
        return not any(body.peek(key) for key in ("prompt", "suffix", "images"))

    def prepare(self, generations: list[Generation]) -> None:
        self._prompt_ids = generations[0].tokens.copy()

    @staticmethod
    def _content(part: Piece | Reply, calls_before: int = 0) -> Json:
        return {"response": part.text} | _unless_empty(thinking=part.reasoning)

    def _ending(self, reply: Reply) -> Json:
        """Add `context`: the conversation's tokens, which a next request may send back."""
        if self.options["raw"]:
            return super()._ending(reply)
        end_of_turn = [*self.tokenizer.vocabulary.end_ids[:1], *self.tokenizer.encode("\n")]
        context = [*self._prompt_ids, *reply.token_ids, *end_of_turn]
        return super()._ending(reply) | {"context": context}


def _head(model: str) -> Json:
    return {"model": model, "created_at": timestamp(time.time())}


def _unless_empty(**values: object) -> Json:
    """The fields that have a value. Ollama leaves the others out."""
    return {key: value for key, value in values.items() if value}


def _read_format(body: Body) -> Json:
    match body.raw("format", ""):
        case "":
            return {}
        case "json":
            return {"schema": {"type": "object"}}
        case dict() as schema:
            return {"schema": schema}
    raise InputError('format must be "json" or a JSON schema.')


def _message(given: object) -> Message:
    """One of Ollama's messages, with OpenAI's names for its fields."""
    body = Body(given, "A message")
    message = {"role": body.take("role", str).lower(), "content": body.raw("content", "")}
    same = ("images", "tool_calls", "tool_call_id")
    return message | body.options(*same, "tool_name", thinking="reasoning_content")


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Pair each result that has only a `tool_name` with the first open call of that tool."""
    open_calls: list[tuple[Any, Any]] = []  # The name and the id of each.
    for message in messages:
        match message:
            case {"tool_calls": list(calls)}:
                open_calls = []
                for number, call in enumerate(calls):
                    match call:
                        case {"function": {"name": name}}:
                            call["id"] = call.get("id") or f"call_{number}"
                            open_calls.append((name, call["id"]))
            case {"tool_name": name} if not message.get("tool_call_id"):
                if found := next((call for call in open_calls if call[0] == name), None):
                    open_calls.remove(found)
                    message["tool_call_id"] = found[1]
    return messages
