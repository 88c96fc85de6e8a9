"""A command's output: results go to stdout, and notes and progress to stderr.

Control characters are replaced, so that no text from a model or a file can steer the terminal.
"""

import dataclasses
import io
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _NoteHandler(logging.Handler):
    """Writes the package's log as notes."""

    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


def set_up() -> None:
    """Let stdout take any character, and send the package's log to stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    logger = logging.getLogger("bonsai_mlx")
    logger.handlers, logger.propagate = [_NoteHandler()], False
    logger.setLevel(logging.INFO)


def printable(text: str) -> str:
    """Drop carriage returns, and replace the other control characters but tab and newline."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def write(text: str, end: str = "\n") -> None:
    """Write to stdout. A pipe gets the text unchanged."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def note(text: str, end: str = "\n", *, dim: bool = False) -> None:
    """Write to stderr."""
    text = printable(text)
    styled = click.style(text, dim=True) if dim and not os.environ.get("NO_COLOR") else text
    click.echo(styled + end, nl=False, err=True)


def write_json(value: object) -> None:
    def plain(item: object) -> object:
        is_record = dataclasses.is_dataclass(item) and not isinstance(item, type)
        return vars(item) if is_record else str(item)

    write(json.dumps(value, default=plain))


def write_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        write("  ".join(map(str.ljust, row, widths)).rstrip())


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of (done, total) that draws a bar, or writes a few lines if piped."""
    if not sys.stderr.isatty():
        quarters_shown = 0

        def in_lines(done: int, total: int) -> None:
            nonlocal quarters_shown
            quarters = 4 * done // max(total, 1)
            if quarters > quarters_shown:
                quarters_shown = quarters
                note(f"{label}: {done / total:.0%}")

        yield in_lines
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
