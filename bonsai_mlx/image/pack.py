"""Opens an image model's folder, and checks it without reading any weights."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats import vocabulary
from bonsai_mlx.formats.affine import SYMMETRIC_TYPES, MatrixReader, Shapes, StoredMatrix
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import Matrix, has_code_three, row_chunks
from bonsai_mlx.formats.safetensors import container as safetensors
from bonsai_mlx.formats.safetensors.container import StoredTensor
from bonsai_mlx.formats.safetensors.folder import model_name, packing
from bonsai_mlx.formats.safetensors.mlx_pack import MlxMatrix
from bonsai_mlx.hub.catalog import PACK_PARTS, PACKS
from bonsai_mlx.image import encoder
from bonsai_mlx.image.decoder import VaeConfig
from bonsai_mlx.models.flux2 import Flux2Config
from bonsai_mlx.models.qwen3 import Qwen3Config
from bonsai_mlx.text.tokenizer import Tokenizer

ConfigT = TypeVar("ConfigT")

_WEIGHTS = "diffusion_pytorch_model.safetensors"
_HALF_MAX = 65504
_BATCH_COUNT = "bn.num_batches_tracked"  # An integer that training left in the VAE.


@dataclass(frozen=True)
class Part(Generic[ConfigT]):
    """One of a pack's three networks: its config, and a function that reads its tensors."""

    config: ConfigT
    read: MatrixReader
    size: int  # The bytes of the tensors that are used.


@dataclass(frozen=True)
class ImagePack:
    """An image model as stored: a text encoder, a transformer and a VAE decoder."""

    name: str
    tokenizer: Tokenizer
    encoder: Part[Qwen3Config]
    transformer: Part[Flux2Config]
    decoder: Part[VaeConfig]


def open_pack(folder: Path) -> ImagePack:
    missing = [part for part in PACK_PARTS if not os.path.isfile(folder / part)]
    if missing:
        lacks = "is not an image model" if missing == [*PACK_PARTS] else "is incomplete"
        raise ModelError(
            f"{folder} {lacks}: it lacks {', '.join(missing[:3])}. Name the folder of one of "
            f"PrismML's MLX packs, or {' or '.join(PACKS)}."
        )
    text = _encoder(folder / "text_encoder-mlx-4bit")
    transformer = _transformer(folder / "transformer-packed-mflux")
    if transformer.config.text_width != len(encoder.DEPTHS) * text.config.hidden:
        raise ModelError(f"{folder}: the text encoder's width is not the transformer's.")
    source, size = folder / "tokenizer/tokenizer.json", text.config.vocabulary
    tokenizer = Tokenizer(vocabulary.from_json(source, size), size)
    if encoder.PADDING not in tokenizer.markers:
        raise ModelError(f"{source} lacks {encoder.PADDING}, so it is not Qwen3's.")
    return ImagePack(model_name(folder), tokenizer, text, transformer, _decoder(folder / "vae"))


def _encoder(folder: Path) -> Part[Qwen3Config]:
    settings = Fields.read(folder / "config.json")
    settings.require({"model_type": "qwen3"})
    config, size = Qwen3Config.from_json(settings), settings.get("vocab_size", int)
    config = encoder.encoder_config(config, size)
    entries = safetensors.read_folder(folder)
    return _part(config, encoder.shapes(config), entries, packing(settings))


def _transformer(folder: Path) -> Part[Flux2Config]:
    config = Flux2Config.from_json(Fields.read(folder / "config.json"))
    packed_as = Fields.read(folder / "quantization_config.json")
    packed_as.require({"format": "mlx-packed-affine"})
    return _part(config, config.shapes(), safetensors.read_file(folder / _WEIGHTS), packed_as)


def _decoder(folder: Path) -> Part[VaeConfig]:
    settings = Fields.read(folder / "config.json")
    config = VaeConfig.from_json(settings)
    entries = safetensors.read_file(folder / _WEIGHTS, ignored=[_BATCH_COUNT])
    return _part(config, config.shapes(), entries, packing(settings))


def _part(
    config: ConfigT, shapes: Shapes, entries: Mapping[str, StoredTensor], packed_as: Fields
) -> Part[ConfigT]:
    """Check that the tensors have these shapes. `packed_as` is their folder's quantization."""

    def checked(name: str, shape: tuple[int, ...]) -> StoredTensor | MlxMatrix:
        if name not in entries:
            raise ModelError(f"{packed_as.source.parent} lacks the tensor {name}.")
        entry = _packed(name, entries, packed_as) if entries[name].dtype == "U32" else entries[name]
        if entry.shape != shape:
            raise ModelError(
                f"{entry.path}: {name} has shape {list(entry.shape)}, "
                f"but the model's settings imply {list(shape)}."
            )
        return entry

    used = {name: checked(name, shape) for name, shape in shapes.items()}
    return Part(config, partial(_read, used), sum(entry.size for entry in used.values()))


def _packed(name: str, entries: Mapping[str, StoredTensor], packed_as: Fields) -> MlxMatrix:
    if not name.endswith(".weight"):
        raise ModelError(f"{entries[name].path}: {name} is packed, but is not a matrix.")
    entry = MlxMatrix.of(name.removesuffix(".weight"), entries, packed_as)
    bits, group = entry.bits, entry.group
    symmetric = SYMMETRIC_TYPES.get(bits)
    if not symmetric or group not in (32, 64, 128) or group < symmetric[0].group:
        raise ModelError(
            f"{packed_as.source}: {bits}-bit weights in groups of {group} are not supported."
        )
    return entry


def _read(used: Mapping[str, StoredTensor | MlxMatrix], name: str) -> StoredMatrix:
    """Read a tensor, and refuse values that the kernels cannot take."""

    def check(floats: Iterable[Floats]) -> None:
        """Rounding to int8 would hide a NaN, and the kernels hold scales as float16."""
        if not all(np.abs(some).max() <= _HALF_MAX for some in floats):
            raise ModelError(
                f"{entry.path} is damaged: {name} holds infinity, NaN or a huge value."
            )

    entry = used[name]
    if isinstance(entry, StoredTensor):
        dense = Matrix.dense(entry.read())
        check(chunk.floats() for chunk in dense.chunks())
        return dense
    packed = entry.read()
    check([packed.scales, packed.biases])
    runs = (packed.codes[rows] for rows in row_chunks(*packed.codes.shape))
    if packed.bits == 2 and any(map(has_code_three, runs)):
        raise ModelError(f"{entry.path}: {name} has four values, so it is not ternary.")
    return packed
