"""What `--quant` can name, and which engines open each layout."""

from bonsai_mlx.formats.gguf import blocks
from bonsai_mlx.formats.gguf.blocks import BlockLayout
from bonsai_mlx.models.config import Config

TARGETS = {
    "q1_0_g128": blocks.Q1_0,
    "tq2_0_g128": blocks.TQ2_0_G128,
    "pq2_0": blocks.PQ2_0,
    "ptq1_0": blocks.PTQ1_0,
    "q2_0": blocks.Q2_0,
    "q8_0": blocks.Q8_0,
    "q4_0": blocks.Q4_0,
}

_MAINLINE, _FORK, _OXIBONSAI = "llama.cpp", "PrismML's llama.cpp fork", "OxiBonsai"
_ENGINES: dict[BlockLayout | None, list[str]] = {
    blocks.Q1_0: [_MAINLINE, _FORK, _OXIBONSAI],
    blocks.Q2_0: [_MAINLINE, _OXIBONSAI],
    blocks.Q2_0_LEGACY: [f"older builds of {_FORK}", _OXIBONSAI],
    blocks.PQ2_0: [_FORK],
    blocks.PTQ1_0: [_FORK],
    blocks.TQ2_0_G128: [_OXIBONSAI],
}


def engines(layout: BlockLayout | None, config: Config) -> list[str]:
    """The engines that open a GGUF whose matrices have this layout, or another of llama.cpp's."""
    if config.rope_divisors and config.architecture != "llama":  # Others read them only in llama.
        return ["bonsai-mlx"]
    names = ["bonsai-mlx", *_ENGINES.get(layout, [_MAINLINE, _FORK])]
    if config.architecture != "qwen3":
        return [name for name in names if name != _OXIBONSAI]
    # Earlier versions know only their own files, and ignore YaRN and the head size.
    return [f"{name} 0.2.4 or later" if name == _OXIBONSAI else name for name in names]
