"""Memory for the kernels: zeroed, aligned to cache lines, and resident only once it is touched."""

import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

Buffer = NDArray[np.uint8]

_SLAB, _CACHE_LINE = 1 << 26, 128


def allocate(size: int, *, huge_pages: bool = False) -> Buffer:
    """Map `size` new bytes. `huge_pages` is only a hint to the system."""
    try:
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as cause:
        raise MemoryError from cause
    if huge_pages and (advice := getattr(mmap, "MADV_HUGEPAGE", None)):
        with suppress(OSError):
            memory.madvise(advice)
    return np.frombuffer(memory, np.uint8, size)


class Arena:
    """Cuts long-lived buffers from large slabs, so that they can lie on huge pages."""

    def __init__(self) -> None:
        self._rest: Buffer = np.empty(0, np.uint8)
        self._taken = 0

    def take(self, size: int) -> Buffer:
        if size > len(self._rest):
            # Each slab wastes part of a huge page, so a large model gets larger slabs.
            self._rest = allocate(max(size, _SLAB, self._taken // 4), huge_pages=True)
        self._taken += size
        taken, self._rest = self._rest[:size], self._rest[size + -size % _CACHE_LINE :]
        return taken
