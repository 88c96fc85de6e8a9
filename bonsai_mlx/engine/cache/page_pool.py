"""The page pool, which allocates KV pages and slots to requests within a fixed amount of memory."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bonsai_mlx.backends.protocol import StateStore
from bonsai_mlx.backends.state import MAX_PENDING, PAGE, Precision, StateLayout, pages_for
from bonsai_mlx.engine.cache.prefix_cache import Page, PrefixCache
from bonsai_mlx.engine.cache.snapshots import Slot

_USUAL_ANCHORS = 3  # Snapshots: after the system prompt, the last question and the whole prompt.


class Allocation(NamedTuple):
    """The state that a sequence starts with."""

    pages: list[Page]
    slot: Slot | None
    computed: int  # Tokens that the pages and the slot hold already.
    matched: int  # Tokens that cached pages matched. A hybrid reuses only up to a snapshot.


class _Numbering:
    """Allocates the lowest free page and slot numbers, so that a backend's arrays stay small."""

    def __init__(self, store: Callable[[], StateStore]) -> None:
        self._store = store
        # A heap of free numbers for each precision's pages, and under None for the slots. The
        # largest number in a heap is the first that has never been used.
        self._free = defaultdict[Precision | None, list[int]](lambda: [0])

    def take(self, precision: Precision | None = None) -> int:
        """Return a page number for this precision, or without a precision, a slot number."""
        heap = self._free[precision]
        return heapq.heappop(heap) if len(heap) > 1 else heapq.heapreplace(heap, heap[0] + 1)

    def free(self, entry: Page | Slot) -> None:
        """Make the number free again, and have the backend release its memory."""
        if isinstance(entry, Page):
            heapq.heappush(self._free[entry.precision], entry.number)
            self._store().free_page(entry.precision, entry.number)
        else:
            heapq.heappush(self._free[None], entry.number)
            self._store().free_slot(entry.number)


class PagePool:
    """Accounts for every page and slot. Each is either held by requests, or in the prefix cache.

    Sizes are in bytes. Held and cached together stay within `capacity`, and the cache alone within
    `cache_limit`. Only held memory can refuse a request, since the cache is evicted to make room.
    If `elastic`, `cache_limit` grows until the cache could keep the longest sequence so far.
    """

    def __init__(
        self,
        state: StateLayout,
        store: Callable[[], StateStore],
        capacity: int,
        cache_limit: int,
        elastic: bool = False,
        spare: int = 0,
    ) -> None:
        """`spare` is how much of the capacity `shrink` may give up."""
        self._spare = spare
        self.capacity, self._cache_limit, self._elastic = capacity, cache_limit, elastic
        self._state, self._store = state, store
        self.keeps_snapshots = state.slot_bytes > 0 and (elastic or state.slot_bytes <= cache_limit)
        self.reset()

    def reset(self) -> None:
        """Drop every page and slot, held or not, without relying on any of the bookkeeping."""
        self._store().free_all()
        self.held_bytes = 0
        self._numbers = _Numbering(self._store)
        self.cache = PrefixCache(self._state, self._numbers.free)

    def clear(self) -> None:
        """Empty the prefix cache."""
        self.cache.evict_down_to(0)

    def shrink(self, size: int) -> None:
        """Give up `size` bytes of the capacity, or as many as can be spared."""
        size = min(size, self._spare)
        self.capacity, self._spare = self.capacity - size, self._spare - size
        self.cache.evict_down_to(max(0, self.capacity - self.held_bytes))

    def size(self, precision: Precision) -> int:
        """The bytes in a page."""
        return self._state.page_bytes(precision)

    def longest_kept(self, precision: Precision) -> int:
        """The most tokens of one sequence that the cache can keep, with a snapshot if need be."""
        return (self._cache_limit - self._state.slot_bytes) // self.size(precision) * PAGE

    def allocate(self, precision: Precision, tokens: list[int], reusable: int) -> Allocation | None:
        """Return room for all the tokens, with up to `reusable` of them taken from the cache.

        Return None, and take nothing, if other requests hold too much. Full pages are shared. A
        page that matches only in part is copied, since the sequence will write the rest of it.
        """
        pages, partial, in_partial = self.cache.match(precision, tokens[:reusable])
        matched, snapshot = len(pages) * PAGE + in_partial, None
        if self._state.recurrence and self._has_room(self._needed(precision, tokens, pages)):
            # A hybrid can reuse pages only as far as a snapshot reaches, so cut the match back.
            # Room is checked first, or a waiting request would repeat this search at every step.
            snapshot, reach = self.cache.best_snapshot(precision, tokens[:matched])
            pages, partial, in_partial = self.cache.match(precision, tokens[:reach])
        needed, in_full = self._needed(precision, tokens, pages), len(pages) * PAGE
        if not self._has_room(needed):
            return None
        if partial and not partial.ref_count and not self._has_room(needed + self.size(precision)):
            return self.allocate(precision, tokens, in_full)  # No room for the page and its copy.

        # The matches are held first, or making room for the rest could evict them.
        for page in (*pages, partial) if partial else pages:
            self._hold(page)
        slot = self._resume(precision, snapshot) if self._state.recurrence else None
        if partial:
            self.extend(pages, precision)
            self._store().copy_page(precision, partial.number, pages[-1].number)
            pages[-1].tokens = partial.tokens[:in_partial]
            self._release([partial])
        while len(pages) < pages_for(len(tokens)):
            self.extend(pages, precision)
        return Allocation(pages, slot, in_full + in_partial, matched)

    def extend(self, pages: list[Page], precision: Precision) -> bool:
        """Add an empty page to a sequence's pages. Return whether there was room."""
        if not self._take(self.size(precision)):
            return False
        parent = pages[-1] if pages else self.cache.roots[precision]
        pages.append(Page(precision, self._numbers.take(precision), parent))
        parent.children.append(pages[-1])
        if self._elastic:
            kept = len(pages) * self.size(precision) + _USUAL_ANCHORS * self._state.slot_bytes
            self._cache_limit = max(self._cache_limit, kept)
        return True

    def record(self, pages: list[Page], tokens: list[int], start: int, stop: int) -> None:
        """Note that positions `start` to `stop` are computed, so that other requests match them."""
        for index in range(start // PAGE, pages_for(stop)):
            pages[index].tokens = tokens[index * PAGE : min(stop, (index + 1) * PAGE)]

    def snapshot(self, slot: Slot, tokens: list[int], anchor: bool) -> None:
        """Cache a copy of a running sequence's slot, which has taken in `tokens`, if that helps."""
        if self._worth_snapshotting(slot, tokens) and self._has_room(self._state.slot_bytes):
            self.cache.evict_down_to(self._cache_limit - self._state.slot_bytes)
            self._cache_slot(self._copy(slot), tokens, anchor)

    def free(
        self, pages: list[Page], slot: Slot | None, tokens: list[int], anchors: Sequence[int] = ()
    ) -> None:
        """Hand a sequence's pages to the cache, and its slot too if that makes a useful snapshot.

        `anchors` are the positions at which a later prompt is expected to resume.
        """
        self.cache.clock += 1
        if slot and self._worth_snapshotting(slot, tokens):
            self._cache_slot(slot, tokens, anchor=False)
        elif slot:
            self.held_bytes -= self._state.slot_bytes
            self._numbers.free(slot)
        if slot and anchors:
            self.cache.set_anchors(slot.precision, tokens, anchors)
        self._release(pages)

    def _resume(self, precision: Precision, snapshot: Slot | None) -> Slot:
        """Return a slot that starts from the snapshot, or from nothing."""
        if not snapshot:
            self._take(self._state.slot_bytes)
            return Slot(precision, self._numbers.take())
        # The snapshot is held while it is copied, so that the copy cannot evict it. That also
        # resets its age. If there is no room for a copy, the request takes the snapshot itself.
        self.cache.remove(snapshot)
        self.held_bytes += self._state.slot_bytes
        if not self._has_room(self._state.slot_bytes):
            return snapshot
        slot = self._copy(snapshot)
        self._cache_slot(snapshot, snapshot.tokens, snapshot.anchor)
        return slot

    def _copy(self, slot: Slot) -> Slot:
        self._take(self._state.slot_bytes)
        copy = Slot(slot.precision, self._numbers.take(), slot.committed)
        self._store().copy_slot(slot.number, copy.number)
        return copy

    def _worth_snapshotting(self, slot: Slot, tokens: list[int]) -> bool:
        """Whether a snapshot of this slot could serve a prompt that no cached snapshot serves."""
        if slot.dirty or not self.keeps_snapshots or len(tokens) <= MAX_PENDING:
            return False
        if slot.committed > self.longest_kept(slot.precision):
            return False  # The cache will not keep the pages that lead up to it.
        # A snapshot resumes anywhere from its committed tokens to its last pending token. The new
        # snapshot adds nothing if a cached snapshot covers all of that range.
        known, reach = self.cache.best_snapshot(slot.precision, tokens)
        return not known or reach < len(tokens) or known.committed > slot.committed

    def _cache_slot(self, slot: Slot, tokens: list[int], anchor: bool) -> None:
        """Turn a held slot into a snapshot."""
        slot.tokens, slot.anchor = tokens, anchor
        self.held_bytes -= self._state.slot_bytes
        self.cache.add(slot)

    def _needed(self, precision: Precision, tokens: list[int], shared: list[Page]) -> int:
        """How many more bytes a sequence would hold. Pages that others hold cost it nothing."""
        pages = pages_for(len(tokens)) - sum(page.ref_count > 0 for page in shared)
        return pages * self.size(precision) + self._state.slot_bytes

    def _has_room(self, size: int) -> bool:
        return self.held_bytes + size <= self.capacity

    def _take(self, size: int) -> bool:
        """Count `size` more bytes as held, evicting to make room. Return whether they fit."""
        if not self._has_room(size):
            return False
        self.held_bytes += size
        self.cache.evict_down_to(self.capacity - self.held_bytes)
        return True

    def _hold(self, page: Page) -> None:
        if not page.ref_count:
            self.cache.remove(page)
            self.held_bytes += self.size(page.precision)
        page.ref_count += 1

    def _release(self, pages: list[Page]) -> None:
        """Release a sequence's pages, last first, so that a child is evicted before its parent."""
        for index, page in reversed(list(enumerate(pages))):
            page.ref_count -= 1
            if not page.ref_count:
                self.held_bytes -= self.size(page.precision)
                self.cache.add(page)
                # Pages too deep for the cache go at once, or they would push out snapshots.
                too_deep = index * PAGE >= self.longest_kept(page.precision) and not page.children
                if too_deep or page.is_redundant():
                    self.cache.evict(page)
        self.cache.evict_down_to(self._cache_limit)
