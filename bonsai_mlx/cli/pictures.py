"""What `image` and `repl` share: their flags, the progress, and where a picture goes."""

import base64
import itertools
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bonsai_mlx.base.checks import check_path
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import atomic_write
from bonsai_mlx.cli import completion, console, options
from bonsai_mlx.cli.settings import Group, setting
from bonsai_mlx.hub import DEFAULT_IMAGE_MODEL

if TYPE_CHECKING:
    from bonsai_mlx.image import ImageModel, Picture

_FORMATS = {"": "PNG", ".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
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

    def begin(stage: str) -> Callable[[int, int], None] | None:
        def finish(failure: object, *_: object) -> None:
            seconds[stage] = round(time.perf_counter() - start, 3)
            if not failure:
                console.note(f"{stage}: {seconds[stage]:,.1f} s", dim=True)

        shown.close()
        start = time.perf_counter()
        shown.push(finish)
        return shown.enter_context(console.progress(stage)) if sys.stderr.isatty() else None

    def progress(stage: str, done: int, total: int) -> None:
        nonlocal current, bar
        if stage != current:
            current, bar = stage, begin(stage)
        if bar:
            bar(done, total)

    with ExitStack() as shown:
        return model.generate(**request, progress=progress), seconds


class Destination:
    """Making one checks that a picture can be written there."""

    def __init__(self, path: str | None, *, replace: bool) -> None:
        """Only a file that is named, and only with `replace`, is ever written over."""
        self.path = check_path("out", path or ".")
        self._is_folder = os.path.isdir(self.path) or str(path).endswith("/")
        self._replace = replace and not self._is_folder
        trial = self._named(seed=0)
        if trial.suffix.lower() not in _FORMATS:
            raise InputError(f"Cannot write {trial}: its name must end in .png, .jpg or .webp.")
        if not os.path.isdir(trial.parent):
            raise InputError(f"Cannot write to {trial.parent}: there is no such folder.")
        with suppress(_TrialOver), atomic_write(trial):
            raise _TrialOver

    def save(self, picture: "Picture") -> Path:
        path = self._named(picture.settings["seed"])
        data = picture.encoded(_FORMATS[path.suffix.lower()], quality=95)
        with ExitStack() as undo:
            if not self._replace:
                path = _claim(path)
                undo.callback(path.unlink, missing_ok=True)
            with atomic_write(path) as file:
                file.write(data)
            undo.pop_all()
        return path

    def _named(self, seed: int) -> Path:
        return self.path / f"bonsai-{seed}.png" if self._is_folder else self.path


class _TrialOver(Exception):
    pass


def _claim(path: Path) -> Path:
    """Create the first of NAME, NAME-2, NAME-3 and so on that is free."""
    free = path
    for number in itertools.count(2):
        with suppress(FileExistsError):
            free.touch(exist_ok=False)
            break
        free = path.with_stem(f"{path.stem}-{number}")
    return free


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
