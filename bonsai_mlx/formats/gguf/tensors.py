"""The tensors of a GGUF, which may be split into shards."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bonsai_mlx.base.arrays import Bytes
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.gguf import blocks, type42
from bonsai_mlx.formats.gguf.blocks import BlockLayout, ForeignLayout
from bonsai_mlx.formats.gguf.header import GgufHeader, TensorInfo
from bonsai_mlx.formats.matrix import Matrix, Tensor
from bonsai_mlx.formats.model_file import check_complete

_REFUSED = {9: "Q8_1", 15: "Q8_K", 40: "NVFP4"}


class GgufTensors:
    """The tensors of all a GGUF's shards, checked against the files and read on demand."""

    def __init__(self, shards: Sequence[GgufHeader], layout: str | None) -> None:
        """Check the shards. `layout` says what type 42 means, where the file leaves that open."""
        self._layouts = _layouts(shards, layout)
        self._entries = {entry.name: entry for shard in shards for entry in shard.entries}
        self._shard_of = {entry.name: shard for shard in shards for entry in shard.entries}
        for shard in shards:
            _check_offsets(shard, self._layouts)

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
        layout, rows = self._layouts[entry.type_id], entry.weights // entry.shape[-1]

        def read() -> Matrix:
            if isinstance(layout, ForeignLayout):
                return layout.decode(self._bytes(entry), rows)
            return blocks.decode(layout, self._bytes(entry), rows)

        approximated = isinstance(layout, ForeignLayout) and not layout.qtype.low_bit
        size = layout.size(entry.weights)
        return Tensor(entry.shape, layout.qtype, layout.name, read, approximated, size)

    def _bytes(self, entry: TensorInfo) -> Bytes:
        header, size = self._shard_of[entry.name], self._layouts[entry.type_id].size(entry.weights)
        return header.file.bytes(header.data_start + entry.offset, size)


def _layouts(
    shards: Sequence[GgufHeader], override: str | None
) -> dict[int, BlockLayout | ForeignLayout]:
    """Return the layout of each type id in the file."""
    layouts: dict[int, BlockLayout | ForeignLayout] = dict(blocks.BY_ID)
    placed = [(header, entry) for header in shards for entry in header.entries]
    for header, entry in placed:
        if entry.type_id in blocks.FOREIGN_TYPES:
            layouts[entry.type_id] = ForeignLayout.of(entry.type_id)
        if entry.type_id not in layouts and entry.type_id != type42.TYPE_ID:
            known = _REFUSED.get(entry.type_id)
            ours = [own.name for own in (*blocks.BY_ID.values(), *type42.LAYOUTS.values())]
            raise ModelError(
                f"{header.path}: {entry.name} has tensor type {entry.type_id}"
                f"{f' ({known})' if known else ''}, which is not supported. Supported types are "
                f"{', '.join([*ours, *blocks.FOREIGN_TYPES.values()])}."
            )
        if not entry.shape or not entry.weights:
            raise ModelError(f"{header.path}: {entry.name} has shape {list(entry.shape)}.")
    if any(entry.type_id == type42.TYPE_ID for _, entry in placed):
        layouts[type42.TYPE_ID] = type42.detect(shards, override)
    return layouts


def _check_offsets(header: GgufHeader, layouts: dict[int, BlockLayout | ForeignLayout]) -> None:
    """Check that the tensors are made of whole blocks, do not overlap, and end within the file."""
    end = 0
    for entry in sorted(header.entries, key=lambda entry: entry.offset):
        layout = layouts[entry.type_id]
        if entry.shape[-1] % layout.group or entry.offset < end:
            raise ModelError(f"{header.path} is damaged: {entry.name} does not fit its place.")
        end = entry.offset + layout.size(entry.weights)
    if header.entries:  # A first shard may hold only the keys, with no padding after them.
        check_complete(header.path, header.file.size, header.data_start + end)
