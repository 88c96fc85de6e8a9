"""Files' names, as they are typed, pasted or dropped into a terminal."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bonsai_mlx.base.checks import check_path


def dropped_paths(text: str) -> list[Path]:
    """Read one name as it stands, or else names that are quoted or escaped as for a shell."""
    whole = _path(text)
    if not os.path.exists(whole):
        with suppress(ValueError):  # A quote is not closed.
            paths = [_path(word) for word in shlex.split(text)]
            if len(paths) == 1 or any(map(os.path.exists, paths)):
                return paths
    return [whole]


def _path(name: str) -> Path:
    if name.startswith("file://"):
        with suppress(ValueError):
            name = unquote(urlsplit(name).path, errors="surrogateescape")
    return check_path("The file", name)
