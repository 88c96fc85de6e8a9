"""The model of a chat in the terminal, which /model replaces."""

from dataclasses import replace
from typing import Any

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
