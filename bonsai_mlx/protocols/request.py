"""The base class of every protocol's request, and the format of server-sent events."""

import json
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from bonsai_mlx.base.checks import check_number
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import Prompt
from bonsai_mlx.engine.reply import Piece, Reply
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.store import ResponseStore
from bonsai_mlx.text.messages import Message, Parts, normalize
from bonsai_mlx.text.tokenizer import Tokenizer

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
TOO_LONG = "context_length_exceeded"

# mlx-lm's and llama.cpp's fields for how many tokens a penalty looks back.
_WINDOWS = (
    "repetition_context_size", "repeat_last_n", "presence_context_size", "frequency_context_size",
)  # fmt: skip


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


def event(data: Json) -> str:
    """Format a server-sent event, named after the data's `type` if there is one.

    JSON escapes every line break, so no text can forge another event.
    """
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def withheld(reply: Reply) -> Reply:
    """The reply to a request for no tokens. The engine generates one, which prefill gives free."""
    empty = replace(reply, text="", token_ids=[], generated_tokens=0, finish_reason="length")
    return empty if reply.logprobs is None else replace(empty, logprobs=[])


def segments(part: Piece | Reply) -> Iterator[tuple[str, Any]]:
    """A piece's or a reply's contents, in order, as (reasoning | text | call, value)."""
    if part.reasoning:
        yield "reasoning", part.reasoning
    if part.text:
        yield "text", part.text
    for call in part.tool_calls:
        yield "call", call


class ApiRequest(ABC):
    """A request in one API's wire format.

    A subclass reads the body into `prompts` and `options`. It then formats the replies, either as
    one `response` or as a stream of `start_events`, `piece_events` and `end_events`.
    """

    prompts: list[Prompt]
    options: Json
    streams_by_default, stream_type = False, "text/event-stream; charset=utf-8"
    length_field = "max_tokens"
    num_choices = 1  # For each prompt: OpenAI's n.
    truncatable: list[Message] | None = None  # The prompt, if its old turns may be dropped.
    turns_left_out = 0

    def __init__(
        self, body: Body, model: str, tokenizer: Tokenizer, store: ResponseStore | None = None
    ) -> None:
        self.model, self.tokenizer, self.created = model, tokenizer, int(time.time())
        self.store = store or ResponseStore()
        self.stream = body.take("stream", bool, self.streams_by_default)
        body.take("model", str, "")  # Any name will do: clients often insist on their own.
        body.merge("options", num_predict=self.length_field)  # Ollama's clients put sampling there.
        self.extra_options: Json = {}  # Fields of `Options` that are not keywords of `generate`.
        for name, window in body.options(*_WINDOWS).items():
            option = "repeat_last_n" if name == "repetition_context_size" else name
            self.extra_options[option] = check_number(name, window, int, -1, math.inf)
        self.read(body)

    def has_images(self) -> bool:
        """Whether building the prompts may read an image. Nothing is decoded to find out."""
        chats = [p for p in self.prompts if isinstance(p, list) and p and isinstance(p[0], dict)]
        with suppress(InputError):  # Building the prompt reports it, before any image is read.
            return any(isinstance(m["content"], Parts) for chat in chats for m in normalize(chat))
        return False

    @abstractmethod
    def read(self, body: Body) -> None:
        """Set the prompts and options, and refuse what is left of the body."""

    @abstractmethod
    def response(self, replies: list[Reply]) -> Json:
        """The response's body, for a request that is not streamed."""

    def start_events(self, prompt_tokens: int) -> Iterable[str]:
        """The events that begin a stream."""
        return []

    @abstractmethod
    def piece_events(self, index: int, piece: Piece) -> Iterable[str]:
        """The events, if any, for one token of the reply numbered `index`."""

    @abstractmethod
    def end_events(self, replies: list[Reply]) -> Iterable[str]:
        """The events that end a stream."""

    def prepare(self, generations: list[Generation]) -> None:  # noqa: B027
        """Inspect or adjust the generations before they run."""

    def abandon(self) -> None:  # noqa: B027
        """Clean up after a stream that was cut short."""

    def keep_alive_event(self) -> str:
        """The event that tells a client that a silent stream is still open."""
        return ": keep-alive\n\n"

    def error_event(self, status: int, message: str) -> str:
        """The event for an error after the stream has begun."""
        return event(self.error_body(status, message))

    @staticmethod
    def error_body(status: int, message: str, code: str | None = None) -> Json:
        """An error in this API's shape. The default is OpenAI's."""
        kind = _ERROR_TYPES.get(status, "invalid_request_error") if status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}
