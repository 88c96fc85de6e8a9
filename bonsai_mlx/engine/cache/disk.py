"""The prompt cache: the prefix cache's copy on disk, in a form that all backends share.

A page's key is a hash of the previous key and its own tokens, and the first key is a hash of the
model and the KV precision. An entry's file is named <previous key>-<own key>.page or .state, so
that the entries after a prefix can be listed. A .page holds codes and then any scales,
and a .state holds a snapshot's floats. disk_files.py has the rest of the format.
"""

import hashlib
import time
from dataclasses import dataclass, field
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np

from bonsai_mlx.backends.state import MAX_PENDING, PAGE, PageContents, Precision, StateLayout
from bonsai_mlx.engine.cache.disk_files import HOUR, VERSION, CacheEntry, CacheFiles, Label
from bonsai_mlx.engine.cache.snapshots import Slot, common_length, nearest
from bonsai_mlx.engine.request import Request
from bonsai_mlx.models.network import Network

_PAGE_BACKDATING = 1000  # Nanoseconds. A page is dated before its parent, to be evicted first.
# A snapshot's tokens may span two pages. It is dated as the page after them, to be evicted first.
_SNAPSHOT_PAGE_OFFSET = 2
_GUESS_BACKDATING = HOUR // 6  # For a snapshot at which no next prompt is expected to resume.

# What each precision's keys start from. The first encodings were filed under "q8" and "q4", so
# those entries are never found, and age out.
_ENCODINGS = {Precision.F16: "f16", Precision.Q8: "rotated q8", Precision.Q4: "rotated q4"}


@dataclass
class _KeyChain:
    """The keys of one request's pages, and how much of the request is on disk."""

    keys: list[str]  # For each page, the key of all the tokens before that page.
    time: int = field(default_factory=time.time_ns)
    whole_pages: int = 0  # How many full pages are known to be on disk.
    unfinished: str | None = None  # The entry written for a page that was not yet full.
    broken: bool = False  # A page could not be written, so nothing after it would be of use.

    def name(self, page: int, label: Label, suffix: str = "page") -> str:
        return f"{self.keys[page]}-{_key(self.keys[page], label)}.{suffix}"

    def extend(self, tokens: list[int], stop: int) -> None:
        """Add the keys of the pages that are full at `stop`."""
        for page in range(len(self.keys) - 1, stop // PAGE):
            self.keys.append(_key(self.keys[-1], Label(tokens[page * PAGE : (page + 1) * PAGE])))

    def mtime(self, page: int) -> int:
        """Return the modification time for an entry. The earliest are evicted first."""
        return self.time - page * _PAGE_BACKDATING


def _key(before: str, label: Label) -> str:
    numbers = np.array([label.committed, *label.tokens], "<i4").tobytes()
    return hashlib.sha256(before.encode() + numbers).hexdigest()[:32]


class PromptCache:
    """Saves requests' pages and snapshots as they are computed, and restores them later."""

    def __init__(self, files: CacheFiles, network: Network, identity: bytes) -> None:
        """Only models with the same `identity`, a hash of their weights, share entries."""
        self._files, self._network, self._identity = files, network, identity
        self._state = network.config.state
        self._chains = WeakKeyDictionary[Request, _KeyChain]()

    def restore(self, request: Request) -> int:
        """Load what the disk has beyond `request.computed`. Return how many tokens matched."""
        if request.wants_states or not request.next_output:
            return 0
        root = f"{VERSION} {_ENCODINGS[request.precision]} {self._identity.hex()}"
        chain = self._chains[request] = _KeyChain([_key(root, Label([]))])
        tokens = request.cache_keys[: request.next_output]
        self._files.index.refresh()
        chain.extend(tokens, len(tokens))
        pages, matched = _find_pages(self._files, chain, tokens)

        if not request.slot:
            request.computed = self._load_pages(request, pages, matched)
            return matched
        snapshots = self._find_snapshots(chain, tokens[:matched])
        loaded = self._load_pages(request, pages, max(snapshots.values(), default=0))
        for name in sorted(snapshots, key=snapshots.__getitem__, reverse=True):
            if request.computed < snapshots[name] <= loaded and self._load_slot(
                request.slot, chain, name
            ):
                request.computed = snapshots[name]
        # Touch the anchors' files even after a hit in memory, or they would age and be evicted.
        starts = {name: reach - MAX_PENDING for name, reach in snapshots.items()}
        for name in nearest(starts, [*request.boundaries, matched]):
            self._files.touch(name, chain.mtime(snapshots[name] // PAGE + _SNAPSHOT_PAGE_OFFSET))
        return matched

    def save(self, request: Request, *, with_tail: bool) -> None:
        """Write the request's new full pages, and if `with_tail`, its last page and slot too."""
        if not (chain := self._chains.get(request)):
            return
        whole, rest = divmod(request.computed, PAGE)
        chain.extend(request.cache_keys, request.computed)
        for page in range(chain.whole_pages, whole):
            self._save_page(request, chain, page, PAGE)
        chain.whole_pages = max(whole, chain.whole_pages)
        if with_tail:
            if rest:
                self._save_page(request, chain, whole, rest)
            if request.slot and not request.slot.dirty and request.computed > MAX_PENDING:
                self._save_slot(request, request.slot, chain)
            self._files.trim()

    def _find_snapshots(self, chain: _KeyChain, tokens: list[int]) -> dict[str, int]:
        """Return the name of each snapshot that serves these tokens, with how many it skips."""
        reaches = {}
        for page, key in enumerate(chain.keys):
            start = page * PAGE
            for name, label in self._files.labelled(key, "state"):
                common = common_length(label.tokens, tokens[start : start + len(label.tokens)])
                if common >= label.committed and start + common <= len(tokens):
                    reaches[name] = start + common
        return reaches

    def _load_pages(self, request: Request, names: list[str], stop: int) -> int:
        """Fill the request's pages up to `stop`. Return how many tokens they then hold."""
        good = request.computed
        while good < stop:
            page = good // PAGE
            start, end = page * PAGE, min(stop, (page + 1) * PAGE)
            entry = self._files.read(names[page])
            if not entry or entry.label.tokens[: end - start] != request.cache_keys[start:end]:
                break
            if not (contents := _page_contents(entry, self._state, request.precision)):
                break
            self._network.acquire_store().write_page(
                request.precision, request.pages[page].number, contents
            )
            good = end
        return good

    def _load_slot(self, slot: Slot, chain: _KeyChain, name: str) -> bool:
        if not (entry := self._files.read(name)) or len(entry.data) != self._state.slot_bytes:
            return False
        (label, data), page = entry, chain.keys.index(name.partition("-")[0])
        assert self._state.recurrence
        parts = data.view(np.float32).reshape(self._state.recurrence.layers, -1)
        self._network.acquire_store().write_slot(slot.number, parts)
        slot.committed = page * PAGE + label.committed
        return True

    def _save_page(self, request: Request, chain: _KeyChain, page: int, count: int) -> None:
        label = Label(request.cache_keys[page * PAGE : page * PAGE + count])
        name, mtime, stop = chain.name(page, label), chain.mtime(page), page * PAGE + count
        if not chain.broken and not self._renew_if_reused(request, stop, name, mtime):
            contents = self._network.acquire_store().read_page(
                request.precision, request.pages[page].number
            )
            arrays = [array[:, :, :, :count] for array in contents]
            chain.broken = not self._files.write(name, mtime, label, arrays)
        if not chain.broken:
            if chain.unfinished and chain.unfinished != name:
                self._files.remove(chain.unfinished)  # The new entry has all of its tokens.
            chain.unfinished = name if count < PAGE else None

    def _save_slot(self, request: Request, slot: Slot, chain: _KeyChain) -> None:
        page, committed = divmod(slot.committed, PAGE)
        label = Label(request.cache_keys[page * PAGE : request.computed], committed)
        name, mtime = chain.name(page, label, "state"), chain.mtime(page + _SNAPSHOT_PAGE_OFFSET)
        if request.computed not in request.anchors:
            mtime -= _GUESS_BACKDATING
        if not chain.broken and not self._renew_if_reused(request, request.computed, name, mtime):
            assert self._state.recurrence
            parts = self._network.acquire_store().read_slot(slot.number)
            # Rows beyond the pending tokens hold leftovers, which would differ between backends.
            unused = MAX_PENDING - (request.computed - slot.committed)
            parts[:, parts.shape[1] - unused * self._state.recurrence.row_floats :] = 0
            self._files.write(name, mtime, label, [parts])

    def _renew_if_reused(self, request: Request, stop: int, name: str, mtime: int) -> bool:
        """Touch an entry whose tokens the caches supplied. Return False if it must be written.

        Whatever had to be computed is written anew, since the entry of that name may be damaged.
        """
        return stop <= request.cached and self._files.touch(name, mtime)


def _find_pages(files: CacheFiles, chain: _KeyChain, tokens: list[int]) -> tuple[list[str], int]:
    """Return the page entries that match a prefix of `tokens`, and the length of that prefix."""
    found: list[str] = []
    for before, key in pairwise(chain.keys):
        if not files.holds(name := f"{before}-{key}.page"):
            break
        found.append(name)
    start, best, length = len(found) * PAGE, "", 0
    for name, label in files.labelled(chain.keys[len(found)], "page"):
        if (common := common_length(label.tokens, tokens[start : start + PAGE])) > length:
            best, length = name, common
    return [*found, best], start + length


def _page_contents(
    entry: CacheEntry, state: StateLayout, precision: Precision
) -> PageContents | None:
    """Unpack a page's entry, which has the codes of the page's first positions, then the scales."""
    page, count = state.empty_page(precision), len(entry.label.tokens)
    codes, scales = (array[:, :, :, :count] for array in page)
    if count > PAGE or len(entry.data) != codes.nbytes + scales.nbytes:
        return None
    for array, data in zip((codes, scales), np.split(entry.data, [codes.nbytes]), strict=True):
        array[...] = data.view(array.dtype).reshape(array.shape)
    return page
