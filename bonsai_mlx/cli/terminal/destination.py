"""Where a picture is saved."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from bonsai_mlx.base.checks import check_path
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import atomic_write, has_content

if TYPE_CHECKING:
    from bonsai_mlx.image import Picture

_FORMATS = {"": "PNG", ".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


class Destination:
    """The file or folder of --out, checked at once, since making a picture may take minutes.

    With `replace`, a named file is written over if it holds a picture. Otherwise a name that is
    taken gets a number.
    """

    def __init__(self, path: str | None, *, replace: bool) -> None:
        self.path = check_path("out", path or ".")
        self._is_folder = os.path.isdir(self.path) or str(path).endswith("/")
        self._replace = replace and not self._is_folder
        trial = self._named(seed=0)
        if trial.suffix.lower() not in _FORMATS:
            raise InputError(f"Cannot write {trial}: its name must end in .png, .jpg or .webp.")
        if not os.path.isdir(trial.parent):
            raise InputError(f"Cannot write to {trial.parent}: there is no such folder.")
        if self._replace and _holds_other_data(trial):
            raise InputError(
                f"{trial} is not a PNG, JPEG or WebP picture, so it was not replaced. "
                "Choose another name, or delete the file first."
            )
        with suppress(_TrialOver), atomic_write(trial):
            raise _TrialOver

    def save(self, picture: "Picture") -> Path:
        path = self._named(picture.settings["seed"])
        data = picture.encoded(_FORMATS[path.suffix.lower()], quality=95)
        with ExitStack() as undo:
            if not self._replace or _holds_other_data(path):  # A file may have come meanwhile.
                path = _claim(path)
                undo.callback(path.unlink, missing_ok=True)
            with atomic_write(path) as file:
                file.write(data)
            undo.pop_all()
        return path

    def _named(self, seed: int) -> Path:
        return self.path / f"bonsai-{seed}.png" if self._is_folder else self.path


class _TrialOver(Exception):
    """Abandons a trial write, which then leaves nothing behind."""


def _holds_other_data(path: Path) -> bool:
    """Whether there is a file at the path that is neither empty nor in one of our formats."""
    from PIL import Image

    if not has_content(path):
        return False
    try:
        Image.open(path, formats=list(_FORMATS.values())).close()
    except (OSError, ValueError, Image.DecompressionBombError):
        return True
    return False


def _claim(path: Path) -> Path:
    """Create the first of NAME, NAME-2, NAME-3 and so on that is free."""
    candidate, number = path, 1
    while True:
        with suppress(FileExistsError):
            candidate.touch(exist_ok=False)
            return candidate
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
