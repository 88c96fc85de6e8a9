"""A reply in a chat: Markdown on a terminal, and plain text through a pipe."""

import sys
import time

from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines

from bonsai_mlx.cli import console
from bonsai_mlx.cli.replies import PlainView
from bonsai_mlx.engine.reply import Piece

_REDRAW = 0.08  # Seconds. Markdown takes time from the model, so it is not drawn for each token.


class ReplyView:
    """Streams Markdown. Lines that have settled scroll away, and only the last few are redrawn."""

    def __init__(self) -> None:
        self._plain = PlainView()
        self._console = Console()
        self._live: Live | None = None
        self._text, self._settled, self._drawn_at = "", 0, 0.0

    def add(self, piece: Piece) -> None:
        if not sys.stdout.isatty() or self._console.is_dumb_terminal:
            self._plain.add(piece)
            return
        self._plain.add_reasoning(piece)
        self._text += piece.text
        if self._text and time.monotonic() - self._drawn_at > _REDRAW:
            self._draw(max(1, min(12, self._console.height - 2)))

    def close(self) -> None:
        self._plain.close()
        if self._text:
            self._draw(0)
        if self._live:
            self._live.stop()
            self._console.print()

    def _draw(self, moving: int) -> None:
        if not self._live:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        markdown = Markdown(console.printable(self._text), code_theme="ansi_dark", hyperlinks=False)
        # Markdown turns "&#27;" into an escape, so the text is cleaned again after it.
        lines = [
            [Segment(console.printable(segment.text), segment.style) for segment in line]
            for line in self._console.render_lines(markdown, pad=False)
        ]
        settled = max(self._settled, len(lines) - moving)
        self._live.update(SegmentLines(lines[settled:], new_lines=True))
        if settled > self._settled:
            self._console.print(
                SegmentLines(lines[self._settled : settled], new_lines=True), end=""
            )
        self._live.refresh()
        self._settled, self._drawn_at = settled, time.monotonic()
