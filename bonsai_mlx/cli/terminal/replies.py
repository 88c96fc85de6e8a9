"""A reply as plain text, and the notes that follow it."""

from typing import TYPE_CHECKING

from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.base.files import parse_json
from bonsai_mlx.cli.terminal import console

if TYPE_CHECKING:
    from bonsai_mlx.engine.options import Options
    from bonsai_mlx.engine.reply import Piece, Reply


class PlainView:
    """Writes a reply's text to stdout, and its reasoning to stderr."""

    def __init__(self) -> None:
        self._reasoning = self._writing = False  # Whether stderr, and stdout, are in mid-line.

    def add(self, piece: "Piece") -> None:
        self.add_reasoning(piece)
        self._writing = self._writing or bool(piece.text or piece.reply)
        console.write(piece.text, end="")

    def add_reasoning(self, piece: "Piece") -> None:
        """Write the piece's reasoning, and a blank line where the answer starts."""
        if piece.reasoning or (self._reasoning and piece.text):
            self._reasoning = not piece.text
            console.note(piece.reasoning, end="" if self._reasoning else "\n\n", dim=True)

    def close(self) -> None:
        if self._reasoning:
            console.note("")
        if self._writing:
            console.write("")


def statistics(reply: "Reply") -> str:
    cached = f" ({reply.cached_tokens:,} cached)" if reply.cached_tokens else ""
    return (
        f"{reply.prompt_tokens:,} prompt tokens{cached} at {reply.prompt_tps:,.1f}/s, "
        f"{reply.generated_tokens:,} generated at {reply.generation_tps:,.1f}/s, on {reply.backend}"
    )


def report_cut(
    reply: "Reply", options: "Options", context: int, setting: str = "--max-tokens"
) -> None:
    """Tell the user if the reply was cut. Under a schema, regex or grammar, raise an error."""
    if reply.stop is not None and options.schema is not None:
        parse_json(reply.text, f"The reply, cut at the stop string {reply.stop!r},", BonsaiError)
    if reply.finish_reason != "length":
        return
    if reply.prompt_tokens + reply.generated_tokens >= context:
        notice = f"The reply was cut: the context of {context:,} tokens is full."
    else:
        notice = (
            f"The reply was cut at {reply.generated_tokens:,} tokens; {setting} sets the limit."
        )
    if any(form is not None for form in (options.schema, options.regex, options.grammar)):
        raise BonsaiError(notice)
    console.note(notice)
