"""What a generation gives back."""

from dataclasses import dataclass, field
from typing import Literal

from bonsai_mlx.text.parser import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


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
    stop: str | None  # The stop string that ended it, if one did.
    backend: str
    prompt_tps: float
    generation_tps: float
    logits_sha256: str | None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class Piece:
    """What one token added to a reply, which may be nothing yet. The last piece has the `reply`."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_id: int | None = None
    reply: Reply | None = None
