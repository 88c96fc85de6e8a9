"""From what a user types after --model to a Checkpoint."""

import os
from pathlib import Path

from bonsai_mlx.errors import InputError, ModelError
from bonsai_mlx.formats import type42
from bonsai_mlx.formats.checkpoint import Checkpoint
from bonsai_mlx.formats.folder import read_folder
from bonsai_mlx.formats.gguf import read_gguf

DEFAULT_MODEL = "ternary-1.7b"
DEMO = Path(__file__).parent.parent / "demo.gguf"

Source = str | os.PathLike[str]


def locate(model: Source) -> Path:
    if model == "demo":
        return DEMO
    path = Path(os.path.expanduser(model))
    if not os.path.exists(path):
        raise ModelError(f"There is no model at {path}. To try without one, use --model demo.")
    return path


def open_checkpoint(
    model: Source, *, tokenizer: Source | None = None, layout: str | None = None
) -> Checkpoint:
    if layout is not None and layout not in type42.LAYOUTS:
        raise InputError(f"layout must be one of {', '.join(type42.LAYOUTS)}, not {layout!r}.")
    path, words = locate(model), tokenizer_file(tokenizer)
    if path.suffix == ".safetensors":
        path = path.parent
    if path.is_dir():
        return read_folder(path, tokenizer=words)
    return read_gguf(path, tokenizer=words, layout=layout)


def tokenizer_file(tokenizer: Source | None) -> Path | None:
    if tokenizer is None:
        return None
    path = Path(os.path.expanduser(tokenizer))
    return path / "tokenizer.json" if path.is_dir() else path
