"""An embedding model's pooling: how a text's hidden states become one vector.

The names are those of sentence-transformers. A pooling that we cannot compute is refused only when
an embedding is asked for.
"""

from pathlib import Path

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.base.files import read_json
from bonsai_mlx.formats.fields import Fields

SETTINGS, MODULES = "1_Pooling/config.json", "modules.json"

GGUF_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3, "rank": 4}
# Before `pooling_mode`, each pooling had a switch, `pooling_mode_` and the word below.
_SWITCHES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_USUAL_MODULES = ("Transformer", "Pooling", "Normalize")


def from_gguf(fields: Fields, architecture: str) -> str | None:
    if not (number := fields.find(f"{architecture}.pooling_type", int)):
        return None
    return next((name for name, n in GGUF_TYPES.items() if n == number), f"type {number}")


def to_gguf(pooling: str | None, architecture: str) -> dict[str, object]:
    """Return the GGUF key for a pooling, or no key if GGUF has no number for it."""
    return {f"{architecture}.pooling_type": GGUF_TYPES[pooling]} if pooling in GGUF_TYPES else {}


def from_folder(folder: Path) -> str | None:
    """Name a folder's pooling. Several modes, and modules such as Dense, are joined by " + "."""
    if not (folder / SETTINGS).exists():
        return None
    settings = Fields.read(folder / SETTINGS)
    on = [name for name, key in _SWITCHES.items() if settings.find(f"pooling_mode_{key}", bool)]
    modes = settings.values.get("pooling_mode") or on or "mean"
    names = modes if isinstance(modes, list) else [modes]
    return " + ".join(map(str, names + _further_modules(folder / MODULES)))


def _further_modules(path: Path) -> list[str]:
    modules = read_json(path, ModelError) if path.exists() else []
    if not isinstance(modules, list):
        raise ModelError(f"{path} does not hold a list of modules.")
    names = (Fields(module, path).get("type", str).rpartition(".")[2] for module in modules)
    return [name for name in names if name not in _USUAL_MODULES]
