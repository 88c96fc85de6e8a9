"""Recurrent state on a device: a buffer for each layer of each slot that is in use."""

from collections.abc import Iterable

import numpy as np

from bonsai_mlx.backends.gpu.device import Buffer, Memory
from bonsai_mlx.backends.state import Recurrence
from bonsai_mlx.formats.matrix import Floats


class Slots:
    """There is no pool, since MLX would copy all of it to let a kernel write a part."""

    def __init__(self, recurrence: Recurrence | None, memory: Memory) -> None:
        self._recurrence, self._memory = recurrence, memory
        self._parts: dict[int, list[Buffer]] = {}

    def count_with(self, slots: Iterable[int]) -> int:
        """How many will be in use, once these are."""
        return len({*self._parts, *slots})

    def parts(self, slot: int) -> list[Buffer]:
        """A step replaces each of these with its successor."""
        if not self._recurrence:
            return []
        if slot not in self._parts:
            zeros = self._memory.upload(np.zeros(self._recurrence.part_floats, np.float32))
            self._parts[slot] = [self._memory.copy(zeros) for _ in range(self._recurrence.layers)]
        return self._parts[slot]

    def copy(self, source: int, target: int) -> None:
        parts = self.parts(source)
        self.free(target)
        self._parts[target] = list(map(self._memory.copy, parts))

    def read(self, slot: int) -> Floats:
        parts = self.parts(slot)
        values = np.empty((len(parts), parts[0].shape[0] if parts else 0), np.float32)
        for row, part in zip(values, parts, strict=True):
            row[:] = self._memory.read(part)
        return values

    def write(self, slot: int, values: Floats) -> None:
        self.free(slot)
        self._parts[slot] = list(map(self._memory.upload, values))

    def free(self, slot: int) -> None:
        self._parts.pop(slot, None)

    def clear(self) -> None:
        self._parts.clear()
