"""Reads the header of a GGUF, or of each shard of a split GGUF: its keys and its tensor table."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.model_file import ModelFile, check_complete, wrong_format
from bonsai_mlx.formats.names import shard_names

MAGIC = b"GGUF"
ALIGNMENT = 32
U32, I32, F32, BOOL, STRING, ARRAY = 4, 5, 6, 7, 8, 9
SCALARS = dict(zip((0, 1, 2, 3, U32, I32, F32, BOOL, 10, 11, 12), "BbHhIif?Qqd", strict=True))

_MAX_ENTRIES = 1 << 16
_MAX_ITEMS = 1 << 22
_MANY = 100  # With more strings than this, NumPy reads them quicker than a loop.
_MAX_DEPTH = 8  # Of arrays within arrays.


@dataclass(frozen=True)
class TensorInfo:
    """A row of the tensor table."""

    name: str
    shape: tuple[int, ...]  # Outermost first, as in NumPy.
    type_id: int
    offset: int  # From the start of the data.

    @property
    def weights(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class GgufHeader:
    """The header of one GGUF file."""

    path: Path
    file: ModelFile
    fields: Fields
    entries: list[TensorInfo]
    alignment: int
    data_start: int


class _Cursor:
    """Reads a header's values in order, checking each count against the file's size."""

    def __init__(self, path: Path, data: memoryview) -> None:
        self.path, self.data, self.at = path, data, 0

    def damaged(self, what: str) -> ModelError:
        return ModelError(
            f"{self.path} is damaged: {what} near byte {self.at:,}. Download or convert it again."
        )

    def take(self, size: int) -> memoryview:
        check_complete(self.path, len(self.data), self.at + size)
        self.at += size
        return self.data[self.at - size : self.at]

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code)))

    def count(self, code: str, limit: int) -> int:
        count: int = self.numbers(code)[0]
        if count > limit:
            raise self.damaged(f"a count of {count:,}")
        return count

    def strings(self, count: int) -> list[str]:
        try:
            strings = self.plain_strings(count) if count > _MANY else []
            data, at, unpack = self.data, self.at, struct.Struct("<Q").unpack_from
            for _ in range(count - len(strings)):
                start = at + 8
                at = start + unpack(data, at)[0]
                if at > len(data):
                    break
                strings.append(str(data[start:at], "utf-8"))
        except struct.error:
            at += 8
        except UnicodeDecodeError:
            raise self.damaged("text that is not UTF-8") from None
        self.take(at - self.at)
        return strings

    def plain_strings(self, most: int) -> list[str]:
        """Read many strings at once, up to the first that is empty, long or holds a zero byte.

        A vocabulary has 500,000 strings, each after a length of 8 bytes. A short length ends in
        zeros, so text can start only where a nonzero byte follows zeros. We find all such places,
        keep those where each length leads to the next place, and split the text at the lengths.
        """
        window = np.frombuffer(self.data[self.at : self.at + 32 * most], np.uint8)
        zero = window == 0
        heads = np.flatnonzero(zero[6:-2] & zero[7:-1] & ~zero[8:])[:most]
        if not len(heads) or heads[0]:
            return []
        lengths = np.ndarray(len(window) - 7, "<u8", window, strides=(1,))[heads]
        chained = np.append(np.diff(heads) - 8 == lengths[:-1], False) & (lengths < 1 << 16)
        count = int(chained.argmin())  # The first string whose length does not lead to the next.
        text = window[: heads[count]].copy()
        text[heads[:count]] = text[heads[:count] + 1] = 0
        if len(text) - np.count_nonzero(text) != 8 * count:
            return []
        self.at += len(text)
        return str(text.data, "utf-8").split("\0" * 8)[1:]

    def values(self, type_id: int, count: int, depth: int = 0) -> list[Any]:
        if type_id == ARRAY and depth < _MAX_DEPTH:
            return [
                self.values(self.numbers("I")[0], self.count("Q", _MAX_ITEMS), depth + 1)
                for _ in range(count)
            ]
        if type_id == STRING:
            return self.strings(count)
        if type_id not in SCALARS:
            raise self.damaged(f"a value of type {type_id}")
        return list(self.numbers(SCALARS[type_id], count))

    def value(self) -> Any:
        return self.values(self.numbers("I")[0], 1)[0]

    def entry(self) -> TensorInfo:
        (name,) = self.strings(1)
        shape = self.numbers("Q", self.count("I", 4))[::-1]
        return TensorInfo(name, shape, self.numbers("I")[0], self.numbers("Q")[0])


def read_header(path: Path) -> GgufHeader:
    file = ModelFile.at(path)
    cursor = _Cursor(path, file.bytes(0, file.size).data)
    if cursor.data[:4] != MAGIC:
        advice = "For safetensors, give the checkpoint's folder"
        start = bytes(cursor.data[:4])
        raise wrong_format(path, "a GGUF file", f"it starts with {start!r}. {advice}")
    _, version = cursor.numbers("I", 2)
    if version in (2 << 24, 3 << 24):
        raise ModelError(f"{path} is big-endian; only little-endian GGUF files are supported.")
    if version not in (2, 3):
        raise ModelError(f"{path} is GGUF version {version}; versions 2 and 3 are supported.")

    tensors, keys = cursor.count("Q", _MAX_ENTRIES), cursor.count("Q", _MAX_ENTRIES)
    fields = Fields({cursor.strings(1)[0]: cursor.value() for _ in range(keys)}, path)
    entries = [cursor.entry() for _ in range(tensors)]
    if len({entry.name for entry in entries}) < tensors:
        raise cursor.damaged("two tensors with one name")
    alignment = fields.get("general.alignment", int, ALIGNMENT)
    if alignment < 1:
        raise cursor.damaged(f"an alignment of {alignment}")
    return GgufHeader(path, file, fields, entries, alignment, cursor.at + -cursor.at % alignment)


def read_shards(path: Path) -> list[GgufHeader]:
    """Read the header of each shard, in order, given any shard. An unsplit GGUF is one shard.

    As llama.cpp writes a split GGUF, the first shard has the keys, and each has some tensors.
    """
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if path.exists():
        named = read_header(path)
        number, count = _shard_number(named)
        if count == 1:
            return [named]
        if count != len(paths):
            raise ModelError(
                f"{path} is shard {number} of {count} of a split GGUF, and the others are found by "
                f"their names. Give it back the name that ends in -{number:05}-of-{count:05}.gguf."
            )
    if missing := [shard for shard in paths if not shard.exists()]:
        raise ModelError(
            f"{missing[0]} is missing. This split GGUF needs all {len(paths)} shards in one folder."
        )

    headers = [named if shard == path else read_header(shard) for shard in paths]
    for number, header in enumerate(headers, 1):
        if _shard_number(header) != (number, len(paths)):
            raise ModelError(
                f"{header.path} is not shard {number} of {len(paths)}, as its name says. "
                "Download it again."
            )
    names = [entry.name for header in headers for entry in header.entries]
    if len(set(names)) < len(names):
        raise ModelError(f"The shards of {path} repeat a tensor. Download them all again.")
    return headers


def _shard_number(header: GgufHeader) -> tuple[int, int]:
    """A shard's number, from 1, and the number of shards. A merged file says that it has 0."""
    return header.fields.get("split.no", int, 0) + 1, header.fields.get("split.count", int, 1) or 1
