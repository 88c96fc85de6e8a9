"""Opens a Hugging Face or MLX folder as a Checkpoint."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats import hadamard, pooling, vocabulary
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import Tensor
from bonsai_mlx.formats.safetensors.folder import model_name, read_tensors
from bonsai_mlx.hub.catalog import PACK_INDEX
from bonsai_mlx.models.architecture import Role
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.loading import tensor_matching
from bonsai_mlx.models.loading.checkpoint import SAMPLING_KEYS, Checkpoint, sampling_defaults
from bonsai_mlx.models.registry import find_architecture

log = logging.getLogger(__name__)

_DRAFT = "mtp."  # What the names of a draft layer's tensors start with.


def read(folder: Path, *, tokenizer: Path | None = None) -> Checkpoint:
    settings = read_settings(folder)
    config = read_config(settings)
    stored = read_tensors(folder, settings, config.usual_name)
    embedding = config.tensor(Role.EMBEDDING).hugging_face
    rotated = hadamard.from_pack(settings, stored, config.usual_name, embedding)
    key, stored = attrgetter("hugging_face"), _draft_tensors(folder / "mtp") | stored
    config, stored = tensor_matching.with_draft_layer(config, stored, key, _DRAFT)
    checkpoint = assemble(folder, config, settings, config.as_held(stored), tokenizer)
    return replace(
        checkpoint, rotations=tensor_matching.select_rotations(config, rotated, key, folder)
    )


def read_settings(folder: Path) -> Fields:
    """Read config.json, refusing a model that we do not run before its weights are looked at."""
    if (folder / PACK_INDEX).exists():
        raise ModelError(f"{model_name(folder)} makes pictures, not text. Use `bonsai-mlx image`.")
    if not (folder / "config.json").exists():
        raise ModelError(f"{folder} is not a checkpoint folder: it has no config.json.")
    settings = Fields.read(folder / "config.json")
    find_architecture(settings.get("model_type", str), settings.source)
    method = settings.section("quantization_config").find("quant_method", str)
    if method and not settings.values.get("quantization"):  # MLX's own key wins.
        raise ModelError(
            f"{folder} is quantized by {method!r:.40}, which is not supported. "
            "Use the original checkpoint with --quant q4_0 or q8_0."
        )
    return settings


def read_config(settings: Fields) -> Config:
    return find_architecture(settings.get("model_type", str), settings.source).from_json(settings)


def _draft_tensors(folder: Path) -> dict[str, Tensor]:
    """The tensors of a draft layer that an MLX pack keeps in a folder of its own, if any."""
    if not folder.is_dir():
        return {}
    try:
        settings = Fields.read(folder / "config.json", optional=True)
        return read_tensors(folder, settings, lambda n: _DRAFT + n.rpartition(_DRAFT)[2])
    except ModelError as error:
        log.warning("%s The model will run without its draft layer.", error)
        return {}


def assemble(
    path: Path,
    config: Config,
    settings: Fields,
    stored: Mapping[str, Tensor],
    tokenizer: Path | None,
) -> Checkpoint:
    """Join tensors that have Hugging Face's names with the files that lie beside config.json."""
    key, headless = attrgetter("hugging_face"), False
    if "embed_tokens.weight" in stored:  # Saved from AutoModel, as Qwen3-Embedding is: no head.
        stored = {f"model.{name}": tensor for name, tensor in stored.items()}
        config, headless = replace(config, tied=True), not config.tied
    config = tensor_matching.with_vocabulary(config, stored, key, path)
    if config.tied:  # A tied model's files may hold a head all the same.
        head = key(replace(config, tied=False).tensor(Role.HEAD))
        stored = {name: tensor for name, tensor in stored.items() if name != head}
    tensors = tensor_matching.select_tensors(config, stored, key, path)

    folder = settings.source.parent
    tokens = vocabulary.from_json(tokenizer or folder / "tokenizer.json", config.vocabulary)
    generation = Fields.read(folder / "generation_config.json", optional=True)
    sampling = sampling_defaults(generation, {name: name for name in SAMPLING_KEYS})
    pooled = pooling.from_folder(folder)
    title = str(settings.values.get("_name_or_path") or "").rstrip("/").rpartition("/")[2]
    checkpoint = Checkpoint(
        path, config, tokens, tensors, sampling, pooling=pooled, headless=headless, title=title
    )
    return checkpoint.with_published_yarn()
