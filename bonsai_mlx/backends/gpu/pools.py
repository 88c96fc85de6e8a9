"""KV pages on a device: for each precision, one buffer a layer, with a slot for each page."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.gpu.device import Buffer, Memory
from bonsai_mlx.backends.state import Precision, StateLayout
from bonsai_mlx.backends.step import Indexes

Words = NDArray[np.uint16]


@dataclass
class _Pool:
    layers: list[Buffer] = field(default_factory=list)  # Of 16-bit words.
    slots: dict[int, int] = field(default_factory=dict)  # By page.
    free: list[int] = field(default_factory=list)  # A heap.


class Pools:
    """The KV pools of every precision.

    Together with the bytes reserved for recurrent state, they stay within `limit` bytes at every
    moment, provided that the pages in use do.
    """

    def __init__(self, state: StateLayout, memory: Memory, limit: int) -> None:
        self.limit = limit
        self.moves = 0  # Counts the times that buffers were replaced.
        self._state, self._memory, self._reserved = state, memory, 0
        self._pools: dict[Precision, _Pool] = defaultdict(_Pool)

    def layers(self, precision: Precision) -> list[Buffer]:
        """A step replaces each of these with its successor."""
        return self._pools[precision].layers

    def slots(self, precision: Precision, pages: Sequence[int]) -> list[int]:
        """Return the pages' slots, finding room for any that are new."""
        pool = self._pools[precision]
        new = {page: None for page in pages if page not in pool.slots}
        if len(new) > len(pool.free):
            self._grow(precision, len(pool.slots) + len(new))
        pool.slots |= {page: heapq.heappop(pool.free) for page in new}
        return [pool.slots[page] for page in pages]

    def copy(self, precision: Precision, source: int, target: int) -> None:
        self._copy(precision, *self.slots(precision, [source, target]))

    def read(self, precision: Precision, page: int) -> Words:
        """Return [layers, words]."""
        parts = self._take(precision, self.slots(precision, [page]))
        return np.array(list(map(self._memory.read, parts)))

    def write(self, precision: Precision, page: int, words: Words) -> None:
        (slot,) = self.slots(precision, [page])
        self._put(precision, slot, list(map(self._memory.upload, words)))

    def free(self, precision: Precision, page: int) -> None:
        pool = self._pools[precision]
        if page in pool.slots:
            heapq.heappush(pool.free, pool.slots.pop(page))
        if pool.layers and not pool.slots:
            del self._pools[precision]
            self.moves += 1

    def reserve(self, size: int) -> None:
        """Leave this much of the limit unused, by giving up free slots if need be."""
        self._reserved = size
        for precision in self._pools:
            if self._spare() < 0:
                self._compact(precision)

    def clear(self) -> None:
        self._pools.clear()
        self.moves += 1

    def _spare(self) -> int:
        held = sum(layer.shape[0] for pool in self._pools.values() for layer in pool.layers)
        return self.limit - self._reserved - 2 * int(held)

    def _copy(self, precision: Precision, source: int, target: int) -> None:
        self._put(precision, target, self._take(precision, [source]))

    def _take(self, precision: Precision, slots: Sequence[int]) -> list[Buffer]:
        """Return a copy of these slots, end to end, for each layer."""
        memory, words = self._memory, self._state.cache_words(precision)
        rows = memory.upload(np.array(slots, np.int32))
        parts = [memory.take(layer, rows, words) for layer in self.layers(precision)]
        memory.settle(parts)  # Or they would hold the pools during the next write.
        return parts

    def _put(self, precision: Precision, slot: int, parts: list[Buffer]) -> None:
        memory, layers = self._memory, self.layers(precision)
        words = self._state.cache_words(precision)
        places = memory.upload(np.arange(slot * words, (slot + 1) * words, dtype=np.uint32))
        layers[:] = [memory.scatter(a, places, b) for a, b in zip(layers, parts, strict=True)]
        memory.settle(layers)

    def _grow(self, precision: Precision, needed: int) -> None:
        pool, size = self._pools[precision], self._state.page_bytes(precision)
        held = len(pool.slots) + len(pool.free)
        if (needed - held) * size > self._spare():
            for other in self._pools.keys() - {precision}:
                self._compact(other)
        more = min(max(4, min(held // 2, 64)), self._spare() // max(size, 1))
        self._resize(precision, max(needed, held + more))

    def _compact(self, precision: Precision) -> None:
        pool = self._pools[precision]
        if not pool.free:
            return
        for page, slot in pool.slots.items():
            if slot >= len(pool.slots):
                self._copy(precision, slot, pool.free[0])
                pool.slots[page] = heapq.heapreplace(pool.free, slot)
        self._resize(precision, len(pool.slots))

    def _resize(self, precision: Precision, count: int) -> None:
        pool = self._pools[precision]
        # A new slot only has to hold finite numbers, so it repeats the last old one.
        last = max(0, len(pool.slots) + len(pool.free) - 1)
        self._rebuild(precision, np.minimum(np.arange(count, dtype=np.int32), last))

    def _rebuild(self, precision: Precision, sources: Indexes) -> None:
        """Replace the pool's buffers, so that slot n holds what slot `sources[n]` did.

        A layer is copied on the device while there is room for two of it.
        """
        memory, pool, count = self._memory, self._pools[precision], len(sources)
        words, rows = self._state.cache_words(precision), memory.upload(sources)
        self.moves += 1
        if not pool.layers:
            zeros = memory.upload(np.zeros(words, np.uint16))
            pool.layers = [memory.take(zeros, rows, words) for _ in range(self._state.caches)]
        else:
            size, spare = 2 * count * words, 0
            for n in range(len(pool.layers)):
                if spare < size:
                    memory.settle(pool.layers)
                    spare = self._spare()
                if spare < size:
                    self._rebuild_through_host(pool.layers, n, sources, words)
                else:
                    pool.layers[n] = memory.take(pool.layers[n], rows, words)
                spare -= size
        memory.settle(pool.layers)
        pool.free = sorted(set(range(count)) - set(pool.slots.values()))

    def _rebuild_through_host(
        self, layers: list[Buffer], n: int, sources: Indexes, words: int
    ) -> None:
        rebuilt = self._memory.read(layers[n]).reshape(-1, words)[sources].ravel()
        layers[n] = self._memory.upload(rebuilt[:0])
        self._memory.settle(layers)
        layers[n] = self._memory.upload(rebuilt)
