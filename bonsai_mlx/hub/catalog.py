"""PrismML's published models, by their short names."""

from typing import NamedTuple

from bonsai_mlx.formats.gguf.blocks import PQ2_0, PTQ1_0, Q1_0, BlockLayout

WITH_DRAFT_LAYER = "-mtp"


class Published(NamedTuple):
    """A text model that PrismML publishes as a GGUF."""

    repo: str
    file: str
    size: int
    layout: BlockLayout
    shape: str  # A key of models/published_shapes.py.


class PublishedPack(NamedTuple):
    """An image model, which is a folder of parts."""

    repo: str
    size: int  # Of the parts that we fetch, roughly.


def _gguf(name: str, layout: BlockLayout, shape: str, size: int, suffix: str = "") -> Published:
    """Spell a model's repo and file as PrismML does. Only Bonsai 2.5's repo has capitals."""
    repo = f"prism-ml/{name}-{'GGUF' if '-2.5-' in name else 'gguf'}"
    return Published(repo, f"{name}-{layout.name}{suffix}.gguf", size, layout, shape)


PUBLISHED = {
    "bonsai-1.7b": _gguf("Bonsai-1.7B", Q1_0, "1.7b", 248_302_272),
    "bonsai-4b": _gguf("Bonsai-4B", Q1_0, "4b", 572_270_624),
    "bonsai-8b": _gguf("Bonsai-8B", Q1_0, "8b", 1_158_654_496),
    "bonsai-27b": _gguf("Bonsai-27B", Q1_0, "27b", 3_803_452_480),
    "ternary-1.7b": _gguf("Ternary-Bonsai-1.7B", PQ2_0, "1.7b", 463_290_464),
    "ternary-4b": _gguf("Ternary-Bonsai-4B", PQ2_0, "4b", 1_074_969_344),
    "ternary-8b": _gguf("Ternary-Bonsai-8B", PQ2_0, "8b", 2_182_184_672),
    "ternary-27b": _gguf("Ternary-Bonsai-27B", PQ2_0, "27b", 7_165_121_600),
    "bonsai2-2b": _gguf("Ternary-Bonsai-2-2B", PTQ1_0, "2-2b", 429_183_456),
    "bonsai2-4b": _gguf("Ternary-Bonsai-2-4B", PTQ1_0, "2-4b", 949_549_920),
    "bonsai2-4b-mtp": _gguf("Ternary-Bonsai-2-4B", PQ2_0, "2-4b", 1_274_642_176, "-MTP-Q8_0"),
    "bonsai2-9b": _gguf("Ternary-Bonsai-2-9B", PTQ1_0, "2-9b", 1_997_486_976),
    "bonsai2-9b-mtp": _gguf("Ternary-Bonsai-2-9B", PQ2_0, "2-9b", 2_675_410_720, "-MTP-Q8_0"),
    "bonsai2-27b": _gguf("Ternary-Bonsai-2-27B", PTQ1_0, "2-27b", 5_946_648_928),
    "bonsai2.5-27b": _gguf("Ternary-Bonsai-2.5-27B", PTQ1_0, "2-27b", 5_993_834_848),
    "bonsai2.5-27b-mtp": _gguf("Ternary-Bonsai-2.5-27B", PTQ1_0, "2-27b", 6_232_818_944, "-mtp"),
}
PACKS = {
    "image-ternary": PublishedPack("prism-ml/bonsai-image-ternary-4B-mlx-2bit", 3_870_000_000),
    "image-1bit": PublishedPack("prism-ml/bonsai-image-binary-4B-mlx-1bit", 3_410_000_000),
}
PACK_INDEX = "model_index.json"
PACK_PARTS = (
    "tokenizer/tokenizer.json",
    "text_encoder-mlx-4bit/config.json",
    "text_encoder-mlx-4bit/model.safetensors",
    "transformer-packed-mflux/config.json",
    "transformer-packed-mflux/quantization_config.json",
    "transformer-packed-mflux/diffusion_pytorch_model.safetensors",
    "vae/config.json",
    "vae/diffusion_pytorch_model.safetensors",
)
SHORT_NAMES = ("demo", *PUBLISHED)
