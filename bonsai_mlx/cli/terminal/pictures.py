"""Making a picture with progress bars, and showing the picture in a terminal."""

import base64
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bonsai_mlx.base.errors import blame
from bonsai_mlx.cli.terminal import console

if TYPE_CHECKING:
    from bonsai_mlx.image import ImageModel, Picture

_KITTY_CHUNK = 4096


@blame("model")
def load_model(model: str, models_dir: Path | None = None, **keywords: Any) -> "ImageModel":
    from bonsai_mlx.hub.sources import resolve
    from bonsai_mlx.image import load

    return load(resolve(model, models_dir), **keywords)


def generate(model: "ImageModel", **request: Any) -> tuple["Picture", dict[str, float]]:
    """Return the picture, and the seconds that each stage took."""
    seconds: dict[str, float] = {}
    current, bar = "", None

    def progress(stage: str, done: int, total: int) -> None:
        nonlocal current, bar
        if stage != current:
            shown.close()
            current, bar = stage, shown.enter_context(_timed(stage, seconds))
        if bar:
            bar(done, total)

    with ExitStack() as shown:
        return model.generate(**request, progress=progress), seconds


@contextmanager
def _timed(stage: str, seconds: dict[str, float]) -> Iterator[Callable[[int, int], None] | None]:
    """Time a stage into `seconds`, and yield its progress bar, or None with no terminal."""
    start = time.perf_counter()
    with console.progress(stage) if sys.stderr.isatty() else nullcontext() as bar:
        yield bar
    seconds[stage] = round(time.perf_counter() - start, 3)
    console.note(f"{stage}: {seconds[stage]:,.1f} s", dim=True)


def present(picture: "Picture", path: Path) -> None:
    """Draw the picture if the terminal can, and print its path and its settings."""
    if sys.stdout.isatty() and (escapes := _inline(picture)):
        print(escapes, flush=True)
    console.write(str(path))
    summary = "{width}x{height}, seed {seed}, steps {steps}, {model} on {backend}"
    console.note(summary.format_map(picture.settings), dim=True)


def open_in_viewer(path: Path) -> None:
    if click.launch(str(path.absolute())):
        console.note("No viewer could be started.")


def _inline(picture: "Picture") -> str:
    """Return the escapes that draw a picture by iTerm2's or kitty's protocol, or else "".

    tmux passes on neither protocol. It also replaces both variables, so it needs no check.
    """
    names = {os.environ.get("TERM"), os.environ.get("TERM_PROGRAM")}
    data = base64.b64encode(picture.encoded()).decode()
    if names & {"iTerm.app", "WezTerm"}:
        return f"\x1b]1337;File=inline=1:{data}\a"
    if not names & {"xterm-kitty", "xterm-ghostty", "ghostty"}:
        return ""
    chunks = [data[start : start + _KITTY_CHUNK] for start in range(0, len(data), _KITTY_CHUNK)]
    # The first chunk says to show a PNG and send no reply. m=1 says that more chunks follow.
    first_parts = "".join(f"m=1;{chunk}\x1b\\\x1b_G" for chunk in chunks[:-1])
    return f"\x1b_Ga=T,f=100,q=2,{first_parts}m=0;{chunks[-1]}\x1b\\"
