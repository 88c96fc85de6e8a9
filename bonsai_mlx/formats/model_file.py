"""Maps the bytes of a model's files, and explains files that are damaged or incomplete."""

import mmap
import os
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import numpy as np

from bonsai_mlx.base.arrays import Bytes
from bonsai_mlx.base.errors import ModelError

_VERSION = attrgetter("st_ino", "st_size", "st_mtime_ns")


@dataclass(frozen=True)
class ModelFile:
    """A file as it was when its header was read. Reading fails if the file has changed since."""

    path: Path
    status: os.stat_result

    @classmethod
    def at(cls, path: Path) -> "ModelFile":
        try:
            status = path.stat()
        except OSError as cause:
            raise ModelError(f"Cannot read {path}: {cause.strerror}.") from None
        if not path.is_file():
            raise ModelError(f"Cannot read {path}: it is not an ordinary file.")
        return cls(path.absolute(), status)

    @property
    def size(self) -> int:
        return self.status.st_size

    def bytes(self, start: int, count: int) -> Bytes:
        """Map a range. Each tensor has its own mapping, so its pages are released after use."""
        if count == 0:
            return np.empty(0, np.uint8)
        path, lead = self.path, start % mmap.ALLOCATIONGRANULARITY
        try:
            with path.open("rb") as file:
                if _VERSION(os.fstat(file.fileno())) != _VERSION(self.status):
                    raise ModelError(
                        f"{path} has changed since it was opened. Load the model again."
                    )
                check_complete(path, self.size, start + count)
                view = mmap.mmap(
                    file.fileno(), lead + count, access=mmap.ACCESS_READ, offset=start - lead
                )
        except OSError as cause:
            raise ModelError(f"Cannot read {path}: {cause.strerror}.") from None
        return np.frombuffer(view, np.uint8, count, lead)


def check_complete(path: Path, size: int, needed: int) -> None:
    if needed > size:
        raise ModelError(
            f"{path} is incomplete: it needs {needed:,} bytes, but has {size:,}. "
            "Download or convert it again."
        )


def wrong_format(path: Path, expected: str, otherwise: str) -> ModelError:
    """An error for a file in another format, which names what a bad download may have left."""
    file, reason = ModelFile.at(path), otherwise
    start = file.bytes(0, min(file.size, 200)).tobytes()
    if not start:
        reason = "it is empty"
    elif is_web_page(start):
        reason = "it is a web page, saved by a download that failed"
    elif start.startswith(b"version https://git-lfs"):
        reason = "it is a Git LFS pointer; run `git lfs pull`"
    return ModelError(f"{path} is not {expected}: {reason}.")


def is_web_page(start: bytes) -> bool:
    return start.lstrip().lower().startswith((b"<!doctype html", b"<html"))


def inside(folder: Path, name: str, source: Path) -> Path:
    """Resolve a path that `source` names. Links are fine: the Hub's cache is made of them."""
    relative = Path(name)
    if relative.is_absolute() or ".." in relative.parts or not name.isprintable():
        raise ModelError(f"{source} names {name!r}, which is outside its folder.")
    return folder / relative
