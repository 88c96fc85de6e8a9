"""Computed prompts on disk. They are kept in a form that every backend reads and writes alike.

A page's key is a hash of the key before it and its tokens, and the first goes back to the model.
An entry is named for both keys, so that those which follow a prefix can be listed.
"""

import hashlib
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.state import MAX_PENDING, PAGE, StateLayout
from bonsai_mlx.engine.cache.disk_files import HOUR, VERSION, CacheEntry, CacheFiles, Label
from bonsai_mlx.engine.cache.snapshots import Slot, common_length, nearest
from bonsai_mlx.engine.request import Request
from bonsai_mlx.formats.matrix import Matrix, QuantType
from bonsai_mlx.models.network import Network

_RANK_STEP = 1000  # Nanoseconds. An entry ranks below those before it, and so is dropped first.
_GUESS_HANDICAP = HOUR // 6  # For a snapshot at which no next prompt is expected to resume.


@dataclass
class _Trail:
    """One request's way through the cache."""

    keys: list[str]  # For each page, that of all the tokens before it.
    time: int = field(default_factory=time.time_ns)
    whole_pages: int = 0  # That are known to be on disk.
    unfinished: str | None = None  # The entry that it wrote for a page that was not yet full.
    broken: bool = False  # A page could not be written, so nothing after it would be of use.

    def name(self, page: int, label: Label, kind: str = "page") -> str:
        return f"{self.keys[page]}-{_key(self.keys[page], label)}.{kind}"

    def extend(self, tokens: list[int], stop: int) -> None:
        for page in range(len(self.keys) - 1, stop // PAGE):
            self.keys.append(_key(self.keys[-1], Label(tokens[page * PAGE : (page + 1) * PAGE])))

    def rank(self, page: int) -> int:
        return self.time - page * _RANK_STEP


def _key(before: str, label: Label) -> str:
    numbers = np.array([label.committed, *label.tokens], "<i4").tobytes()
    return hashlib.sha256(before.encode() + numbers).hexdigest()[:32]


class PromptCache:
    def __init__(self, files: CacheFiles, network: Network, identity: bytes) -> None:
        """Only models of one `identity` share entries."""
        self._files, self._network, self._identity = files, network, identity
        self._state = network.config.state
        self._trails = WeakKeyDictionary[Request, _Trail]()

    def restore(self, r: Request) -> int:
        """Bring a request that has just been admitted further. Return how far the pages agreed."""
        if r.wants_states or not r.next_output:
            return 0
        root = f"{VERSION} {r.precision.label} {self._identity.hex()}"
        trail = self._trails[r] = _Trail([_key(root, Label([]))])
        tokens = r.tokens[: r.next_output]
        self._files.index.refresh()
        trail.extend(tokens, len(tokens))
        pages, matched = _find_pages(self._files, trail, tokens)

        if not r.slot:
            r.computed = self._load_pages(r, pages, matched)
            return matched
        snapshots = self._find_snapshots(trail, tokens[:matched])
        loaded = self._load_pages(r, pages, max(snapshots.values(), default=0))
        for name in sorted(snapshots, key=snapshots.__getitem__, reverse=True):
            if r.computed < snapshots[name] <= loaded and self._load_slot(r.slot, trail, name):
                r.computed = snapshots[name]
        starts = {name: reach - MAX_PENDING for name, reach in snapshots.items()}
        for name in nearest(starts, [*r.boundaries, matched]):
            self._files.touch(name, trail.rank(snapshots[name] // PAGE + 2))
        return matched

    def save(self, r: Request, *, to_the_token: bool) -> None:
        """Write its new full pages, and `to_the_token` also the rest and its slot."""
        if not (trail := self._trails.get(r)):
            return
        whole, rest = divmod(r.computed, PAGE)
        trail.extend(r.tokens, r.computed)
        for page in range(trail.whole_pages, whole):
            self._save_page(r, trail, page, PAGE)
        trail.whole_pages = max(whole, trail.whole_pages)
        if to_the_token:
            if rest:
                self._save_page(r, trail, whole, rest)
            if r.slot and not r.slot.dirty and r.computed > MAX_PENDING:
                self._save_slot(r, r.slot, trail)
            self._files.trim()

    def _find_snapshots(self, trail: _Trail, tokens: list[int]) -> dict[str, int]:
        """Each one that serves these tokens, with how many it spares."""
        reaches = {}
        for page, key in enumerate(trail.keys):
            start = page * PAGE
            for name, label in self._files.labelled(key, "state"):
                common = common_length(label.tokens, tokens[start : start + len(label.tokens)])
                if common >= label.committed and start + common <= len(tokens):
                    reaches[name] = start + common
        return reaches

    def _load_pages(self, r: Request, names: list[str], stop: int) -> int:
        """Fill its own pages up to `stop`. Return how far they are good."""
        good = r.computed
        while good < stop:
            page = good // PAGE
            start, end = page * PAGE, min(stop, (page + 1) * PAGE)
            entry = self._files.read(names[page])
            if not entry or entry.label.tokens[: end - start] != r.tokens[start:end]:
                break
            if not (rows := _page_rows(entry, self._state, r.precision.qtype)):
                break
            self._network.acquire_store().write_page(r.precision, r.pages[page].number, rows)
            good = end
        return good

    def _load_slot(self, slot: Slot, trail: _Trail, name: str) -> bool:
        if not (entry := self._files.read(name)) or len(entry.data) != self._state.slot_bytes:
            return False
        (label, data), page = entry, trail.keys.index(name.partition("-")[0])
        assert self._state.recurrence
        parts = data.view(np.float32).reshape(self._state.recurrence.layers, -1)
        self._network.acquire_store().write_slot(slot.number, parts)
        slot.committed = page * PAGE + label.committed
        return True

    def _save_page(self, r: Request, trail: _Trail, page: int, count: int) -> None:
        label = Label(r.tokens[page * PAGE : page * PAGE + count])
        name, rank = trail.name(page, label), trail.rank(page)
        if not trail.broken and not self._is_there(r, page * PAGE + count, name, rank):
            rows = self._network.acquire_store().read_page(r.precision, r.pages[page].number)
            arrays = [_first_positions(array, count) for array in (rows.data, rows.scales)]
            trail.broken = not self._files.write(name, rank, label, arrays)
        if not trail.broken:
            if trail.unfinished and trail.unfinished != name:
                self._files.remove(trail.unfinished)  # This one starts with all that it had.
            trail.unfinished = name if count < PAGE else None

    def _save_slot(self, r: Request, slot: Slot, trail: _Trail) -> None:
        page, committed = divmod(slot.committed, PAGE)
        label = Label(r.tokens[page * PAGE : r.computed], committed)
        name, rank = trail.name(page, label, "state"), trail.rank(page + 2)
        if r.computed not in r.anchors:
            rank -= _GUESS_HANDICAP
        if not trail.broken and not self._is_there(r, r.computed, name, rank):
            assert self._state.recurrence
            parts = self._network.acquire_store().read_slot(slot.number)
            unused = MAX_PENDING - (
                r.computed - slot.committed
            )  # Rows that other tokens have left.
            parts[:, parts.shape[1] - unused * self._state.recurrence.row_floats :] = 0
            self._files.write(name, rank, label, [parts])

    def _is_there(self, r: Request, stop: int, name: str, rank: int) -> bool:
        """What had to be computed is written anew, since an entry of its name may be damaged."""
        return stop <= r.cached and self._files.touch(name, rank)


def _find_pages(files: CacheFiles, trail: _Trail, tokens: list[int]) -> tuple[list[str], int]:
    """Return the entries that start these tokens, and how many they have in common."""
    found: list[str] = []
    for before, key in pairwise(trail.keys):
        if not files.holds(name := f"{before}-{key}.page"):
            break
        found.append(name)
    start, best, length = len(found) * PAGE, "", 0
    for name, label in files.labelled(trail.keys[len(found)], "page"):
        if (common := common_length(label.tokens, tokens[start : start + PAGE])) > length:
            best, length = name, common
    return [*found, best], start + length


def _first_positions(rows: NDArray[Any], count: int) -> NDArray[Any]:
    return rows.reshape(len(rows) // PAGE, PAGE, *rows.shape[1:])[:, :count]


def _page_rows(entry: CacheEntry, state: StateLayout, qtype: QuantType) -> Matrix | None:
    """An entry has the codes of each head's first positions, and then their scales."""
    heads, count = state.caches * 2 * state.kv_heads, len(entry.label.tokens)
    values, groups = heads * count * state.head_size, state.head_size // qtype.group
    if count > PAGE or len(entry.data) != qtype.size(values):
        return None
    if qtype.dense:
        return Matrix.dense(_as_whole_page(entry.data.view(np.float16).reshape(heads, count, -1)))
    codes, scales = np.split(entry.data, [values * qtype.bits // 8])
    return Matrix(
        qtype,
        _as_whole_page(codes.reshape(heads, count, groups, -1)),
        _as_whole_page(scales.view(np.float16).reshape(heads, count, groups)),
    )


def _as_whole_page(heads: NDArray[Any]) -> NDArray[Any]:
    """[heads, positions, ...] as a page's rows, with zeros for the positions that are missing."""
    if missing := PAGE - heads.shape[1]:
        heads = np.pad(heads, [(0, 0), (0, missing)] + [(0, 0)] * (heads.ndim - 2))
    return heads.reshape(len(heads) * PAGE, *heads.shape[2:])
