"""Recurrent state on a device: buffers for each layer of each slot that is in use."""

from collections.abc import Iterable, Sequence

import numpy as np

from bonsai_mlx.backends.gpu.device import Buffer, Memory
from bonsai_mlx.backends.state import Recurrence
from bonsai_mlx.base.arrays import Floats


class SlotBuffers:
    """Each slot's own buffers. MLX would copy a whole pool to let a kernel write one slot."""

    def __init__(
        self, recurrence: Recurrence | None, memory: Memory, cuts: Sequence[int] = ()
    ) -> None:
        """A layer's part is one buffer, or several if it is cut at some offsets."""
        self._recurrence, self._memory, self._cuts = recurrence, memory, cuts
        self._buffers: dict[int, list[Buffer]] = {}

    def count_with(self, slots: Iterable[int]) -> int:
        """The number of slots in use, counting the given slots too."""
        return len({*self._buffers, *slots})

    def buffers(self, slot: int) -> list[Buffer]:
        """Return the list of a slot's buffers, in which a step puts their new versions."""
        if not self._recurrence:
            return []
        if slot not in self._buffers:
            layers = range(self._recurrence.layers)
            zeros = self._upload(np.zeros(self._recurrence.part_floats, np.float32))
            self._buffers[slot] = [self._memory.copy(z) for _ in layers for z in zeros]
        return self._buffers[slot]

    def parts(self, slot: int) -> list[list[Buffer]]:
        """A slot's buffers, in a list for each layer."""
        buffers, each = self.buffers(slot), len(self._cuts) + 1
        return [buffers[n : n + each] for n in range(0, len(buffers), each)]

    def copy(self, source: int, target: int) -> None:
        buffers = self.buffers(source)
        self.free(target)
        self._buffers[target] = [self._memory.copy(buffer) for buffer in buffers]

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
        return [self._memory.upload(piece) for piece in np.split(part, self._cuts)]
