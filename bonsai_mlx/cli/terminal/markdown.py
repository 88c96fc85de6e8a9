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
_REST = 10  # A block that is slow to draw, such as a long table, waits this many times as long.
_SHORT = 1000  # Characters that are quicker to draw again than to cut.
_CODE_LINES = 30  # Kept of a long fence, for the highlighter to know where it is.


class ReplyView:
    """Streams Markdown. Lines that have settled scroll away, and finished blocks are forgotten."""

    def __init__(self) -> None:
        self._plain = PlainView()
        self._console = Console()
        self._live: Live | None = None
        self._text, self._settled, self._due = "", 0, 0.0

    def add(self, piece: Piece) -> None:
        if not sys.stdout.isatty() or self._console.is_dumb_terminal:
            self._plain.add(piece)
            return
        self._plain.add_reasoning(piece)
        self._text += piece.text
        if self._text and time.monotonic() > self._due:
            self._draw(max(1, min(12, self._console.height - 2)))

    def close(self) -> None:
        self._plain.close()
        if self._text:
            self._draw(0)
        if self._live:
            self._live.stop()
            self._console.print()

    def _draw(self, moving: int) -> None:
        start = time.monotonic()
        if not self._live:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        markdown = _parsed(self._text)
        lines = self._rendered(markdown)
        first, self._settled = self._settled, max(self._settled, len(lines) - moving)
        forgotten = self._forget_finished(markdown, lines) if len(self._text) > _SHORT else 0
        self._live.update(SegmentLines(lines[self._settled :], new_lines=True))
        if self._settled > first:
            self._console.print(SegmentLines(lines[first : self._settled], new_lines=True), end="")
        self._live.refresh()
        self._settled -= forgotten
        now = time.monotonic()
        self._due = now + max(_REDRAW, _REST * (now - start))

    def _forget_finished(self, markdown: Markdown, lines: list[list[Segment]]) -> int:
        """Settle all before the unfinished block, and drop its text. Return how many lines went."""
        if not (rest := _unfinished(markdown)):
            return 0
        kept = self._rendered(_parsed(rest))
        gone = len(lines) - len(kept)
        # A list or a fence opens with a blank line. Any other change means that context was lost.
        if not kept or kept[1:] != lines[gone + 1 :]:
            return 0
        self._text, self._settled = rest, max(self._settled, gone + (kept[0] != lines[gone]))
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
    """The text from the last block or list item on, if that is less. A long fence is shortened."""
    lines = markdown.markup.split("\n")
    whole = len(lines) - 1  # The last line may yet turn out to start no block.
    start, stop, kind = 0, 0, ""
    for token in markdown.parsed:
        if token.level == (token.type == "list_item_open") and token.map and token.map[0] < whole:
            (start, stop), kind = token.map, token.type
    if kind == "fence" and stop - start > _CODE_LINES + 1:
        return "\n".join([lines[start], *lines[stop - _CODE_LINES :]])
    return "\n".join(lines[start:]) if start else ""
