"""From what a user types after --model to a Checkpoint."""

from pathlib import Path

from bonsai_mlx.base.checks import check_choice, check_path
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.gguf import type42
from bonsai_mlx.hub import sources
from bonsai_mlx.hub.sources import Source
from bonsai_mlx.models.loading import from_folder, from_gguf
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.loading.finding import find_model
from bonsai_mlx.models.registry import find_architecture


def locate(model: Source) -> Path:
    """Return a model's file or folder, downloading it if it is a name and not in the cache."""
    return sources.locate(model, vet=vet)


def vet(folder: Path) -> None:
    """Refuse a model that we do not run, by its settings alone."""
    genai = Fields.read(folder / "genai_config.json", optional=True)
    if genai.values and not (folder / "config.json").exists():
        find_architecture(genai.section("model").get("type", str), genai.source)
    else:
        from_folder.read_settings(folder)


def open_checkpoint(
    model: Source, *, tokenizer: Source | None = None, layout: str | None = None
) -> Checkpoint:
    if layout is not None:
        check_choice("layout", layout, type42.LAYOUTS)
    path, tokenizer = find_model(locate(model)), _tokenizer_file(tokenizer)
    if path.is_dir():
        return from_folder.read(path, tokenizer=tokenizer)
    if path.suffix == ".onnx":
        from bonsai_mlx.models.loading import from_onnx

        return from_onnx.read(path, tokenizer=tokenizer)
    return from_gguf.read(path, tokenizer=tokenizer, layout=layout)


def _tokenizer_file(tokenizer: Source | None) -> Path | None:
    if tokenizer is None:
        return None
    path = check_path("tokenizer", tokenizer)
    return path / "tokenizer.json" if path.is_dir() else path
