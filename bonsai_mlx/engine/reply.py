"""The results of a generation: a whole `Reply`, and the `Piece` that each token adds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from bonsai_mlx.base import display
from bonsai_mlx.text.parser import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class TokenLogprob:
    """A token's natural log-probability, before any bias, mask or temperature.

    `top` has the likeliest tokens at the same position.
    """

    token_id: int
    text: str
    logprob: float
    top: list["TokenLogprob"]


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A whole reply. `token_ids` leaves out the end token; `generated_tokens` counts it."""

    text: str
    reasoning: str | None
    tool_calls: list[ToolCall]
    token_ids: list[int]
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    finish_reason: FinishReason
    stop: str | None  # The stop string that ended the reply, if any did.
    backend: str
    kv: str  # The precision of the KV cache.
    prompt_tps: float
    generation_tps: float
    logprobs: list[TokenLogprob] | None
    logits_sha256: str | None

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        lines = [self.text, *(f"{call.name}({call.arguments})" for call in self.tool_calls)]
        note = f"{self.generated_tokens:,} tokens at {self.generation_tps:,.0f}/s on {self.backend}"
        body = "\n".join(filter(None, lines))
        return display.card("", body, f"{note}; {self.finish_reason}", self.reasoning or "")


@dataclass(frozen=True, kw_only=True)
class Piece:
    """What one token added to a reply, which may be nothing yet. The last piece has the `reply`."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_id: int | None = None
    logprob: TokenLogprob | None = None
    reply: Reply | None = None


def final_reply(pieces: Iterable[Piece]) -> Reply:
    """Read a stream to its end, and return its reply."""
    return next(piece.reply for piece in list(pieces) if piece.reply)
