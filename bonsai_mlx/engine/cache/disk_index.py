"""An index of the prompt cache's folder, which spares each request a listing of the folder."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

MAX_SIBLINGS = 256  # Of the entries that follow one prefix, only the latest used are compared.

_OURS = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.(page|state)(\.\w+\.partial)?")
# If other processes keep changing the folder, listing it takes at most 1/50 of the time.
_PATIENCE = 50


class CacheIndex:
    """The entries' names and sizes. The folder's time shows when another process changes them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: dict[str, int] = {}
        self._siblings = defaultdict[str, dict[str, None]](dict)  # The latest used is last.
        self.size = 0
        self._stamp: tuple[int, int] | None = None  # The folder's, when the index was last right.
        self._next_listing = 0.0
        self.refresh()

    def following(self, key: str, suffix: str) -> list[str]:
        """Return the entries whose tokens come just after the prefix that has this key."""
        return list(islice(reversed(self._siblings.get(f"{key}.{suffix}", {})), MAX_SIBLINGS))

    def add(self, name: str, size: int) -> None:
        self.discard(name)
        self._sizes[name], self._siblings[_sibling_key(name)][name] = size, None
        self.size += size

    def use(self, name: str) -> None:
        """Mark an entry as the latest used of its siblings."""
        if name in self._sizes:
            self.add(name, self._sizes[name])

    def discard(self, name: str) -> None:
        if name in self._sizes:
            self.size -= self._sizes.pop(name)
            del self._siblings[_sibling_key(name)][name]
            if not self._siblings[_sibling_key(name)]:
                del self._siblings[_sibling_key(name)]

    @contextmanager
    def own_change(self) -> Iterator[None]:
        """Wrap a change that this process makes to the folder, so that it causes no new listing."""
        was_current = self._stamp == self._folder_stamp()
        try:
            yield
        finally:
            self._stamp = self._folder_stamp() if was_current else None

    def refresh(self) -> None:
        """Take in what others have changed, unless a listing has only just been made."""
        if self._stamp != self._folder_stamp() and time.monotonic() >= self._next_listing:
            self.scan(only_new=True)

    def scan(self, *, only_new: bool = False) -> list[tuple[int, str]]:
        """List the folder. Return the time and name of each entry looked at, oldest first."""
        started, self._stamp, names = time.monotonic(), self._folder_stamp(), set[str]()
        with suppress(OSError):
            names = set(os.listdir(self._folder))
        self._next_listing = started + _PATIENCE * (time.monotonic() - started)
        for name in self._sizes.keys() - names:
            self.discard(name)
        found = []
        for name in filter(_OURS.fullmatch, names - self._sizes.keys() if only_new else names):
            with suppress(OSError):
                status = os.stat(os.path.join(self._folder, name))
                found.append((status.st_mtime_ns, name, status.st_size))
        found.sort()
        for _, name, size in found:
            self.add(name, size)
        return [(changed, name) for changed, name, _ in found]

    def _folder_stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = self._folder.stat()
            return status.st_ino, status.st_mtime_ns
        return None


def _sibling_key(name: str) -> str:
    """An entry's name without its own key."""
    return name[:32] + name[65:]
