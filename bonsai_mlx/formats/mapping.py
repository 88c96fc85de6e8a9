"""Mapping one tensor's bytes at a time, so that its pages are released once it has been used."""

import mmap
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.errors import ModelError


def file_size(path: Path) -> int:
    try:
        status = path.stat()
    except OSError as cause:
        raise ModelError(f"Cannot read {path}: {cause.strerror}.") from None
    if not path.is_file():
        raise ModelError(f"Cannot read {path}: it is not an ordinary file.")
    return status.st_size


def check_complete(path: Path, size: int, needed: int) -> None:
    if needed > size:
        raise ModelError(
            f"{path} is incomplete: it needs {needed:,} bytes, but has {size:,}. "
            "Download or convert it again."
        )


def map_bytes(path: Path, start: int, count: int) -> NDArray[np.uint8]:
    if count == 0:
        return np.empty(0, np.uint8)
    lead = start % mmap.ALLOCATIONGRANULARITY
    try:
        with path.open("rb") as file:
            check_complete(path, os.fstat(file.fileno()).st_size, start + count)
            view = mmap.mmap(
                file.fileno(), lead + count, access=mmap.ACCESS_READ, offset=start - lead
            )
    except OSError as cause:
        raise ModelError(f"Cannot read {path}: {cause.strerror}.") from None
    return np.frombuffer(view, np.uint8, count, lead)


def inside(folder: Path, name: str, source: Path) -> Path:
    """Resolve a path that `source` names. Links are fine: the Hub's cache is made of them."""
    relative = Path(name)
    if relative.is_absolute() or ".." in relative.parts or not name.isprintable():
        raise ModelError(f"{source} names {name!r}, which is outside its folder.")
    return folder / relative
