"""The BONSAI_* variables, from the environment and from a .env file."""

import io
import logging
import os
import re
from pathlib import Path

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import read_text

log = logging.getLogger(__name__)

PREFIX = "BONSAI_"
_MODELS = ("BONSAI_MODEL", "BONSAI_IMAGE_MODEL", "BONSAI_DRAFT", "BONSAI_TOKENIZER")
_FILES = (*_MODELS, "BONSAI_JSON_SCHEMA", "BONSAI_GRAMMAR")
_KEYWORDS = ("demo", "lookup", "mtp", "off")  # Never paths, though a pack has a folder named mtp.


class Variables:
    """Remembers where each came from, since a user may not know that it is set at all."""

    def __init__(self) -> None:
        self.in_use: list[str] = []  # Those that the command took, having no flag to beat them.
        self._files: dict[str, Path] = {}

    def place(self, name: str) -> str:
        return str(self._files.get(name, "the environment"))

    def behind(self, message: str) -> list[str]:
        """Say where each variable was set whose option, or whose file, this error mentions."""

        def mentioned(name: str) -> bool:
            words = [name.removeprefix(PREFIX).removeprefix("JSON_").replace("_", "[-_]")]
            if name in _FILES:
                words.append(re.escape(os.environ[name]))
            return bool(re.search(rf"(?<!\w)({'|'.join(words)})(?!\w)", message, re.IGNORECASE))

        return [f"{name} is set in {self.place(name)}." for name in self.in_use if mentioned(name)]

    def load_dotenv(self) -> None:
        """Fill in unset BONSAI_* variables from the nearest .env. Its other names are not ours."""
        here = Path.cwd()
        path = next(
            (p for folder in (here, *here.parents) if os.path.isfile(p := folder / ".env")), None
        )
        if path is None:
            return
        from dotenv import dotenv_values

        try:
            values = dotenv_values(stream=io.StringIO(read_text(path)))
        except InputError as error:  # It may well be another program's.
            log.warning("Skipping a settings file. %s", error)
            return
        for name, value in values.items():
            if not name.startswith(PREFIX) or not value or os.environ.get(name):
                continue
            os.environ[name] = _anchored(name, value, path.parent)
            self._files[name] = path


def _anchored(name: str, value: str, folder: Path) -> str:
    """A model, or a prompt cache, should be the same one from every folder below the .env."""
    beside = folder / os.path.expanduser(value)
    is_path = name in _MODELS and value not in _KEYWORDS and os.path.exists(beside)
    return str(beside) if is_path or name == "BONSAI_PROMPT_CACHE" else value
