"""A Hugging Face or MLX checkpoint folder as a Checkpoint."""

from collections.abc import Mapping
from pathlib import Path

from bonsai_mlx.errors import ModelError
from bonsai_mlx.formats import config, safetensors, vocabulary
from bonsai_mlx.formats.checkpoint import (
    SAMPLING_KEYS,
    Checkpoint,
    Tensor,
    sampling_defaults,
    select_tensors,
)
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import Kind, Matrix
from bonsai_mlx.formats.mlx_folder import packed_tensor


def read_folder(folder: Path, *, tokenizer: Path | None = None) -> Checkpoint:
    settings = read_settings(folder)
    entries = safetensors.read_entries(folder)
    packed = {
        name.removesuffix(".weight") for name, entry in entries.items() if entry.dtype == "U32"
    }
    stored = {}
    for name, entry in entries.items():
        module, _, part = name.rpartition(".")
        if module in packed and part == "weight":
            stored[name] = packed_tensor(module, entries, settings)
        elif part != "inv_freq" and not (module in packed and part in ("scales", "biases")):
            stored[name] = _dense(name, entry)
    return assemble(folder, settings, stored, tokenizer)


def read_settings(folder: Path) -> Fields:
    """Read config.json, refusing a model that we do not run before its weights are looked at."""
    if (folder / "model_index.json").exists():
        config.check_architecture("bonsai-image", folder)
    if not (folder / "config.json").exists():
        found = sorted(folder.glob("*.gguf"))
        hint = f" To run a GGUF, name the file: {found[0]}" if found else ""
        raise ModelError(f"{folder} is not a checkpoint folder: it has no config.json.{hint}")
    settings = Fields.read(folder / "config.json")
    config.check_architecture(settings.get("model_type", str), settings.source)
    return settings


def assemble(
    path: Path, settings: Fields, stored: Mapping[str, Tensor], tokenizer: Path | None
) -> Checkpoint:
    """Join tensors that have Hugging Face's names with the files that lie beside config.json."""
    if "model.embed_tokens.weight" not in stored:
        raise ModelError(f"{path} lacks the tensor model.embed_tokens.weight.")
    shape = config.from_json(settings, stored["model.embed_tokens.weight"].shape[0])
    used = {name: t for name, t in stored.items() if not (shape.tied and name == "lm_head.weight")}
    tensors = select_tensors(shape, used, lambda spec: f"{spec.hf_name}.weight", path)

    folder = settings.source.parent
    words = vocabulary.from_json(tokenizer or folder / "tokenizer.json", shape.vocabulary)
    generation = Fields.read(folder / "generation_config.json", optional=True)
    sampling = sampling_defaults(generation, {name: name for name in SAMPLING_KEYS})
    return Checkpoint(path, shape, words, tensors, sampling)


def _dense(name: str, entry: safetensors.Entry) -> Tensor:
    if entry.dtype not in Kind.__members__:
        raise ModelError(f"{entry.path}: {name} is packed, but config.json does not say how.")
    return Tensor(entry.shape, Kind[entry.dtype], entry.dtype, lambda: Matrix.dense(entry.read()))
