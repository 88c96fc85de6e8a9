"""Reads a vision tower from an mmproj GGUF, or from a Hugging Face or MLX folder."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from bonsai_mlx.backends.encoder import HEAD_SIZES, WIDTH_UNIT
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.gguf.header import read_shards
from bonsai_mlx.formats.gguf.tensors import GgufTensors
from bonsai_mlx.formats.matrix import Matrix, Tensor
from bonsai_mlx.formats.safetensors.folder import read_tensors
from bonsai_mlx.models.loading.tensor_matching import check_shapes
from bonsai_mlx.models.loading.vision_checkpoint import (
    FOLDER_KERNELS,
    KERNELS,
    VisionCheckpoint,
    tensor_specs,
)
from bonsai_mlx.models.vision_config import MERGE, VisionConfig

MMPROJ_ARCHITECTURE = "clip"

_PROJECTOR = "qwen3vl_merger"
_PREFIXES = ("model.visual.", "vision_tower.")  # Hugging Face's and MLX's.
_PATCH = 16
_HALVES = [0.5, 0.5, 0.5]  # The mean and the deviation of each channel.
_MAX_BLOCKS, _MAX_WIDTH, _MAX_FEED_FORWARD, _MAX_TABLE_SIDE = 256, 8192, 32_768, 256
# The names that an mmproj and config.json give the sizes in VisionConfig.
_SIZES = {
    "blocks": ("clip.vision.block_count", "depth"),
    "width": ("clip.vision.embedding_length", "hidden_size"),
    "feed_forward": ("clip.vision.feed_forward_length", "intermediate_size"),
    "heads": ("clip.vision.attention.head_count", "num_heads"),
    "output": ("clip.vision.projection_dim", "out_hidden_size"),
    "patch": ("clip.vision.patch_size", "patch_size"),
}
_IMAGE_SIZE, _EPSILON = "clip.vision.image_size", "clip.vision.attention.layer_norm_epsilon"
_DEEPSTACK = "clip.vision.is_deepstack_layers"
_FIXED_KEYS = {
    "clip.has_vision_encoder": True,
    "clip.projector_type": _PROJECTOR,
    "clip.use_gelu": True,
    "clip.vision.spatial_merge_size": MERGE,
    "clip.vision.image_mean": _HALVES,
    "clip.vision.image_std": _HALVES,
}
_FIXED_SETTINGS = {
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": 3,
    "spatial_merge_size": MERGE,
    "temporal_patch_size": len(KERNELS),
}


def from_mmproj(path: Path) -> VisionCheckpoint:
    shards = read_shards(path)
    config = _mmproj_config(shards[0].fields)
    stored = GgufTensors(shards, None).tensors()
    shapes = {spec.name: spec.shape for spec in tensor_specs(config)}
    check_shapes(shapes, stored, path, "vision tower")
    return VisionCheckpoint(path, config, stored)


def from_folder(folder: Path) -> VisionCheckpoint | None:
    """Open the tower among a folder's safetensors. Return None if they hold none."""
    settings = Fields.read(folder / "config.json")
    if not (stored := read_tensors(folder, settings, _name_in_tower)):
        return None
    config = _folder_config(settings.section("vision_config"))
    _check_preprocessing(folder)

    specs = list(tensor_specs(config))
    channels_last = FOLDER_KERNELS in stored and stored[FOLDER_KERNELS].shape[-1] == 3  # In MLX.
    frames = len(KERNELS), config.patch, config.patch
    shapes = {spec.hugging_face: spec.shape for spec in specs}
    shapes[FOLDER_KERNELS] = (config.width, *((*frames, 3) if channels_last else (3, *frames)))
    check_shapes(shapes, stored, folder, "vision tower")

    tensors = {spec.name: replace(stored[spec.hugging_face], shape=spec.shape) for spec in specs}
    for frame, name in enumerate(KERNELS):
        read = partial(_read_kernel, stored[FOLDER_KERNELS], frame, channels_last)
        tensors[name] = replace(tensors[name], read=read)
    return VisionCheckpoint(folder, config, tensors)


def mmproj_keys(config: VisionConfig) -> dict[str, object]:
    """The keys that describe a tower in an mmproj."""
    return {
        "general.architecture": MMPROJ_ARCHITECTURE,
        "general.type": "mmproj",
        **_FIXED_KEYS,
        **{key: getattr(config, size) for size, (key, _) in _SIZES.items()},
        _IMAGE_SIZE: config.table_side * config.patch,
        _EPSILON: config.epsilon,
        _DEEPSTACK: [False] * config.blocks,
    }


def _mmproj_config(fields: Fields) -> VisionConfig:
    source = fields.source
    if (architecture := fields.get("general.architecture", str)) != MMPROJ_ARCHITECTURE:
        raise ModelError(
            f"{source} is not a vision tower: its architecture is {architecture!r:.40}. "
            "--mmproj takes the GGUF that has mmproj in its name."
        )
    projector = fields.find("clip.projector_type", str)
    if (projector := projector or fields.find("clip.vision.projector_type", str)) != _PROJECTOR:
        raise ModelError(
            f"{source} has the projector {projector!r:.40}, which is not supported. "
            f"bonsai-mlx runs Qwen3.5's, which is {_PROJECTOR}."
        )
    if any(fields.items(_DEEPSTACK, bool, [])):
        raise _has_deepstack(source)
    fields.require(_FIXED_KEYS)
    config = VisionConfig(
        **{size: fields.get(key, int) for size, (key, _) in _SIZES.items()},
        table_side=fields.get(_IMAGE_SIZE, int) // _PATCH,
        epsilon=float(f"{fields.get(_EPSILON, float):.6g}"),  # Without float32's error.
    )
    return _checked(config, source)


def _folder_config(fields: Fields) -> VisionConfig:
    if not fields.values:
        raise ModelError(f"{fields.source} lacks vision_config, which describes the vision tower.")
    if fields.items("deepstack_visual_indexes", int, []):
        raise _has_deepstack(fields.source)
    fields.require(_FIXED_SETTINGS)
    config = VisionConfig(
        **{size: fields.get(key, int) for size, (_, key) in _SIZES.items()},
        table_side=math.isqrt(max(0, fields.get("num_position_embeddings", int))),
    )
    return _checked(config, fields.source)


def _check_preprocessing(folder: Path) -> None:
    """Refuse a tower that expects other pixel values than we give. transformers has two files."""
    alone = Fields.read(folder / "preprocessor_config.json", optional=True)
    nested = Fields.read(folder / "processor_config.json", optional=True).section("image_processor")
    for fields in (alone, nested):
        fields.require({"image_mean": _HALVES, "image_std": _HALVES})
        fields.require({"do_rescale": True, "do_normalize": True})


def _checked(config: VisionConfig, source: Path) -> VisionConfig:
    width, heads, side = config.width, config.heads, config.table_side
    for supported, what in (
        (0 < config.blocks <= _MAX_BLOCKS, f"{config.blocks:,} blocks (the most is {_MAX_BLOCKS})"),
        (
            0 < width <= _MAX_WIDTH and width % WIDTH_UNIT == 0,
            f"a width of {width:,} (it must be a multiple of {WIDTH_UNIT}, up to {_MAX_WIDTH:,})",
        ),
        (
            heads > 0 and width % heads == 0 and config.head_size in HEAD_SIZES,
            f"{heads:,} heads in a width of {width:,} "
            f"(a head's size must be a multiple of {HEAD_SIZES.step}, up to {HEAD_SIZES[-1]})",
        ),
        (
            0 < config.feed_forward <= _MAX_FEED_FORWARD,
            f"a feed-forward width of {config.feed_forward:,} (the most is {_MAX_FEED_FORWARD:,})",
        ),
        (config.patch == _PATCH, f"patches of {config.patch:,} pixels (they must have {_PATCH})"),
        (1 < side <= _MAX_TABLE_SIDE, f"{side:,} positions a side (2 to {_MAX_TABLE_SIDE} work)"),
        (0 < config.epsilon < 1, f"a LayerNorm epsilon of {config.epsilon}"),
    ):
        if not supported:
            raise ModelError(f"{source} has a vision tower with {what}, which is not supported.")
    return config


def _has_deepstack(source: Path) -> ModelError:
    return ModelError(
        f"{source} has a vision tower with deepstack layers, as Qwen3-VL does, which is not "
        "supported. Use the tower that was published with the model."
    )


def _name_in_tower(name: str) -> str | None:
    return next((name.removeprefix(start) for start in _PREFIXES if name.startswith(start)), None)


def _read_kernel(kernels: Tensor, frame: int, channels_last: bool) -> Matrix:
    """Read one frame's kernel, with each row in the order channel, y, x."""
    values = kernels.read().floats().reshape(kernels.shape)
    kernel = values[:, frame].transpose(0, 3, 1, 2) if channels_last else values[:, :, frame]
    return Matrix.dense(kernel.reshape(len(kernel), -1).copy())
