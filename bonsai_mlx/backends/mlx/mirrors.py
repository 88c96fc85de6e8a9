"""KV pools that give MLX's attention, which is not paged, each sequence's cache as one array.

Here a slot is a page's position in the pool. Where a sequence's slots are consecutive, its cache is
a view of the pool. Otherwise the sequence gets a mirror: a contiguous copy of its pages, made once
and from then on written along with the pool. If no mirror fits, the pool is defragmented for a long
sequence that runs alone. Any other sequence's pages are gathered in each layer of each step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from bonsai_mlx.backends.gpu.device import Memory
from bonsai_mlx.backends.gpu.pools import Pools
from bonsai_mlx.backends.state import PAGE, Precision, StateLayout
from bonsai_mlx.backends.step import Indexes, Span

_IDLE_STEPS = 16  # A mirror that no step has used for this long is dropped.
_DEFRAGMENT_STEPS = 64  # The fewest steps between two defragmentations, which copy the pool.


@dataclass(eq=False)
class Mirror:
    """A contiguous copy of one sequence's pages, equal to the pool wherever that was written."""

    slots: tuple[int, ...]
    capacity: int  # In pages.
    layers: list[mx.array]  # A step replaces each of these with its successor.
    last_step: int = 0

    def follows(self, slots: tuple[int, ...]) -> bool:
        """Whether these slots and the mirror's are the same, as far as both go."""
        count = min(len(slots), len(self.slots))
        return slots[count - 1] == self.slots[count - 1] and slots[:count] == self.slots[:count]


def consecutive(slots: tuple[int, ...]) -> bool:
    return slots == tuple(range(slots[0], slots[0] + len(slots)))


def _capacity_for(slots: tuple[int, ...]) -> int:
    """A new mirror's pages, with some to grow into."""
    return len(slots) + max(4, len(slots) // 4)


class MirroredPools(Pools):
    """KV pools with mirrors, which use only spare memory and are dropped when that is needed."""

    def __init__(self, state: StateLayout, memory: Memory, limit: int) -> None:
        super().__init__(state, memory, limit)
        self._mirrors: list[Mirror] = []
        self._written: set[int] = set()  # The slots that hold anything.
        self._steps = self._next_defragment = 0

    def mirrors_for(self, spans: Sequence[Span]) -> list[Mirror | None]:
        """Return each span's mirror, for a step that is about to write their pages."""
        self._steps += 1
        found = [None if consecutive(span.pages) else self._mirror(span.pages) for span in spans]
        writers: dict[int, list[Mirror | None]] = {}
        for span, mirror in zip(spans, found, strict=True):
            for slot in span.pages[span.start // PAGE :]:
                writers.setdefault(slot, []).append(mirror)
        self._written.update(writers)

        def misses_a_write(mirror: Mirror) -> bool:
            return any(writers[slot] != [mirror] for slot in writers.keys() & mirror.slots)

        self._drop(lambda m: misses_a_write(m) or m.last_step < self._steps - _IDLE_STEPS)
        return [mirror if mirror in self._mirrors else None for mirror in found]

    def defragment(self, slots: tuple[int, ...]) -> bool:
        """Make a sequence's slots consecutive, if they fill much of the pool and no mirror fits.

        Return whether any page has moved.
        """
        pool = self._pools[Precision.F16]
        if consecutive(slots) or self._fits(slots) or any(m.follows(slots) for m in self._mirrors):
            return False
        if self._steps < self._next_defragment or 4 * len(slots) < len(pool.slots) + len(pool.free):
            return False
        self._next_defragment = self._steps + _DEFRAGMENT_STEPS
        page_in = {slot: page for page, slot in pool.slots.items()}
        own = dict.fromkeys(page_in[slot] for slot in slots)
        # The sequence's pages go last, so that it can grow into the free slots.
        order = [*(page for page in pool.slots if page not in own), *own]
        sources = [*(pool.slots[page] for page in order), *pool.free]
        pool.slots = {page: slot for slot, page in enumerate(order)}
        self._written = {slot for slot, source in enumerate(sources) if source in self._written}
        self._rebuild(Precision.F16, np.array(sources, np.int32))
        return True

    def free(self, precision: Precision, page: int) -> None:
        if (slot := self._pools[precision].slots.get(page)) is not None:
            self._written.discard(slot)
            self._drop(lambda mirror: slot in mirror.slots)
        super().free(precision, page)

    def reserve(self, size: int) -> None:
        super().reserve(size)
        if self._room() < 0:
            self._mirrors = []

    def clear(self) -> None:
        self._mirrors, self._written = [], set()
        super().clear()

    def _put(self, precision: Precision, slot: int, parts: list[mx.array]) -> None:
        self._written.add(slot)
        self._drop(lambda mirror: slot in mirror.slots)
        super()._put(precision, slot, parts)

    def _rebuild(self, precision: Precision, sources: Indexes) -> None:
        self._mirrors = []
        super()._rebuild(precision, sources)

    def _mirror(self, slots: tuple[int, ...]) -> Mirror | None:
        untaken = (mirror for mirror in self._mirrors if mirror.last_step < self._steps)
        mirror = next((mirror for mirror in untaken if mirror.follows(slots)), None)
        if mirror and not self._extend(mirror, slots):
            self._mirrors.remove(mirror)
            mirror = None
        if mirror := mirror or self._build(slots):
            mirror.last_step = self._steps
        return mirror

    def _extend(self, mirror: Mirror, slots: tuple[int, ...]) -> bool:
        """Add the slots that a mirror lacks, if they are empty and within its capacity."""
        more = slots[len(mirror.slots) :]
        if len(slots) > mirror.capacity or not self._written.isdisjoint(more):
            return False
        mirror.slots += more
        return True

    def _build(self, slots: tuple[int, ...]) -> Mirror | None:
        if not self._fits(slots):
            return None
        capacity = _capacity_for(slots)
        # The spare pages only have to hold finite numbers, so they repeat the last slot.
        padded = slots + slots[-1:] * (capacity - len(slots))
        self._mirrors.append(Mirror(slots, capacity, self._take(Precision.F16, padded)))
        return self._mirrors[-1]

    def _fits(self, slots: tuple[int, ...]) -> bool:
        return _capacity_for(slots) * self._state.page_bytes() <= self._room()

    def _room(self) -> int:
        pages = sum(mirror.capacity for mirror in self._mirrors)
        return self._spare() - pages * self._state.page_bytes()

    def _drop(self, unwanted: Callable[[Mirror], bool]) -> None:
        self._mirrors = [mirror for mirror in self._mirrors if not unwanted(mirror)]
