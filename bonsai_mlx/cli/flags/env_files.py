"""The .env files of this folder and its parents, and which of them can be trusted."""

import io
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import decode_text, format_size

_MAX_SIZE = 1_000_000
_COMMENT = re.compile(r"(^|\s)#.*")


@dataclass(frozen=True)
class EnvFile:
    """A .env file as it was read, whether or not it can be trusted."""

    path: Path
    data: bytes | None  # None if the file cannot be read.
    objection: str | None  # Why the file cannot be trusted, such as "another user owns it".

    def values(self, *, interpolate: bool = True) -> dict[str, str | None]:
        """Return the variables on the lines that parse. Raise InputError if this is not text."""
        from dotenv import dotenv_values

        text = decode_text(self.data or b"", self.path)
        if "\0" in text:
            raise InputError(
                f"{self.path} is not UTF-8 text: it has a zero byte. Save it as UTF-8."
            )
        return dotenv_values(stream=io.StringIO(text), interpolate=interpolate)

    def mentions(self, pattern: str) -> list[str]:
        """Return a regex's matches outside comments, even if the file does not decode or parse."""
        # ASCII has the same bytes in every encoding, but for the zeros of UTF-16 and UTF-32.
        lines = (self.data or b"").replace(b"\0", b"").splitlines()
        settings = (_COMMENT.sub("", line.decode("ascii", "ignore")) for line in lines)
        return [found for setting in settings for found in re.findall(pattern, setting)]


def env_files() -> Iterator[EnvFile]:
    """Yield the .env of the current folder and of each parent, the nearest first."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        path = folder / ".env"
        if os.path.lexists(path) and not os.path.isdir(path):
            yield _read(path)


def _read(path: Path) -> EnvFile:
    try:
        # The checks are on the open file, which nobody can swap. Opening a pipe must not block.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_SIZE:
                return EnvFile(path, None, f"it is not a file of up to {format_size(_MAX_SIZE)}")
            data, owners = file.read(_MAX_SIZE), {status.st_uid, path.lstat().st_uid}
    except OSError as error:
        return EnvFile(path, None, f"it cannot be read ({error.strerror})")
    if owners != {os.geteuid()}:
        return EnvFile(path, data, "another user owns it")
    if status.st_mode & stat.S_IWOTH:
        return EnvFile(path, data, "any user can write to it (chmod o-w changes that)")
    return EnvFile(path, data, None)
