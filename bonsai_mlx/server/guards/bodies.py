"""Limits the bytes of all requests' bodies together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException

from bonsai_mlx.server.errors import RETRY

MAX_BYTES_IN_FLIGHT = 512_000_000
_LARGE_BODY = 1_000_000  # Bytes. Larger bodies leave a quarter of the limit to the others.
_TINY_BODY = 64_000  # These always pass, since a connection's own buffer holds as much.


class BodyLimit:
    """Counts each body's bytes from their arrival to the end of the response.

    Only bytes that have arrived count, so an upload that stalls takes no more than it has sent.
    """

    def __init__(self, capacity: int = MAX_BYTES_IN_FLIGHT) -> None:
        self._capacity, self._total = capacity, 0  # Only the event loop counts, so no lock.

    @contextmanager
    def counter(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that counts more of one body's bytes, or answers 429."""
        size = 0

        def count(more: int) -> None:
            nonlocal size
            size, self._total = size + more, self._total + more
            room = self._capacity * 3 // 4 if size > _LARGE_BODY else self._capacity
            if size > _TINY_BODY and self._total > room:
                message = "The server is busy with other large requests. Try again shortly."
                raise HTTPException(429, message, RETRY)

        try:
            yield count
        finally:
            self._total -= size
