"""Recurrent state on a device: buffers for each layer of each slot that is in use."""

from collections.abc import Iterable, Sequence

import numpy as np

from bonsai_mlx.backends.gpu.device import Buffer, Memory
from bonsai_mlx.backends.state import Recurrence
from bonsai_mlx.formats.matrix import Floats


class Slots:
    """There is no pool, since MLX would copy all of it to let a kernel write a part."""

    def __init__(
        self, recurrence: Recurrence | None, memory: Memory, cuts: Sequence[int] = ()
    ) -> None:
        """A layer's part is one buffer, or several if it is cut at some offsets."""
        self._recurrence, self._memory, self._cuts = recurrence, memory, cuts
        self._buffers: dict[int, list[Buffer]] = {}

    def count_with(self, slots: Iterable[int]) -> int:
        """The number of slots in use, counting these too."""
        return len({*self._buffers, *slots})

    def buffers(self, slot: int) -> list[Buffer]:
        """A slot's buffers, layer after layer. A step replaces each with its successor."""
        if not self._recurrence:
            return []
        if slot not in self._buffers:
            zeros = self._upload(np.zeros(self._recurrence.part_floats, np.float32))
            self._buffers[slot] = list(map(self._memory.copy, zeros * self._recurrence.layers))
        return self._buffers[slot]

    def parts(self, slot: int) -> list[list[Buffer]]:
        """A slot's buffers, in a list for each layer."""
        buffers, each = self.buffers(slot), len(self._cuts) + 1
        return [buffers[n : n + each] for n in range(0, len(buffers), each)]

    def copy(self, source: int, target: int) -> None:
        buffers = self.buffers(source)
        self.free(target)
        self._buffers[target] = list(map(self._memory.copy, buffers))

    def read(self, slot: int) -> Floats:
        """Return [layers, floats]. Where a part's last buffer stops short, the rest is zeros."""
        parts, floats = self.parts(slot), self._recurrence.part_floats if self._recurrence else 0
        values = np.zeros((len(parts), floats), np.float32)
        for row, part in zip(values, parts, strict=True):
            for start, buffer in zip((0, *self._cuts), part, strict=True):
                found = self._memory.read(buffer).ravel()
                row[start : start + len(found)] = found
        return values

    def write(self, slot: int, values: Floats) -> None:
        self.free(slot)
        self._buffers[slot] = [buffer for part in values for buffer in self._upload(part)]

    def free(self, slot: int) -> None:
        self._buffers.pop(slot, None)

    def clear(self) -> None:
        self._buffers.clear()

    def _upload(self, part: Floats) -> list[Buffer]:
        return list(map(self._memory.upload, np.split(part, self._cuts)))
