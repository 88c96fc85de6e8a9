"""What the prompt cache's folder holds, known without a look at the folder for each request."""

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
_PATIENCE = 50  # Listings of a folder that others keep changing are this many durations apart.


class CacheIndex:
    """It follows our own changes. The folder's time shows when another process has made some."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: dict[str, int] = {}
        self._siblings = defaultdict[str, dict[str, None]](dict)  # The latest used is last.
        self.size = 0
        self._stamp: tuple[int, int] | None = None  # The folder's, when we knew all that it held.
        self._next_listing = 0.0
        self.refresh()

    def following(self, key: str, kind: str) -> list[str]:
        """The entries of a kind whose tokens come just after the prefix that has this key."""
        return list(islice(reversed(self._siblings.get(f"{key}.{kind}", {})), MAX_SIBLINGS))

    def add(self, name: str, size: int) -> None:
        self.discard(name)
        self._sizes[name], self._siblings[_family(name)][name] = size, None
        self.size += size

    def use(self, name: str) -> None:
        if name in self._sizes:
            self.add(name, self._sizes[name])

    def discard(self, name: str) -> None:
        if name in self._sizes:
            self.size -= self._sizes.pop(name)
            del self._siblings[_family(name)][name]
            if not self._siblings[_family(name)]:
                del self._siblings[_family(name)]

    @contextmanager
    def own_change(self) -> Iterator[None]:
        """Around a change to the folder that the index is told of."""
        was_current = self._stamp == self._folder_stamp()
        try:
            yield
        finally:
            self._stamp = self._folder_stamp() if was_current else None

    def refresh(self) -> None:
        """Take in what others have changed, unless a listing has only just been made."""
        if self._stamp != self._folder_stamp() and time.monotonic() >= self._next_listing:
            self.take_stock(only_new=True)

    def take_stock(self, *, only_new: bool = False) -> list[tuple[int, str]]:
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


def _family(name: str) -> str:
    """An entry's name without its own key."""
    return name[:32] + name[65:]
