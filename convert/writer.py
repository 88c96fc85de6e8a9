"""Writes a GGUF in one pass."""

import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

from bonsai_mlx.formats.gguf import blocks, header
from bonsai_mlx.formats.matrix import Matrix

_TYPES = {bool: header.BOOL, int: header.U32, float: header.F32, str: header.STRING}
_ITEM_TYPES = _TYPES | {int: header.I32}


class GgufWriter:
    """Writes the keys, leaves room for the tensor table, and fills the table in at `finish`."""

    def __init__(
        self, file: BinaryIO, keys: Mapping[str, object], shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._file, self._shapes = file, shapes
        self._placed: dict[str, tuple[int, int]] = {}  # Each tensor's type id and offset.
        file.write(header.MAGIC + struct.pack("<IQQ", 3, len(shapes), len(keys)))
        for key, value in keys.items():
            file.write(_string(key) + _value(value))
        self._table_start = file.tell()
        file.write(self._table(dict.fromkeys(shapes, (0, 0))))
        self._pad()
        self._data_start = file.tell()

    def add(self, name: str, layout: blocks.BlockLayout, matrix: Matrix) -> None:
        self._placed[name] = layout.type_id, self._file.tell() - self._data_start
        for chunk in matrix.chunks():
            self._file.write(blocks.encode(layout, chunk).data)
        self._pad()

    def finish(self) -> None:
        assert self._placed.keys() == self._shapes.keys()
        self._file.seek(self._table_start)
        self._file.write(self._table(self._placed))

    def _table(self, placed: Mapping[str, tuple[int, int]]) -> bytes:
        table = b""
        for name, place in placed.items():
            shape = self._shapes[name]
            table += _string(name)
            table += struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), *place)
        return table

    def _pad(self) -> None:
        self._file.write(bytes(-self._file.tell() % header.ALIGNMENT))


def _string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> bytes:
    if not isinstance(value, list):
        return struct.pack("<I", _TYPES[type(value)]) + _items(_TYPES[type(value)], [value])
    item_type = _ITEM_TYPES[type(value[0])] if value else header.STRING
    return struct.pack("<IIQ", header.ARRAY, item_type, len(value)) + _items(item_type, value)


def _items(type_id: int, values: list[Any]) -> bytes:
    if type_id == header.STRING:
        return b"".join(map(_string, values))
    return struct.pack(f"<{len(values)}{header.SCALARS[type_id]}", *values)
