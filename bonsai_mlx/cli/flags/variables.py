"""The BONSAI_* variables, from the environment and from the .env files that can be trusted."""

import io
import logging
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import decode_text, format_size

log = logging.getLogger(__name__)

PREFIX = "BONSAI_"
API_KEY = "BONSAI_API_KEY"  # Only `serve` reads it from a .env, by the rules of api_key.py.
_PATHS = (
    "BONSAI_JSON_SCHEMA", "BONSAI_GRAMMAR", "BONSAI_PROMPT_CACHE", "BONSAI_MODELS_DIR",
    "BONSAI_API_KEY_FILE",
)  # fmt: skip
_NAMES_OR_PATHS = (
    "BONSAI_MODEL", "BONSAI_IMAGE_MODEL", "BONSAI_DRAFT", "BONSAI_TOKENIZER", "BONSAI_MMPROJ",
)  # fmt: skip
_KEYWORDS = ("demo", "lookup", "mtp", "off")  # Never paths, though a pack has a folder named mtp.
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


class Variables:
    """The variables of one command, and where each was set: its user may not know that it is."""

    def __init__(self) -> None:
        self.in_use: dict[str, str] = {}  # The variable of each option that no flag gave.
        self.file: Path | None = None  # The .env that was read.
        self.from_file: dict[str, str] = {}  # The variables that the .env set.

    def origin(self, variable: str) -> str:
        return str(self.file) if variable in self.from_file else "the environment"

    def load_dotenv(self) -> None:
        """Fill in unset BONSAI_* variables from the nearest .env that can be trusted."""
        for file in env_files():
            if not file.objection:
                self._load(file)
                return
            log.warning("Ignoring %s: %s.", file.path, file.objection)

    def _load(self, file: EnvFile) -> None:
        intended = set(file.mentions(rf"^\s*(?:export\s+)?({PREFIX}\w+)\s*[=:]")) - {API_KEY}
        try:
            values = file.values()
        except InputError as error:
            if intended:
                raise
            log.warning("Skipping a settings file. %s", error)  # The file is another program's.
            return
        if lost := intended - values.keys():
            raise InputError(f"Cannot read {min(lost)} in {file.path}. Write it as NAME=VALUE.")
        self.file = file.path
        for name, value in values.items():
            is_setting = re.fullmatch(rf"{PREFIX}\w+", name, re.ASCII) and name != API_KEY
            if is_setting and value and not os.environ.get(name):
                # Paths and the environment are bytes, which a locale may have no letters for. So
                # they get the file's own bytes, while text such as a system message stays decoded.
                native = os.fsdecode(value.encode(errors="surrogateescape"))
                os.environ[name] = _resolve(name, native, file.path.parent)
                is_path = name in _PATHS + _NAMES_OR_PATHS
                self.from_file[name] = os.environ[name] if is_path else value


def _resolve(name: str, value: str, folder: Path) -> str:
    """Start a path at the .env's folder, so that it means the same from every folder below."""
    path = folder / os.path.expanduser(value)
    names_a_file = name in _NAMES_OR_PATHS and value not in _KEYWORDS and os.path.exists(path)
    return str(path) if names_a_file or name in _PATHS else value
