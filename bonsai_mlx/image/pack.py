"""An image model's folder as its three parts. All is checked here, and no weight is read yet."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats import safetensors, vocabulary
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import Matrix, has_code_three, row_runs
from bonsai_mlx.formats.packed import KINDS, Packed, Read, Shapes, Stored
from bonsai_mlx.formats.safetensors import Entry
from bonsai_mlx.hub.catalog import PACK_PARTS, PACKS
from bonsai_mlx.image import encoder
from bonsai_mlx.image.decoder import DecoderConfig
from bonsai_mlx.models.flux2 import Flux2Config
from bonsai_mlx.models.qwen3 import Qwen3Config
from bonsai_mlx.text.tokenizer import Codec

Config = TypeVar("Config")

_WEIGHTS = "diffusion_pytorch_model.safetensors"
_HALF_MAX = 65504
_BATCH_COUNT = "bn.num_batches_tracked"  # An integer that training left in the VAE.


@dataclass(frozen=True)
class Part(Generic[Config]):
    config: Config
    read: Read
    size: int  # The bytes of the tensors that it uses.


@dataclass(frozen=True)
class Pack:
    name: str
    codec: Codec
    encoder: Part[Qwen3Config]
    transformer: Part[Flux2Config]
    decoder: Part[DecoderConfig]


def open_pack(folder: Path) -> Pack:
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
    codec = Codec(vocabulary.from_json(source, size), size)
    if encoder.PADDING not in codec.markers:
        raise ModelError(f"{source} lacks {encoder.PADDING}, so it is not Qwen3's.")
    return Pack(_name(folder.absolute()), codec, text, transformer, _decoder(folder / "vae"))


def _name(folder: Path) -> str:
    in_cache = folder.parent.name == "snapshots"  # There a folder is named for its commit.
    return folder.parents[1].name.rpartition("--")[2] if in_cache else folder.name


def _encoder(folder: Path) -> Part[Qwen3Config]:
    settings = Fields.read(folder / "config.json")
    settings.require({"model_type": "qwen3"})
    config, size = Qwen3Config.from_json(settings), settings.get("vocab_size", int)
    config = encoder.shortened(config, size)
    entries = safetensors.read_entries(folder)
    return _part(config, encoder.shapes(config), entries, folder, settings.section("quantization"))


def _transformer(folder: Path) -> Part[Flux2Config]:
    config = Flux2Config.from_json(Fields.read(folder / "config.json"))
    packing = Fields.read(folder / "quantization_config.json")
    packing.require({"format": "mlx-packed-affine"})
    return _part(config, config.shapes(), safetensors.read_file(folder / _WEIGHTS), folder, packing)


def _decoder(folder: Path) -> Part[DecoderConfig]:
    settings = Fields.read(folder / "config.json")
    config = DecoderConfig.from_json(settings)
    entries = safetensors.read_file(folder / _WEIGHTS, ignored=[_BATCH_COUNT])
    return _part(config, config.shapes(), entries, folder, settings)


def _part(
    config: Config, shapes: Shapes, entries: Mapping[str, Entry], folder: Path, packing: Fields
) -> Part[Config]:
    def checked(name: str, shape: tuple[int, ...], packed: bool = False) -> Entry:
        if name not in entries:
            raise ModelError(f"{folder} lacks the tensor {name}.")
        entry = entries[name]
        if entry.shape != shape or (entry.dtype == "U32") != packed:
            raise ModelError(
                f"{entry.path}: {name} is {entry.dtype} {list(entry.shape)}, but the model's "
                f"settings imply {'U32' if packed else 'floats'} {list(shape)}."
            )
        return entry

    def with_sides(name: str, shape: tuple[int, ...]) -> list[Entry]:
        if len(shape) != 2 or name not in entries or entries[name].dtype != "U32":
            return [checked(name, shape)]
        (rows, columns), module = shape, name.removesuffix("weight")
        bits, group = _packing(packing, columns)
        sides = (checked(module + side, (rows, columns // group)) for side in ("scales", "biases"))
        return [checked(name, (rows, columns * bits // 32), packed=True), *sides]

    used = {name: with_sides(name, shape) for name, shape in shapes.items()}
    size = sum(entry.size for each in used.values() for entry in each)
    return Part(config, partial(_read, used, shapes), size)


def _packing(settings: Fields, columns: int) -> tuple[int, int]:
    bits, group = settings.get("bits", int), settings.get("group_size", int)
    fits = bits in KINDS and group in (32, 64, 128) and group >= KINDS[bits][0].group
    if not fits or columns % group:
        raise ModelError(
            f"{settings.source}: {bits}-bit weights in groups of {group} are not supported."
        )
    return bits, group


def _read(used: Mapping[str, list[Entry]], shapes: Shapes, name: str) -> Stored:
    weight, *sides = used[name]
    floats = [Matrix.dense(entry.read()) for entry in sides or [weight]]
    # Rounding to int8 would hide a NaN, and the kernels hold scales as float16.
    if not all(np.abs(part.floats()).max() <= _HALF_MAX for f in floats for part in f.chunks()):
        raise ModelError(f"{weight.path} is damaged: {name} holds infinity, NaN or a huge value.")
    if not sides:
        return floats[0]
    codes = weight.read().view(np.uint8)
    bits = 8 * codes.size // math.prod(shapes[name])
    if bits == 2 and any(has_code_three(codes[rows]) for rows in row_runs(*codes.shape)):
        raise ModelError(f"{weight.path}: {name} has four values, so it is not ternary.")
    return Packed(bits, codes, *(side.floats() for side in floats))
