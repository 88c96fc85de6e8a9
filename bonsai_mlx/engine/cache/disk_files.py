"""The prompt cache's folder: checksummed entries within a size limit, which processes may share.

An entry is little-endian, and holds in order: "BONSAIPC"; the version; a CRC-32 of the entry's name
and of all that follows; how many tokens are committed; the count of tokens; the tokens as int32;
and its arrays. The entry whose file has the oldest mtime is evicted first.
"""

import logging
import math
import os
import struct
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.cache.disk_index import CacheIndex

log = logging.getLogger(__name__)

VERSION = 1
HOUR = 3600 * 10**9  # In nanoseconds, the unit of mtimes.
_MAGIC, _MAX_TOKENS = b"BONSAIPC", 1024
_HEADER = struct.Struct("<8sIIII")
_CHECKED_FROM = 16  # The offset after the checksum.
_MAX_LABELS = 10_000  # Labels kept in memory.
_PRIVATE = 0o700


class Label(NamedTuple):
    """The tokens that an entry stands for."""

    tokens: list[int]  # From the start of a page.
    committed: int = 0  # How many of the tokens a snapshot has folded into its state.


class CacheEntry(NamedTuple):
    """An entry as read from its file, with its arrays as raw bytes."""

    label: Label
    data: NDArray[np.uint8]


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=_PRIVATE, parents=True, exist_ok=True)
    except FileExistsError:
        raise InputError(f"The prompt cache must be a folder, and {folder} is a file.") from None
    except OSError as cause:
        raise InputError(f"Cannot make the prompt cache {folder}: {cause.strerror}.") from None


class CacheFiles:
    """Reads, writes and evicts entries.

    No file is locked or synced. A file appears whole by a rename, and if a crash damages it, it
    fails its checksum.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self.limit, self._folder = limit, folder.absolute()
        self._warned = False
        self._oldest_mtime = -math.inf  # Of the entries that the last eviction left.
        make_folder(folder)
        self.index = CacheIndex(self._folder)
        self._labels: dict[str, Label] = {}  # A name is a hash of its label, so none goes stale.

    def labelled(self, key: str, suffix: str) -> Iterator[tuple[str, Label]]:
        """Yield the name and label of each entry that follows a prefix. Labels are not checked."""
        if len(self._labels) > _MAX_LABELS:
            self._labels.clear()
        for name in self.index.following(key, suffix):
            if label := self._labels.get(name) or self._read_label(name):
                self._labels[name] = label
                yield name, label

    def holds(self, name: str) -> bool:
        return os.path.exists(self._folder / name)

    def _read_label(self, name: str) -> Label | None:
        with suppress(OSError), (self._folder / name).open("rb") as file:
            if found := _parse(file.read(_HEADER.size + 4 * _MAX_TOKENS)):
                return found[0]
            self.remove(name)
        return None

    def read(self, name: str) -> CacheEntry | None:
        """Return an entry, or None if it is missing or damaged. A damaged entry is removed."""
        try:
            data = (self._folder / name).read_bytes()
        except OSError:
            return None
        if found := _parse(data):
            label, checksum, start = found
            if checksum == _checksum(name, [memoryview(data)[_CHECKED_FROM:]]):
                return CacheEntry(label, np.frombuffer(data, np.uint8, offset=start))
        log.info("Dropping a damaged entry of the prompt cache.")
        self.remove(name)
        return None

    def touch(self, name: str, mtime: int) -> bool:
        """Give an entry a new mtime. Return whether the entry exists."""
        with suppress(OSError):
            os.utime(self._folder / name, ns=(mtime, mtime))
        self.index.use(name)
        return self.holds(name)

    def write(self, name: str, mtime: int, label: Label, arrays: Sequence[NDArray[Any]]) -> bool:
        """Write an entry, evicting only older entries. Return whether that worked."""
        counts = struct.pack("<II", label.committed, len(label.tokens))
        body = [memoryview(counts), np.array(label.tokens, "<i4").data]
        body += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays]
        size = _CHECKED_FROM + sum(part.nbytes for part in body)
        self.index.refresh()
        if size <= self.limit < self.index.size + size and mtime > self._oldest_mtime:
            self._evict(room=size, below=mtime)
        if self.index.size + size > self.limit:
            return False
        try:
            with self.index.own_change():
                self._store(name, mtime, body)
        except OSError as cause:
            if not self._warned:
                log.warning("Cannot write the prompt cache %s: %s.", self._folder, cause.strerror)
            self._warned = True
            return False
        self.index.add(name, size)
        return True

    def _store(self, name: str, mtime: int, body: Sequence[memoryview]) -> None:
        self._folder.mkdir(mode=_PRIVATE, parents=True, exist_ok=True)  # In case it was deleted.
        descriptor, partial = tempfile.mkstemp(".partial", f"{name}.", self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_MAGIC + struct.pack("<II", VERSION, _checksum(name, body)))
                file.writelines(body)
            os.utime(partial, ns=(mtime, mtime))
            os.replace(partial, self._folder / name)
        finally:
            Path(partial).unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        self._labels.pop(name, None)
        with suppress(OSError), self.index.own_change():
            (self._folder / name).unlink(missing_ok=True)
            self.index.discard(name)

    def trim(self) -> None:
        """Keep within the limit, which other processes' entries may have passed."""
        self.index.refresh()
        if self.index.size > self.limit:
            self._evict(room=0, below=math.inf)

    def _evict(self, room: int, below: float) -> None:
        """Make `room` among entries older than `below`, and a little more, as a scan is slow."""
        dated, self._oldest_mtime = [], -math.inf
        for mtime, name in self.index.scan():
            if mtime > time.time_ns() + HOUR // 60:
                mtime = time.time_ns() - HOUR  # Some clock was wrong.
                self.touch(name, mtime)
            dated.append((mtime, name))
        for mtime, name in sorted(dated):
            if mtime >= below or self.index.size + room <= self.limit - self.limit // 32:
                self._oldest_mtime = mtime
                break
            self.remove(name)


def _parse(data: bytes) -> tuple[Label, int, int] | None:
    """Return the label, the checksum, and where the arrays start."""
    if len(data) < _HEADER.size:
        return None
    magic, version, checksum, committed, count = _HEADER.unpack_from(data)
    start = _HEADER.size + 4 * count
    if (magic, version) != (_MAGIC, VERSION) or start > len(data) or committed > count:
        return None
    tokens = np.frombuffer(data, "<i4", count, _HEADER.size).tolist()
    return Label(tokens, committed), checksum, start


def _checksum(name: str, parts: Sequence[memoryview]) -> int:
    checksum = zlib.crc32(name.encode())
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum
