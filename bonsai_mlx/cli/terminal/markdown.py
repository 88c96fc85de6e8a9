"""A reply in a chat: Markdown on a terminal, and plain text through a pipe."""

import sys
import time

from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines

from bonsai_mlx.cli.terminal import console
from bonsai_mlx.cli.terminal.replies import PlainView
from bonsai_mlx.engine.reply import Piece

_REDRAW = 0.08  # Seconds. Markdown takes time from the model, so it is not drawn for each token.
_REST = 10  # After a slow draw, as of a long table, wait this many times as long as the draw took.
_SHORT = 1000  # Up to this many characters are quicker to draw again than to cut.
_CODE_LINES = 30  # Lines kept from the end of a long code block, as the highlighter's context.


class ReplyView:
    """Draws a reply as Markdown while it streams.

    Later text can change how earlier text is drawn, so the last few lines are redrawn in place.
    The lines above them are *settled*: they were printed once, and scroll away. The text of
    finished blocks is dropped, so that a draw does not cost more as the reply grows.
    """

    def __init__(self) -> None:
        self._plain = PlainView()
        self._console = Console()
        self._live: Live | None = None
        self._text = ""  # The part of the reply that has not been dropped.
        self._settled = 0  # How many of that text's lines are settled.
        self._next_draw = 0.0

    def add(self, piece: Piece) -> None:
        if not sys.stdout.isatty() or self._console.is_dumb_terminal:
            self._plain.add(piece)
            return
        self._plain.add_reasoning(piece)
        self._text += piece.text
        if self._text and time.monotonic() > self._next_draw:
            self._draw(max(1, min(12, self._console.height - 2)))

    def close(self) -> None:
        self._plain.close()
        if self._text:
            self._draw(0)
        if self._live:
            self._live.stop()
            self._console.print()

    def _draw(self, live_lines: int) -> None:
        """Settle all but the last `live_lines` lines, and redraw the rest."""
        start = time.monotonic()
        if not self._live:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        markdown = _parsed(self._text)
        lines = self._rendered(markdown)
        first = self._settled
        self._settled = max(first, len(lines) - live_lines)
        forgotten = self._forget_finished(markdown, lines) if len(self._text) > _SHORT else 0
        self._live.update(SegmentLines(lines[self._settled :], new_lines=True))
        if self._settled > first:
            self._console.print(SegmentLines(lines[first : self._settled], new_lines=True), end="")
        self._live.refresh()
        self._settled -= forgotten
        now = time.monotonic()
        self._next_draw = now + max(_REDRAW, _REST * (now - start))

    def _forget_finished(self, markdown: Markdown, lines: list[list[Segment]]) -> int:
        """Settle the finished blocks and drop their text. Return how many lines were dropped."""
        if not (rest := _unfinished(markdown)):
            return 0
        kept = self._rendered(_parsed(rest))
        gone = len(lines) - len(kept)
        # A list or a fence opens with a blank line. Any other change means that context was lost.
        if not kept or kept[1:] != lines[gone + 1 :]:
            return 0
        first_unchanged = gone if kept[0] == lines[gone] else gone + 1
        self._text, self._settled = rest, max(self._settled, first_unchanged)
        return gone

    def _rendered(self, markdown: Markdown) -> list[list[Segment]]:
        # Markdown turns "&#27;" into an escape, so the text is cleaned again after it.
        return [
            [Segment(console.printable(segment.text), segment.style) for segment in line]
            for line in self._console.render_lines(markdown, pad=False)
        ]


def _parsed(text: str) -> Markdown:
    return Markdown(console.printable(text), code_theme="ansi_dark", hyperlinks=False)


def _unfinished(markdown: Markdown) -> str:
    """Return the text from the last block or list item on, or "" if nothing can be dropped.

    A long code block is cut to its opening fence and its last lines.
    """
    lines = markdown.markup.split("\n")
    whole = len(lines) - 1  # The last line may yet turn out to start no block.
    start, stop, kind = 0, 0, ""
    for token in markdown.parsed:
        outermost = 1 if token.type == "list_item_open" else 0  # An item is inside its list.
        if token.level == outermost and token.map and token.map[0] < whole:
            (start, stop), kind = token.map, token.type
    if kind == "fence" and stop - start > _CODE_LINES + 1:
        return "\n".join([lines[start], *lines[stop - _CODE_LINES :]])
    return "\n".join(lines[start:]) if start else ""
