"""KV pools that give MLX's attention, which is not paged, each sequence's cache as one array.

Where a sequence's page numbers are consecutive, its cache is a view of the pool. Otherwise the
sequence gets a mirror: a contiguous copy of its pages, made once and from then on written along
with the pool. If no mirror fits, the pool is defragmented for a long sequence that runs alone. Any
other sequence's pages are gathered in each layer of each step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from bonsai_mlx.backends.gpu.device import Memory
from bonsai_mlx.backends.gpu.kv_pools import KVPools
from bonsai_mlx.backends.state import PAGE, Precision, StateLayout
from bonsai_mlx.backends.step import Indexes, Span

_IDLE_STEPS = 16  # A mirror that no step has used for this long is dropped.
_DEFRAGMENT_STEPS = 64  # The fewest steps between two defragmentations, which copy the pool.


@dataclass(eq=False)
class Mirror:
    """A contiguous copy of one sequence's pages, equal to the pool wherever that was written."""

    numbers: tuple[int, ...]
    capacity: int  # In pages.
    layers: list[mx.array]  # A step puts their new versions into this list.
    last_step: int = 0

    def follows(self, numbers: tuple[int, ...]) -> bool:
        """Whether these page numbers and the mirror's are the same, as far as both go."""
        count = min(len(numbers), len(self.numbers))
        return (
            numbers[count - 1] == self.numbers[count - 1]
            and numbers[:count] == self.numbers[:count]
        )


def consecutive(numbers: tuple[int, ...]) -> bool:
    return numbers == tuple(range(numbers[0], numbers[0] + len(numbers)))


def _capacity_for(numbers: tuple[int, ...]) -> int:
    """A new mirror's pages, with some to grow into."""
    return len(numbers) + max(4, len(numbers) // 4)


class MirroredPools(KVPools):
    """KV pools with mirrors, which use only spare memory and are dropped when that is needed."""

    def __init__(self, state: StateLayout, memory: Memory, limit: int) -> None:
        super().__init__(state, memory, limit)
        self._mirrors: list[Mirror] = []
        self._written: set[int] = set()  # The page numbers that hold anything.
        self._steps = self._next_defragment = 0

    def mirrors_for(self, spans: Sequence[Span]) -> list[Mirror | None]:
        """Return each span's mirror, for a step that is about to write their pages."""
        self._steps += 1
        found = [None if consecutive(span.pages) else self._mirror(span.pages) for span in spans]
        writers: dict[int, list[Mirror | None]] = {}
        for span, mirror in zip(spans, found, strict=True):
            for number in span.pages[span.start // PAGE :]:
                writers.setdefault(number, []).append(mirror)
        self._written.update(writers)

        def misses_a_write(mirror: Mirror) -> bool:
            return any(writers[number] != [mirror] for number in writers.keys() & mirror.numbers)

        self._drop(lambda m: misses_a_write(m) or m.last_step < self._steps - _IDLE_STEPS)
        return [mirror if mirror in self._mirrors else None for mirror in found]

    def defragment(self, numbers: tuple[int, ...]) -> bool:
        """Make a sequence's pages consecutive, if they fill much of the pool and no mirror fits.

        Return whether any page has moved.
        """
        pool = self._pools[Precision.F16]
        if (
            consecutive(numbers)
            or self._fits(numbers)
            or any(m.follows(numbers) for m in self._mirrors)
        ):
            return False
        if self._steps < self._next_defragment or 4 * len(numbers) < pool.capacity:
            return False
        self._next_defragment = self._steps + _DEFRAGMENT_STEPS
        page_in = {number: page for page, number in pool.numbers.items()}
        own = dict.fromkeys(page_in[number] for number in numbers)
        # The sequence's pages go last, so that it can grow into the free pages.
        order = [*(page for page in pool.numbers if page not in own), *own]
        sources = [*(pool.numbers[page] for page in order), *pool.free]
        pool.numbers = {page: number for number, page in enumerate(order)}
        self._written = {number for number, source in enumerate(sources) if source in self._written}
        self._rebuild(Precision.F16, np.array(sources, np.int32))
        return True

    def free(self, precision: Precision, page: int) -> None:
        if (number := self._pools[precision].numbers.get(page)) is not None:
            self._written.discard(number)
            self._drop(lambda mirror: number in mirror.numbers)
        super().free(precision, page)

    def reserve(self, size: int) -> None:
        super().reserve(size)
        if self._room() < 0:
            self._mirrors = []

    def clear(self) -> None:
        self._mirrors, self._written = [], set()
        super().clear()

    def _put(self, precision: Precision, number: int, parts: list[mx.array]) -> None:
        self._written.add(number)
        self._drop(lambda mirror: number in mirror.numbers)
        super()._put(precision, number, parts)

    def _rebuild(self, precision: Precision, sources: Indexes) -> None:
        self._mirrors = []
        super()._rebuild(precision, sources)

    def _mirror(self, numbers: tuple[int, ...]) -> Mirror | None:
        """Find, extend or build the mirror of these pages. Return None if there is no room."""
        untaken = (mirror for mirror in self._mirrors if mirror.last_step < self._steps)
        mirror = next((mirror for mirror in untaken if mirror.follows(numbers)), None)
        if mirror and not self._extend(mirror, numbers):
            self._mirrors.remove(mirror)
            mirror = None
        mirror = mirror or self._build(numbers)
        if mirror:
            mirror.last_step = self._steps
        return mirror

    def _extend(self, mirror: Mirror, numbers: tuple[int, ...]) -> bool:
        """Add the pages that a mirror lacks, if they are empty and within its capacity."""
        more = numbers[len(mirror.numbers) :]
        if len(numbers) > mirror.capacity or not self._written.isdisjoint(more):
            return False
        mirror.numbers += more
        return True

    def _build(self, numbers: tuple[int, ...]) -> Mirror | None:
        if not self._fits(numbers):
            return None
        capacity = _capacity_for(numbers)
        # The spare pages only have to hold finite values, so they repeat the last page.
        padded = numbers + numbers[-1:] * (capacity - len(numbers))
        self._mirrors.append(Mirror(numbers, capacity, self._take(Precision.F16, padded)))
        return self._mirrors[-1]

    def _fits(self, numbers: tuple[int, ...]) -> bool:
        return _capacity_for(numbers) * self.state.page_bytes() <= self._room()

    def _room(self) -> int:
        """The spare bytes that mirrors have not taken."""
        pages = sum(mirror.capacity for mirror in self._mirrors)
        return self._spare() - pages * self.state.page_bytes()

    def _drop(self, unwanted: Callable[[Mirror], bool]) -> None:
        self._mirrors = [mirror for mirror in self._mirrors if not unwanted(mirror)]
