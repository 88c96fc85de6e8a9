"""The checked values of a model's options. option_declarations.py lists the options themselves."""

from typing import Any

from bonsai_mlx.backends.state import Precision
from bonsai_mlx.engine.option_declarations import LOAD_OPTIONS, Option
from bonsai_mlx.engine.options import check_options, dataclass_of
from bonsai_mlx.hub import DEFAULT_MODEL
from bonsai_mlx.hub.sources import Source, resolve, with_draft_layer

_MODEL = {"model": Option(default=DEFAULT_MODEL)}


class LoadSettings(dataclass_of(_MODEL | LOAD_OPTIONS)):  # type: ignore[misc]
    """A model and its checked options. None leaves a choice to the model and the machine."""

    @classmethod
    def parse(cls, model: Source = DEFAULT_MODEL, **options: Any) -> "LoadSettings":
        """Check what can be checked without the model, which may be a long download."""
        given = check_options(options, LOAD_OPTIONS)
        model = with_draft_layer(model) if given.get("draft") == "mtp" else model
        return cls(resolve(model, given.get("models_dir")), **given)

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """The KV precisions that requests may get, finest first."""
        # `auto` never goes down to q4, which loses too much on keys with outliers, as Qwen3's.
        labels = ("f16", "q8") if self.kv == "auto" else (self.kv,)
        return tuple(each for each in Precision if each.label in labels)
