"""KV pages and slots: who holds them, and which of the others to drop first."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from bonsai_mlx.backends.protocol import StateStore
from bonsai_mlx.backends.state import MAX_PENDING, PAGE, Precision, StateLayout, pages_for
from bonsai_mlx.engine.cache.prefix_tree import Page
from bonsai_mlx.engine.cache.snapshots import Slot, nearest

MAX_SNAPSHOTS = 64
_GUESS_AGING = 4  # A snapshot that is only a guess grows old this many times as fast.
_ANCHORS = 3  # That one conversation usually has.


class Holding(NamedTuple):
    pages: list[Page]
    slot: Slot | None
    computed: int
    matched: int  # How far the pages agreed. With recurrent state, less may be of use.


class Numbers:
    """Deals out the lowest free number, so that a backend's arrays stay small."""

    def __init__(self) -> None:
        self._made, self._spare = 0, list[int]()

    def take(self) -> int:
        if self._spare:
            return heapq.heappop(self._spare)
        self._made += 1
        return self._made - 1

    def give_back(self, number: int) -> None:
        heapq.heappush(self._spare, number)


class PagePool:
    """Sizes are in bytes. Of the `capacity`, up to `cache_limit` may be what nobody holds.

    An `elastic` limit grows to keep the longest sequence so far, which has been in memory anyway.
    """

    def __init__(
        self,
        state: StateLayout,
        store: Callable[[], StateStore],
        capacity: int,
        cache_limit: int,
        elastic: bool = False,
    ) -> None:
        self.capacity, self._cache_limit, self._elastic = capacity, cache_limit, elastic
        self._state, self._store = state, store
        self.keeps_snapshots = state.slot_bytes > 0 and (elastic or state.slot_bytes <= cache_limit)
        self.reset()

    def reset(self) -> None:
        """Drop every page and slot, held or not."""
        self._store().free_pages()
        self.held_bytes = self.cached_bytes = 0
        self._roots = {precision: Page(precision, -1) for precision in Precision}
        self._clock = 0  # Counts the sequences that have been let go.
        # With when each was last used. Pages are let go from the end, so a child is dropped first.
        self._cached: dict[Page, int] = {}
        self._snapshots: dict[Slot, int] = {}
        self._page_numbers: dict[Precision, Numbers] = defaultdict(Numbers)
        self._slot_numbers = Numbers()

    def size(self, precision: Precision) -> int:
        return self._state.page_bytes(precision)

    def acquire(self, precision: Precision, tokens: list[int], reusable: int) -> Holding | None:
        """Return room for all the tokens, of which up to `reusable` are computed already.

        Return None, and take nothing, if it is not to be had now.
        """
        pages, source, length = self._roots[precision].match(tokens[:reusable])
        matched, snapshot = len(pages) * PAGE + length, None
        if self._state.recurrence and self._has_room(self._needed(precision, tokens, pages)):
            snapshot, reach = self._deepest(precision, tokens[:matched])
            pages, source, length = self._roots[precision].match(tokens[:reach])
        needed, whole = self._needed(precision, tokens, pages), len(pages) * PAGE
        if not self._has_room(needed):
            return None
        if source and not source.holders and not self._has_room(needed + self.size(precision)):
            return self.acquire(precision, tokens, whole)  # There is no room to copy from it.

        for page in (*pages, source) if source else pages:
            self._hold(page)
        slot = self._resume(precision, snapshot) if self._state.recurrence else None
        if source:
            self.extend(pages, precision)
            self._store().copy_page(precision, source.number, pages[-1].number)
            pages[-1].tokens = source.tokens[:length]
            self._release([source])
        while len(pages) < pages_for(len(tokens)):
            self.extend(pages, precision)
        return Holding(pages, slot, whole + length, matched)

    def extend(self, pages: list[Page], precision: Precision) -> bool:
        """Add an empty page to a sequence's pages, if there is room."""
        if not self._take(self.size(precision)):
            return False
        parent = pages[-1] if pages else self._roots[precision]
        pages.append(Page(precision, self._page_numbers[precision].take(), parent))
        parent.children.append(pages[-1])
        if self._elastic:
            own = len(pages) * self.size(precision) + _ANCHORS * self._state.slot_bytes
            self._cache_limit = max(self._cache_limit, own)
        return True

    def record(self, pages: list[Page], tokens: list[int], start: int, stop: int) -> None:
        """Note that positions start to stop have been computed, which offers them to others."""
        for index in range(start // PAGE, pages_for(stop)):
            pages[index].tokens = tokens[index * PAGE : min(stop, (index + 1) * PAGE)]

    def snapshot(self, slot: Slot, tokens: list[int], anchor: bool = False) -> None:
        """Keep a copy of a slot that has taken in these tokens, if there is room."""
        if self._worth_snapshotting(slot, tokens) and self._has_room(self._state.slot_bytes):
            self._evict_down_to(self._cache_limit - self._state.slot_bytes)
            copy = self._copy(slot)
            copy.anchor = anchor
            self._keep(copy, tokens)

    def retire(
        self, pages: list[Page], slot: Slot | None, tokens: list[int], anchors: Sequence[int] = ()
    ) -> None:
        """Let go of a sequence. Its slot becomes a snapshot, unless that would be of no use.

        Of the snapshots along it, the nearest to each of `anchors` lasts as long as its pages.
        """
        self._clock += 1
        if slot and self._worth_snapshotting(slot, tokens):
            slot.anchor = False
            self._keep(slot, tokens)
        elif slot:
            self.held_bytes -= self._state.slot_bytes
            self._free_slot(slot)
        if slot and anchors:
            same = (s for s in self._snapshots if s.precision is slot.precision)
            along = {s: s.committed for s in same if s.reach(tokens)}
            chosen = nearest(along, anchors)
            for snapshot in along:
                snapshot.anchor = snapshot in chosen
            self._snapshots.update(dict.fromkeys(chosen, self._clock))
        self._release(pages)

    def longest_kept(self, precision: Precision) -> int:
        """The most tokens of one sequence that the cache can keep, with a snapshot if need be."""
        return (self._cache_limit - self._state.slot_bytes) // self.size(precision) * PAGE

    def clear(self) -> None:
        self._evict_down_to(0)

    def _deepest(self, precision: Precision, tokens: list[int]) -> tuple[Slot | None, int]:
        """The snapshot that spares the most of these tokens, and how many."""
        reaches = {s: s.reach(tokens) for s in self._snapshots if s.precision is precision}
        best = max(reaches, key=reaches.__getitem__, default=None)
        return (best, reaches[best]) if best and reaches[best] else (None, 0)

    def _resume(self, precision: Precision, snapshot: Slot | None) -> Slot:
        size = self._state.slot_bytes
        if not snapshot:
            self._take(size)
            return Slot(precision, self._slot_numbers.take())
        del self._snapshots[snapshot]
        self.cached_bytes -= size
        self.held_bytes += size
        if not self._has_room(size):
            return snapshot
        slot = self._copy(snapshot)
        self._keep(snapshot, snapshot.tokens)
        return slot

    def _copy(self, slot: Slot) -> Slot:
        self._take(self._state.slot_bytes)
        copy = Slot(slot.precision, self._slot_numbers.take(), slot.committed)
        self._store().copy_slot(slot.number, copy.number)
        return copy

    def _worth_snapshotting(self, slot: Slot, tokens: list[int]) -> bool:
        if (
            slot.dirty
            or not self.keeps_snapshots
            or slot.committed > self.longest_kept(slot.precision)
        ):
            return False
        known, reach = self._deepest(slot.precision, tokens)
        return len(tokens) > MAX_PENDING and not (
            known and reach == len(tokens) and known.committed <= slot.committed
        )

    def _keep(self, slot: Slot, tokens: list[int]) -> None:
        slot.tokens = tokens
        self.held_bytes -= self._state.slot_bytes
        self.cached_bytes += self._state.slot_bytes
        self._snapshots[slot] = self._clock
        if len(self._snapshots) > MAX_SNAPSHOTS:
            self._evict(max(self._snapshots, key=self._age))

    def _free_slot(self, slot: Slot) -> None:
        self._slot_numbers.give_back(slot.number)
        self._store().free_slot(slot.number)

    def _needed(self, precision: Precision, tokens: list[int], shared: list[Page]) -> int:
        pages = pages_for(len(tokens)) - sum(page.holders > 0 for page in shared)
        return pages * self.size(precision) + self._state.slot_bytes

    def _has_room(self, size: int) -> bool:
        return self.held_bytes + size <= self.capacity

    def _take(self, size: int) -> bool:
        if not self._has_room(size):
            return False
        self.held_bytes += size
        self._evict_down_to(self.capacity - self.held_bytes)
        return True

    def _hold(self, page: Page) -> None:
        if not page.holders:
            del self._cached[page]
            self.cached_bytes -= self.size(page.precision)
            self.held_bytes += self.size(page.precision)
        page.holders += 1

    def _release(self, pages: list[Page]) -> None:
        for index, page in reversed(list(enumerate(pages))):
            page.holders -= 1
            if not page.holders:
                self.held_bytes -= self.size(page.precision)
                self.cached_bytes += self.size(page.precision)
                self._cached[page] = self._clock
                beyond = index * PAGE >= self.longest_kept(page.precision) and not page.children
                if beyond or page.is_redundant():
                    self._evict(page)
        self._evict_down_to(self._cache_limit)

    def _evict_down_to(self, limit: int) -> None:
        while self.cached_bytes > limit:
            unheld: list[Page | Slot] = [*self._snapshots, *islice(self._cached, 1)]
            self._evict(max(unheld, key=self._age))

    def _age(self, unheld: Page | Slot) -> int:
        if isinstance(unheld, Page):
            return 1 + self._clock - self._cached[unheld]
        return (1 + self._clock - self._snapshots[unheld]) * (1 if unheld.anchor else _GUESS_AGING)

    def _evict(self, unheld: Page | Slot) -> None:
        if isinstance(unheld, Slot):
            del self._snapshots[unheld]
            self.cached_bytes -= self._state.slot_bytes
            self._free_slot(unheld)
            return
        assert unheld.parent and not unheld.children
        del self._cached[unheld]
        self.cached_bytes -= self.size(unheld.precision)
        unheld.parent.children.remove(unheld)
        self._page_numbers[unheld.precision].give_back(unheld.number)
        self._store().free_page(unheld.precision, unheld.number)
