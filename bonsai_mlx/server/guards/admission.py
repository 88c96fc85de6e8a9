"""The two reasons to tell a client to come back later: a model that loads, and a full queue."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from starlette.exceptions import HTTPException

T = TypeVar("T")

_RETRY = {"Retry-After": "1"}


def loaded(model: T | None) -> T:
    if model is None:
        raise HTTPException(503, "The model is still loading.", _RETRY)
    return model


class Queue:
    """Counts the requests that run or wait. Only the event loop counts, so there is no lock."""

    def __init__(self, places: int) -> None:
        self._free = self._places = places
        self.progress_at = time.monotonic()

    def note_progress(self) -> None:
        """The model has done some work, which also brings each waiting request nearer its turn."""
        self.progress_at = time.monotonic()

    @contextmanager
    def place(self) -> Iterator[None]:
        if not self._free:
            raise HTTPException(429, f"The server is busy with {self._places} requests.", _RETRY)
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1
