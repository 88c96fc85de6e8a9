"""The paged KV cache on a device: a pool for each precision, with one buffer a layer.

The engine names a page by an id. The page's place in its pool is its page number, which is what the
kernels see, and which changes when a pool is compacted.
"""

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
    """The pages of one precision."""

    layers: list[Buffer] = field(default_factory=list)  # Of 16-bit words, for each layer.
    numbers: dict[int, int] = field(default_factory=dict)  # Each page's number, by its id.
    free: list[int] = field(default_factory=list)  # A heap of unused page numbers.

    @property
    def capacity(self) -> int:
        return len(self.numbers) + len(self.free)


class KVPools:
    """The KV pools of every precision.

    Together with the bytes reserved for recurrent state, they stay within `limit` bytes at every
    moment, provided that the pages in use do.
    """

    def __init__(self, state: StateLayout, memory: Memory, limit: int) -> None:
        self.limit = limit
        self.moves = 0  # Counts the times that buffers were replaced.
        self.state, self.memory, self._reserved = state, memory, 0
        self._pools: dict[Precision, _Pool] = defaultdict(_Pool)

    def layers(self, precision: Precision) -> list[Buffer]:
        """Return the list of a pool's buffers, in which a step puts their new versions."""
        return self._pools[precision].layers

    def page_numbers(self, precision: Precision, pages: Sequence[int]) -> list[int]:
        """Return the page number for each page id, finding room for any that are new."""
        pool = self._pools[precision]
        new = {page: None for page in pages if page not in pool.numbers}
        if len(new) > len(pool.free):
            self._grow(precision, len(pool.numbers) + len(new))
        pool.numbers |= {page: heapq.heappop(pool.free) for page in new}
        return [pool.numbers[page] for page in pages]

    def copy(self, precision: Precision, source: int, target: int) -> None:
        self._copy(precision, *self.page_numbers(precision, [source, target]))

    def read(self, precision: Precision, page: int) -> Words:
        """Return a page as [layers, words]."""
        parts = self._take(precision, self.page_numbers(precision, [page]))
        return np.array([self.memory.read(part) for part in parts])

    def write(self, precision: Precision, page: int, words: Words) -> None:
        (number,) = self.page_numbers(precision, [page])
        self._put(precision, number, [self.memory.upload(layer) for layer in words])

    def free(self, precision: Precision, page: int) -> None:
        pool = self._pools[precision]
        if page in pool.numbers:
            heapq.heappush(pool.free, pool.numbers.pop(page))
        if pool.layers and not pool.numbers:
            del self._pools[precision]
            self.moves += 1

    def reserve(self, size: int) -> None:
        """Leave this many bytes of the limit unused, by compacting the pools if need be."""
        self._reserved = size
        for precision in self._pools:
            if self._spare() < 0:
                self._compact(precision)

    def clear(self) -> None:
        self._pools.clear()
        self.moves += 1

    def _spare(self) -> int:
        """The bytes of the limit that are neither reserved nor in a pool."""
        held = sum(layer.shape[0] for pool in self._pools.values() for layer in pool.layers)
        return self.limit - self._reserved - 2 * int(held)

    def _copy(self, precision: Precision, source: int, target: int) -> None:
        self._put(precision, target, self._take(precision, [source]))

    def _take(self, precision: Precision, numbers: Sequence[int]) -> list[Buffer]:
        """Return a copy of these pages, end to end, for each layer."""
        memory, words = self.memory, self.state.cache_words(precision)
        rows = memory.upload(np.array(numbers, np.int32))
        parts = [memory.take(layer, rows, words) for layer in self.layers(precision)]
        memory.settle(parts)  # Unfinished copies would hold the pools during the next write.
        return parts

    def _put(self, precision: Precision, number: int, parts: list[Buffer]) -> None:
        """Overwrite one page, with a part for each layer."""
        memory, layers = self.memory, self.layers(precision)
        words = self.state.cache_words(precision)
        indexes = memory.upload(np.arange(number * words, (number + 1) * words, dtype=np.uint32))
        layers[:] = [memory.scatter(a, indexes, b) for a, b in zip(layers, parts, strict=True)]
        memory.settle(layers)

    def _grow(self, precision: Precision, needed: int) -> None:
        """Enlarge a pool to `needed` pages, and if there is room by half, from 4 to 64 pages."""
        pool, size = self._pools[precision], self.state.page_bytes(precision)
        if (needed - pool.capacity) * size > self._spare():
            for other in self._pools.keys() - {precision}:
                self._compact(other)
        more = min(max(4, min(pool.capacity // 2, 64)), self._spare() // max(size, 1))
        self._resize(precision, max(needed, pool.capacity + more))

    def _compact(self, precision: Precision) -> None:
        """Move the pages in use to the lowest numbers, and drop the rest of the pool."""
        pool = self._pools[precision]
        if not pool.free:
            return
        for page, number in pool.numbers.items():
            if number >= len(pool.numbers):
                self._copy(precision, number, pool.free[0])
                pool.numbers[page] = heapq.heapreplace(pool.free, number)
        self._resize(precision, len(pool.numbers))

    def _resize(self, precision: Precision, count: int) -> None:
        # A new page only has to hold finite values, so it repeats the last old page.
        last = max(0, self._pools[precision].capacity - 1)
        self._rebuild(precision, np.minimum(np.arange(count, dtype=np.int32), last))

    def _rebuild(self, precision: Precision, sources: Indexes) -> None:
        """Replace the pool's buffers, so that page number n holds what `sources[n]` did.

        A layer is copied on the device while there is room for both copies, and otherwise through
        host memory. Waiting for the copies so far frees their originals.
        """
        memory, pool, count = self.memory, self._pools[precision], len(sources)
        words, rows = self.state.cache_words(precision), memory.upload(sources)
        self.moves += 1
        if not pool.layers:
            zeros = memory.upload(np.zeros(words, np.uint16))
            pool.layers = [memory.take(zeros, rows, words) for _ in range(self.state.kv_layers)]
        else:
            size, spare = 2 * count * words, 0
            for n in range(len(pool.layers)):
                if spare < size:
                    memory.settle(pool.layers)
                    spare = self._spare()
                if spare < size:
                    on_host = memory.read(pool.layers[n]).reshape(-1, words)[sources].ravel()
                    pool.layers[n] = memory.upload(on_host[:0])  # Frees the old buffer first.
                    memory.settle(pool.layers)
                    pool.layers[n] = memory.upload(on_host)
                    del on_host
                else:
                    pool.layers[n] = memory.take(pool.layers[n], rows, words)
                spare -= size
        memory.settle(pool.layers)
        pool.free = sorted(set(range(count)) - set(pool.numbers.values()))
