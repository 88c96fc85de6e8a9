"""The shapes of PrismML's published models, by their size."""

from dataclasses import replace
from operator import attrgetter

from bonsai_mlx.models.config import Config
from bonsai_mlx.models.qwen3 import Qwen3Config
from bonsai_mlx.models.qwen35 import Qwen35Config, recurrent_layers
from bonsai_mlx.models.rope import Yarn

# Qwen's own Qwen3 has the same widths, but another context and another vocabulary.
_TELLTALE_SIZES = attrgetter("architecture", "layers", "hidden", "context", "vocabulary")


def _shape(layers: int, hidden: int, wide: int, heads: int, context: int, base: float) -> Config:
    tied, yarn = hidden < 4096, Yarn(4.0, context // 4)
    return Qwen3Config(
        "qwen3", layers, hidden, wide, heads, 8, 128, 151_669, context, tied, 1e-6, base, yarn
    )


def _hybrid(layers: int, hidden: int, wide: int, heads: int, kv_heads: int, values: int) -> Config:
    sizes = layers, hidden, wide, heads, kv_heads, 256, 248_320, 262_144
    config = Qwen35Config("qwen35", *sizes, hidden < 4096, 1e-6, 1e7, non_rope_dims=192)
    return replace(config, recurrent=recurrent_layers(4, layers), key_heads=16, value_heads=values)


SHAPES = {
    "1.7b": _shape(28, 2048, 6144, 16, 32768, 1e6),
    "4b": _shape(36, 2560, 9728, 32, 32768, 5e6),
    "8b": _shape(36, 4096, 12288, 32, 65536, 1e6),
}
HYBRID_SHAPES = {
    "2-2b": _hybrid(24, 2048, 6144, 8, 2, 16),
    "2-4b": _hybrid(32, 2560, 9216, 16, 4, 32),
    "2-9b": _hybrid(32, 4096, 12288, 16, 4, 32),
    "2-27b": _hybrid(64, 5120, 17408, 24, 4, 48),
    "27b": _hybrid(64, 5120, 17408, 24, 4, 48),  # The first 27B, which is not rotated.
}
HADAMARD_BLOCKS = {"2-2b": 512, "2-4b": 512, "2-9b": 4096, "2-27b": 1024}


def published_yarn(config: Config) -> Yarn | None:
    """The YaRN settings of the published model that has this shape, if there is one."""
    sizes = _TELLTALE_SIZES(config)
    return next((shape.yarn for shape in SHAPES.values() if _TELLTALE_SIZES(shape) == sizes), None)
