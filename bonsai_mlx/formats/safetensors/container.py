"""The safetensors container, as one file or as shards listed in an index."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.base.files import parse_json
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.model_file import ModelFile, check_complete, inside, wrong_format

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16, "U32": np.uint32}
_MAX_RANK = 8
_MAX_HEADER = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's type, shape and place in a safetensors file."""

    file: ModelFile
    start: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(_DTYPES[self.dtype]).itemsize

    def read(self) -> NDArray[Any]:
        """Map the tensor as [rows, columns]. BF16 comes as uint16."""
        raw = self.file.bytes(self.start, self.size)
        return raw.view(_DTYPES[self.dtype]).reshape(-1, self.shape[-1])


def read_folder(folder: Path) -> dict[str, StoredTensor]:
    """Read the headers of a folder's one file, or of all the shards in its index."""
    if not (names := weight_files(folder)):
        raise ModelError(f"{folder} holds no weights: it has neither {SINGLE} nor {INDEX}.")
    entries: dict[str, StoredTensor] = {}
    for name in names:
        entries |= read_file(inside(folder, name, folder / INDEX))
    return entries


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold a checkpoint folder's tensors."""
    if (folder / SINGLE).exists():
        return [SINGLE]
    return sorted(shard_files(folder / INDEX)) if (folder / INDEX).exists() else []


def shard_files(index: Path) -> set[str]:
    places = Fields.read(index).section("weight_map")
    return {places.get(tensor, str) for tensor in places.values}


def read_file(path: Path, ignored: Collection[str] = ()) -> dict[str, StoredTensor]:
    """Read and check one file's header, leaving out the `ignored` tensors."""
    file = ModelFile.at(path)
    length = int.from_bytes(file.bytes(0, 8).tobytes(), "little")
    if length > _MAX_HEADER:
        raise wrong_format(path, "a safetensors file", "it has no header. Download it again")
    text = file.bytes(8, length).tobytes()
    header = Fields(parse_json(text, f"The header of {path}", ModelError), path)

    entries = {}
    for name in sorted(header.values.keys() - {"__metadata__", *ignored}):
        fields = header.section(name)
        dtype, shape = fields.get("dtype", str), tuple(fields.items("shape", int))
        if dtype not in _DTYPES:
            raise ModelError(
                f"{path}: {name} has type {dtype}, which is not supported. "
                "Supported types are F32, F16, BF16 and MLX's packed U32."
            )
        if not 0 < len(shape) <= _MAX_RANK or 0 in shape:
            raise ModelError(f"{path}: {name} has shape {list(shape)}, which is not supported.")
        offsets = fields.items("data_offsets", int)
        if len(offsets) != 2 or min(*offsets, *shape) < 0:
            raise ModelError(f"{path} is damaged: {name} has no valid shape or place.")
        entries[name] = entry = StoredTensor(file, 8 + length + offsets[0], dtype, shape)
        if offsets[1] - offsets[0] != entry.size:
            raise ModelError(f"{path} is damaged: the shape of {name} does not match its size.")
    end = max((entry.start + entry.size for entry in entries.values()), default=0)
    check_complete(path, file.size, end)
    return entries
