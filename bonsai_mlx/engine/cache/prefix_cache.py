"""The prefix cache: computed tokens that stay in memory, for later prompts that start alike.

Keys and values are kept as a tree of pages, in which a path from the root spells a prefix. A model
with recurrent state also needs a snapshot of that state (see snapshots.py). The cache decides what
to evict. The page pool decides when, since it knows how much memory the requests need.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from bonsai_mlx.backends.state import PAGE, Precision, StateLayout
from bonsai_mlx.engine.cache.snapshots import Slot, common_length, nearest

MAX_SNAPSHOTS = 64  # Every admission compares its prompt with all of them.
_GUESS_AGING = 4  # A guess (a snapshot that is not an anchor) ages this many times as fast.


@dataclass(eq=False)
class Page:
    """A KV page, as a node of the tree. Only a full page has children, or is shared by requests."""

    precision: Precision
    number: int
    parent: "Page | None" = None
    tokens: list[int] = field(default_factory=list)  # The tokens computed so far in this page.
    children: list["Page"] = field(default_factory=list)
    ref_count: int = 1  # How many requests hold the page.

    def is_redundant(self) -> bool:
        """Whether the page is a leaf that is empty, or whose tokens a sibling has too."""
        assert self.parent
        others = (p.tokens[: len(self.tokens)] for p in self.parent.children if p is not self)
        return not self.children and (not self.tokens or self.tokens in others)


class PrefixCache:
    """Finds a prompt's longest computed prefix, and evicts the least recently used entries.

    An entry is a snapshot, or a page that no request holds. Held pages are in the tree too, so
    that running requests share them, but they are not entries and cannot be evicted.

    Age is counted in finished sequences. Pages and anchor snapshots age alike, so a conversation
    loses both at about the same time: either is of little use without the other. Other snapshots
    are guesses, which are seldom used and as large as many pages, so they age faster.
    """

    def __init__(self, state: StateLayout, free: Callable[[Page | Slot], None]) -> None:
        """`free` is called with each entry that is evicted."""
        self.roots = {precision: Page(precision, -1) for precision in Precision}
        self.size = 0  # Of the entries, in bytes.
        self.clock = 0  # Counts finished sequences.
        # The entries, each with the clock at its last use. A sequence adds its pages from last to
        # first, so the first page here is both the oldest and a leaf.
        self.pages: dict[Page, int] = {}
        self.snapshots: dict[Slot, int] = {}
        self._state, self._free = state, free

    def match(self, precision: Precision, tokens: list[int]) -> tuple[list[Page], Page | None, int]:
        """Return the matching full pages, any page that matches in part, and that part's size."""
        # Requests that ran together leave pages with equal tokens, so several paths may match.
        frontier, start = [self.roots[precision]], 0
        while True:
            wanted = tokens[start : start + PAGE]
            children = [child for page in frontier for child in page.children]
            full = [child for child in children if len(wanted) == PAGE and child.tokens == wanted]
            if not full:
                break
            frontier, start = full, start + PAGE
        best = max(children, key=lambda child: common_length(child.tokens, wanted), default=None)
        length = common_length(best.tokens, wanted) if best else 0
        path, page = [], best.parent if best and length else frontier[0]
        while page and page.parent:
            path.append(page)
            page = page.parent
        return path[::-1], best if length else None, length

    def best_snapshot(self, precision: Precision, tokens: list[int]) -> tuple[Slot | None, int]:
        """Return the snapshot that skips the most of these tokens, and how many it skips."""
        reaches = {s: s.reach(tokens) for s in self.snapshots if s.precision is precision}
        best = max(reaches, key=reaches.__getitem__, default=None)
        return (best, reaches[best]) if best and reaches[best] else (None, 0)

    def set_anchors(self, precision: Precision, tokens: list[int], anchors: Sequence[int]) -> None:
        """Of the snapshots along `tokens`, renew the one nearest each anchor, and demote the rest.

        So the anchors move on with a conversation, and those of its earlier turns become guesses.
        """
        along = {
            s: s.committed for s in self.snapshots if s.precision is precision and s.reach(tokens)
        }
        chosen = nearest(along, anchors)
        for snapshot in along:
            snapshot.anchor = snapshot in chosen
        self.snapshots.update(dict.fromkeys(chosen, self.clock))

    def add(self, entry: Page | Slot) -> None:
        self.size += self._size_of(entry)
        if isinstance(entry, Page):
            self.pages[entry] = self.clock
        else:
            self.snapshots[entry] = self.clock
            if len(self.snapshots) > MAX_SNAPSHOTS:
                self.evict(max(self.snapshots, key=self._age))

    def remove(self, entry: Page | Slot) -> None:
        """Take an entry out without freeing it, as when a request is to hold it."""
        self.size -= self._size_of(entry)
        if isinstance(entry, Page):
            del self.pages[entry]
        else:
            del self.snapshots[entry]

    def evict(self, entry: Page | Slot) -> None:
        self.remove(entry)
        if isinstance(entry, Page):
            assert entry.parent and not entry.children
            entry.parent.children.remove(entry)
        self._free(entry)

    def evict_down_to(self, size: int) -> None:
        while self.size > size:
            candidates: list[Page | Slot] = [*self.snapshots, *islice(self.pages, 1)]
            self.evict(max(candidates, key=self._age))

    def _age(self, entry: Page | Slot) -> int:
        """Ages start at 1, so that even a new guess is evicted before its own pages."""
        if isinstance(entry, Page):
            return 1 + self.clock - self.pages[entry]
        return (1 + self.clock - self.snapshots[entry]) * (1 if entry.anchor else _GUESS_AGING)

    def _size_of(self, entry: Page | Slot) -> int:
        is_page = isinstance(entry, Page)
        return self._state.page_bytes(entry.precision) if is_page else self._state.slot_bytes
