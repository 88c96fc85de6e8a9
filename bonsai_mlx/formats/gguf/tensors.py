"""The tensors of a GGUF, which may be split into shards."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.gguf import blocks, other_blocks, type42
from bonsai_mlx.formats.gguf.blocks import BlockLayout
from bonsai_mlx.formats.gguf.header import GgufHeader, TensorInfo
from bonsai_mlx.formats.gguf.other_blocks import OtherLayout
from bonsai_mlx.formats.mapping import check_complete
from bonsai_mlx.formats.matrix import Bytes, Matrix
from bonsai_mlx.formats.tensor import Tensor

_REFUSED = {9: "Q8_1", 15: "Q8_K", 40: "NVFP4"}


class GgufTensors:
    def __init__(self, shards: Sequence[GgufHeader], layout: str | None) -> None:
        """`layout` says what type 42 means, where the file leaves that open."""
        self._layouts = _layouts(shards, layout)
        self._entries = {entry.name: entry for shard in shards for entry in shard.entries}
        self._shard_of = {entry.name: shard for shard in shards for entry in shard.entries}
        for shard in shards:
            _check_places(shard, self._layouts)

    def tensors(self) -> dict[str, Tensor]:
        return {name: self._tensor(entry) for name, entry in self._entries.items()}

    def rows(self, name: str, first: int, count: int) -> Tensor:
        """Some rows of a matrix, as a tensor of their own."""
        whole = self._entries[name]
        skipped = self._layouts[whole.type_id].size(first * whole.shape[1])
        shape = count, whole.shape[1]
        return self._tensor(replace(whole, shape=shape, offset=whole.offset + skipped))

    def are_equal(self, *names: str) -> bool:
        """Whether two tensors have the same type, shape and bytes."""
        a, b = (self._entries[name] for name in names)
        if (a.type_id, a.shape) != (b.type_id, b.shape):
            return False
        first, second, step = self._bytes(a), self._bytes(b), 1 << 20
        return all(
            np.array_equal(first[at : at + step], second[at : at + step])
            for at in range(0, len(first), step)
        )

    def _tensor(self, entry: TensorInfo) -> Tensor:
        layout = self._layouts[entry.type_id]
        return Tensor(
            entry.shape,
            layout.qtype,
            layout.name,
            partial(self._read, entry),
            approximated=isinstance(layout, OtherLayout) and not layout.qtype.low_bit,
            stored_size=layout.size(entry.weights),
        )

    def _read(self, entry: TensorInfo) -> Matrix:
        layout, rows = self._layouts[entry.type_id], entry.weights // entry.shape[-1]
        if isinstance(layout, OtherLayout):
            return layout.decode(self._bytes(entry), rows)
        return blocks.decode(layout, self._bytes(entry), rows)

    def _bytes(self, entry: TensorInfo) -> Bytes:
        header, size = self._shard_of[entry.name], self._layouts[entry.type_id].size(entry.weights)
        return header.file.bytes(header.data_start + entry.offset, size)


def _layouts(
    shards: Sequence[GgufHeader], override: str | None
) -> dict[int, BlockLayout | OtherLayout]:
    """Return the layout of each type id in the file."""
    layouts: dict[int, BlockLayout | OtherLayout] = dict(blocks.BY_ID)
    placed = [(header, entry) for header in shards for entry in header.entries]
    for header, entry in placed:
        if entry.type_id in other_blocks.NAMES:
            layouts[entry.type_id] = OtherLayout.of(entry.type_id)
        if entry.type_id not in layouts and entry.type_id != type42.TYPE_ID:
            known = _REFUSED.get(entry.type_id)
            ours = [one.name for one in (*blocks.BY_ID.values(), *type42.LAYOUTS.values())]
            raise ModelError(
                f"{header.path}: {entry.name} has tensor type {entry.type_id}"
                f"{f' ({known})' if known else ''}, which is not supported. Supported types are "
                f"{', '.join([*ours, *other_blocks.NAMES.values()])}."
            )
        if not entry.shape or not entry.weights:
            raise ModelError(f"{header.path}: {entry.name} has shape {list(entry.shape)}.")
    if any(entry.type_id == type42.TYPE_ID for _, entry in placed):
        layouts[type42.TYPE_ID] = type42.detect(shards, override)
    return layouts


def _check_places(header: GgufHeader, layouts: dict[int, BlockLayout | OtherLayout]) -> None:
    end = 0
    for entry in sorted(header.entries, key=lambda entry: entry.offset):
        layout = layouts[entry.type_id]
        if entry.shape[-1] % layout.group or entry.offset < end:
            raise ModelError(f"{header.path} is damaged: {entry.name} does not fit its place.")
        end = entry.offset + layout.size(entry.weights)
    if header.entries:  # A first shard may hold only the keys, with no padding after them.
        check_complete(header.path, header.file_size, header.data_start + end)
