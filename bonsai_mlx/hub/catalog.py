"""PrismML's published models, by their short names."""

from typing import NamedTuple

from bonsai_mlx.formats.blocks import PQ2_0, Q1_0, Layout

WITH_DRAFT_LAYER = "-mtp"


class Published(NamedTuple):
    repo: str
    file: str
    size: int
    layout: Layout
    shape: str  # A key of models/published.py.


class Pack(NamedTuple):
    """An image model, which is a folder of parts."""

    repo: str
    size: int  # Of the parts that we fetch, roughly.


def _gguf(
    name: str, layout: Layout, shape: str, size: int, *, repo_end: str = "gguf", file_end: str = ""
) -> Published:
    file = f"{name}-{layout.name}{file_end}.gguf"
    return Published(f"prism-ml/{name}-{repo_end}", file, size, layout, shape)


PUBLISHED = {
    "bonsai-1.7b": _gguf("Bonsai-1.7B", Q1_0, "1.7b", 248_302_272),
    "bonsai-4b": _gguf("Bonsai-4B", Q1_0, "4b", 572_270_624),
    "bonsai-8b": _gguf("Bonsai-8B", Q1_0, "8b", 1_158_654_496),
    "ternary-1.7b": _gguf("Ternary-Bonsai-1.7B", PQ2_0, "1.7b", 463_290_464),
    "ternary-4b": _gguf("Ternary-Bonsai-4B", PQ2_0, "4b", 1_074_969_344),
    "ternary-8b": _gguf("Ternary-Bonsai-8B", PQ2_0, "8b", 2_182_184_672),
}
PACKS = {
    "image-ternary": Pack("prism-ml/bonsai-image-ternary-4B-mlx-2bit", 3_870_000_000),
    "image-1bit": Pack("prism-ml/bonsai-image-binary-4B-mlx-1bit", 3_410_000_000),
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
