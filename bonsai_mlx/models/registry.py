"""The architectures that we run, by the name that GGUF or config.json gives them."""

from pathlib import Path

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.qwen3 import LlamaConfig, Qwen3Config
from bonsai_mlx.models.qwen35 import Qwen35Config

ARCHITECTURES: dict[str, type[Config]] = {
    "qwen3": Qwen3Config,
    "qwen35": Qwen35Config,
    "llama": LlamaConfig,
}
# config.json's names, where they differ from GGUF's.
_MODEL_TYPES = dict.fromkeys(("qwen3_5", "qwen3_5_text", "prism_hadamard_qwen35"), "qwen35")

# Descriptions of some architectures that we refuse, by how their names start.
_OTHERS = {
    ("dflash", "dspark", "qwen3_5_mtp"): "a drafter for another model",
    ("bonsai-image", "flux"): "an image model; `bonsai-mlx image` takes an MLX pack",
}


def is_supported(name: str) -> bool:
    return _MODEL_TYPES.get(name, name) in ARCHITECTURES


def find_architecture(name: str, source: Path) -> type[Config]:
    """Return the config class for an architecture, or raise ModelError naming `source`."""
    if found := ARCHITECTURES.get(_MODEL_TYPES.get(name, name)):
        return found
    known = [what for starts, what in _OTHERS.items() if name.startswith(starts)]
    if "moe" in name or name == "mixtral":
        known = ["a mixture of experts"]
    raise ModelError(
        f"{source} has the architecture {name[:40]!r}{f' ({known[0]})' if known else ''}, "
        f"which is not supported. bonsai-mlx runs {', '.join(ARCHITECTURES)}."
    )
