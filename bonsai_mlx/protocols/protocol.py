"""What the dialects have in common: the call that each makes of a body, and their event format."""

import json
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from bonsai_mlx.base.checks import check_number
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import Prompt
from bonsai_mlx.engine.reply import Piece, Reply
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.store import ResponseStore
from bonsai_mlx.text.messages import Message
from bonsai_mlx.text.tokenizer import Tokenizer

Json = dict[str, Any]

# The names that OpenAI and Anthropic give alike.
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
TOO_LONG = "context_length_exceeded"

# How many tokens a penalty looks back, as mlx-lm and llama.cpp say it, and as `Options` does.
_WINDOWS = {
    "repetition_context_size": "repeat_last_n",
    **{name: name for name in ("repeat_last_n", "presence_context_size", "frequency_context_size")},
}


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


def event(data: Json, *, named: bool = False) -> str:
    """A server-sent event. JSON escapes every line break, so no text can forge another."""
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n"


def segments(part: Piece | Reply) -> Iterator[tuple[str, Any]]:
    """A piece's or a reply's contents, in order, as (reasoning | text | call, value)."""
    if part.reasoning:
        yield "reasoning", part.reasoning
    if part.text:
        yield "text", part.text
    for call in part.tool_calls:
        yield "call", call


class ApiRequest(ABC):
    """One request. A dialect fills in the prompts and options, and words the results."""

    prompts: list[Prompt]
    options: Json
    length_field = "max_tokens"
    copies = 1  # Replies for each prompt.
    trimmable: list[Message] | None = None  # The one prompt, if its old turns may be left out.
    turns_left_out = 0

    def __init__(
        self, body: Body, model: str, tokenizer: Tokenizer, store: ResponseStore | None = None
    ) -> None:
        self.model, self.tokenizer, self.created = model, tokenizer, int(time.time())
        self.store = store or ResponseStore()
        self.stream = body.take("stream", bool, False)
        body.take("model", str, "")  # Any name will do: clients often insist on one of their own.
        body.lift("options", num_predict=self.length_field)  # Ollama's clients put sampling there.
        self.extras: Json = {}  # Fields of `Options` that are not keywords of `generate`.
        for name, option in _WINDOWS.items():
            if (window := body.raw(name)) is not None:
                self.extras[option] = check_number(name, window, int, -1, math.inf)
        self.read(body)

    @abstractmethod
    def read(self, body: Body) -> None:
        """Set the prompts and options, and refuse what is left of the body."""

    @abstractmethod
    def whole(self, replies: list[Reply]) -> Json:
        """The answer that is not streamed."""

    @abstractmethod
    def opening(self, prompt_tokens: int) -> Iterable[str]:
        """The events that begin a stream."""

    @abstractmethod
    def piece(self, index: int, piece: Piece) -> Iterable[str]:
        """The events, if any, for one token of the reply numbered `index`."""

    @abstractmethod
    def closing(self, replies: list[Reply]) -> Iterable[str]:
        """The events that end a stream."""

    def prepare(self, generations: list[Generation]) -> None:  # noqa: B027
        """See the generations before they run."""

    def abandon(self) -> None:  # noqa: B027
        """Learn that a stream was cut short."""

    def keep_alive(self) -> str:
        """What tells a client that a silent stream is still open."""
        return ": keep-alive\n\n"

    def failure(self, status: int, message: str) -> str:
        """The event for an error after the stream has begun."""
        return event(self.error(status, message))

    @staticmethod
    def error(status: int, message: str, code: str | None = None) -> Json:
        kind = ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}
