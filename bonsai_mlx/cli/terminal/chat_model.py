"""The model of a chat in the terminal, which /model replaces."""

import codecs
from dataclasses import replace
from pathlib import Path
from typing import Any

from bonsai_mlx.base.checks import check_path
from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.cli.flags import options
from bonsai_mlx.engine.loading.startup import load_engine, open_model
from bonsai_mlx.hub.catalog import SHORT_NAMES
from bonsai_mlx.hub.local import LocalModel
from bonsai_mlx.hub.sources import on_disk, resolve


class ChatModel:
    """Keeps one model loaded at a time. `picked` holds the command's model flags."""

    def __init__(self, picked: dict[str, Any]) -> None:
        self._picked, self._settings = picked, options.load_settings(picked)
        self.engine = load_engine(self._settings)

    def is_model(self, name: str) -> bool:
        """Whether the argument of /load means a model, as in Ollama, rather than a saved chat."""
        if _may_be_a_chat(check_path("The file", name)):
            return False
        if name in SHORT_NAMES or name.endswith(".gguf"):
            return True
        source = resolve(name, self._settings.models_dir)
        return isinstance(source, LocalModel) or bool((path := on_disk(source)) and path.is_dir())

    def change(self, name: str) -> None:
        """Load another model, once the old one's memory is free. If that fails, keep the old."""
        picked = self._picked | {"model": name}
        if name != self._picked["model"]:
            picked |= dict.fromkeys(options.of_one_model(picked))
        settings = options.load_settings(picked)
        checkpoint = open_model(settings)  # Most faults show here, while the old model is loaded.
        if settings.context:
            settings = replace(settings, context=min(settings.context, checkpoint.config.context))
        self.engine.close()
        try:
            self.engine, self._settings = load_engine(settings), settings
        except (BonsaiError, MemoryError, KeyboardInterrupt):
            self.engine = load_engine(self._settings)
            raise


def _may_be_a_chat(path: Path) -> bool:
    """Whether the path is a file that begins as a JSON list or object does."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(1024).lstrip(codecs.BOM_UTF8 + b" \t\r\n").startswith((b"[", b"{"))
    except OSError:
        return False
