"""What `image` and `repl` share: their flags, and how they show progress and a picture."""

import base64
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bonsai_mlx.cli.flags import completion, options
from bonsai_mlx.cli.flags.settings import Group, setting
from bonsai_mlx.cli.terminal import console
from bonsai_mlx.hub import DEFAULT_IMAGE_MODEL

if TYPE_CHECKING:
    from bonsai_mlx.image import ImageModel, Picture

_KITTY_CHUNK = 4096


def _usual_model() -> str:
    """BONSAI_MODEL is most often a language model, and then has no say."""
    from bonsai_mlx.hub.sources import is_image

    model = os.environ.get("BONSAI_MODEL")
    return model if model and (model == "demo" or is_image(model)) else DEFAULT_IMAGE_MODEL


exact = setting(
    "--exact", is_flag=True, help="Make up for int8 rounding in pictures, in twice the time."
)
loading = Group(
    setting(
        "-m",
        "--model",
        envvar="BONSAI_IMAGE_MODEL",
        metavar="MODEL",
        shell_complete=completion.image_models,
        default=_usual_model,
        help="image-ternary (the default), image-1bit, a Hub repo, a folder, or demo (noise).",
    ),
    setting(
        "--backend",
        metavar="NAME",
        shell_complete=completion.backends,
        help="auto (the default), metal, mlx, cpu, cpu:TIER or reference.",
    ),
    options.threads,
    exact,
    click.option("--cpu-te", "cpu_encoder", is_flag=True, help="Encode the prompt on the CPU."),
)
settings = Group(
    setting("--seed", type=int, metavar="N", help="[default: a new one for each picture]"),
    click.option("--steps", type=int, metavar="N", help="[default: 4]"),
    click.option("--width", type=int, metavar="N", help="A multiple of 16.  [default: 512]"),
    click.option("--height", type=int, metavar="N", help="A multiple of 16.  [default: 512]"),
    click.option("--size", metavar="WxH", help="Both at once; one number makes a square."),
)
out = click.option(
    "-o",
    "--out",
    "--output",
    type=click.Path(readable=False),
    metavar="PATH",
    help="A .png, .jpg or .webp file, or a folder.  [default: bonsai-SEED.png]",
)
viewer = click.option("--open", "in_viewer", is_flag=True, help="Open it in the system's viewer.")


def keywords(given: dict[str, Any]) -> dict[str, int]:
    """The flags of `settings` as those of `generate`."""
    from bonsai_mlx.image.request import parse_size

    picked = settings.pick(given)
    if "size" not in picked:
        return picked
    if picked.keys() & {"width", "height"}:
        raise click.UsageError("Give --size, or --width and --height, but not both.")
    return parse_size(picked.pop("size")) | picked


def paint(model: "ImageModel", **request: Any) -> tuple["Picture", dict[str, float]]:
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
    """Yield the stage's bar, if there is a terminal, and at its end add its time to `seconds`."""
    start = time.perf_counter()
    with console.progress(stage) if sys.stderr.isatty() else nullcontext() as bar:
        yield bar
    seconds[stage] = round(time.perf_counter() - start, 3)
    console.note(f"{stage}: {seconds[stage]:,.1f} s", dim=True)


def present(picture: "Picture", path: Path) -> None:
    """Show it where the terminal can, and print its path."""
    if sys.stdout.isatty() and (escapes := _inline(picture)):
        print(escapes, flush=True)
    console.write(str(path))
    summary = "{width}x{height}, seed {seed}, steps {steps}, {model} on {backend}"
    console.note(summary.format_map(picture.settings), dim=True)


def open_in_viewer(path: Path) -> None:
    if click.launch(str(path.absolute())):
        console.note("No viewer could be started.")


def _inline(picture: "Picture") -> str:
    """Inside tmux, which passes on neither protocol, these variables are its own."""
    names = {os.environ.get("TERM"), os.environ.get("TERM_PROGRAM")}
    data = base64.b64encode(picture.encoded()).decode()
    if names & {"iTerm.app", "WezTerm"}:
        return f"\x1b]1337;File=inline=1:{data}\a"
    if not names & {"xterm-kitty", "xterm-ghostty", "ghostty"}:
        return ""
    chunks = [data[start : start + _KITTY_CHUNK] for start in range(0, len(data), _KITTY_CHUNK)]
    return "".join(
        f"\x1b_G{'' if n else 'a=T,f=100,q=2,'}m={int(n + 1 < len(chunks))};{chunk}\x1b\\"
        for n, chunk in enumerate(chunks)
    )
