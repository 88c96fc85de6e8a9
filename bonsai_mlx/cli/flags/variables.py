"""The BONSAI_* variables, from the environment and from a .env file."""

import logging
import os
import re
from pathlib import Path

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.cli.flags.env_files import EnvFile, env_files

log = logging.getLogger(__name__)

PREFIX = "BONSAI_"
API_KEY = "BONSAI_API_KEY"  # Only `serve` reads it from a .env, by stricter rules.
_MODELS = ("BONSAI_MODEL", "BONSAI_IMAGE_MODEL", "BONSAI_DRAFT", "BONSAI_TOKENIZER")
_FILES = (*_MODELS, "BONSAI_JSON_SCHEMA", "BONSAI_GRAMMAR")
_PATHS = (*_FILES, "BONSAI_PROMPT_CACHE", "BONSAI_CACHE")
_KEYWORDS = ("demo", "lookup", "mtp", "off")  # Never paths, though a pack has a folder named mtp.


class Variables:
    """Remembers where each came from, since a user may not know that it is set at all."""

    def __init__(self) -> None:
        self.in_use: list[str] = []  # Those that the command took, having no flag to beat them.
        self.file: Path | None = None  # The .env that was read.
        self.from_file: dict[str, str] = {}  # The variables that it set.

    def place(self, name: str) -> str:
        return str(self.file) if name in self.from_file else "the environment"

    def behind(self, message: str) -> list[str]:
        """Say where each variable was set whose option, or whose file, this error mentions."""

        def mentioned(name: str) -> bool:
            words = [name.removeprefix(PREFIX).removeprefix("JSON_").replace("_", "[-_]")]
            if name in _FILES:
                words.append(re.escape(os.environ[name]))
            return bool(re.search(rf"(?<!\w)({'|'.join(words)})(?!\w)", message, re.IGNORECASE))

        return [f"{name} is set in {self.place(name)}." for name in self.in_use if mentioned(name)]

    def load_dotenv(self) -> None:
        """Fill in unset BONSAI_* variables from the nearest .env that may be obeyed."""
        for file in env_files():
            if not file.objection:
                self._load(file)
                return
            log.warning("Ignoring %s: %s.", file.path, file.objection)

    def _load(self, file: EnvFile) -> None:
        meant = set(file.mentions(rf"^\s*(?:export\s+)?({PREFIX}\w+)\s*[=:]")) - {API_KEY}
        try:
            values = file.values()
        except InputError as error:
            if meant:
                raise
            log.warning("Skipping a settings file. %s", error)  # It is another program's.
            return
        if lost := meant - values.keys():
            raise InputError(f"Cannot read {min(lost)} in {file.path}. Write it as NAME=VALUE.")
        self.file = file.path
        for name, value in values.items():
            is_setting = re.fullmatch(rf"{PREFIX}\w+", name, re.ASCII) and name != API_KEY
            if is_setting and value and not os.environ.get(name):
                # Paths and the environment are bytes, which a locale may have no letters for.
                native = os.fsdecode(value.encode(errors="surrogateescape"))
                os.environ[name] = native = _anchored(name, native, file.path.parent)
                self.from_file[name] = native if name in _PATHS else value


def _anchored(name: str, value: str, folder: Path) -> str:
    """A model, or a prompt cache, should be the same one from every folder below the .env."""
    beside = folder / os.path.expanduser(value)
    is_path = name in _MODELS and value not in _KEYWORDS and os.path.exists(beside)
    return str(beside) if is_path or name == "BONSAI_PROMPT_CACHE" else value
