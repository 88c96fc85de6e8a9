"""The BONSAI_* variables, from the environment and from a .env file."""

import logging
import os
import re
from pathlib import Path

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.cli.flags.env_files import EnvFile, env_files

log = logging.getLogger(__name__)

PREFIX = "BONSAI_"
API_KEY = "BONSAI_API_KEY"  # Only `serve` reads it from a .env, by the rules of api_key.py.
_PATHS = ("BONSAI_JSON_SCHEMA", "BONSAI_GRAMMAR", "BONSAI_PROMPT_CACHE")
_NAMES_OR_PATHS = ("BONSAI_MODEL", "BONSAI_IMAGE_MODEL", "BONSAI_DRAFT", "BONSAI_TOKENIZER")
_KEYWORDS = ("demo", "lookup", "mtp", "off")  # Never paths, though a pack has a folder named mtp.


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
