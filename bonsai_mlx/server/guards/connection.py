"""Closes the connections that a client holds and does not use. uvicorn would keep them for good."""

import asyncio
import resource
import time
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from bonsai_mlx.server.settings import STALL_SECONDS

# How long a client may take over a request's headers, or between two parts of its body.
IDLE_SECONDS, CROWDED_IDLE_SECONDS = 10, 2


class Connection(H11Protocol):
    """Idleness is counted in looks, one a second, so that our own stalls do not add to it."""

    def __init__(self, *, app_state: dict[str, Any], **given: Any) -> None:
        super().__init__(app_state=app_state | {"connection": self}, **given)
        self.idle_seconds = 0
        self.answering: Scope | None = None  # The request that waits for us.
        self.send_deadline: float | None = None  # For the client to take what we have written.
        self._unsent = self._stalled_seconds = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._next_look = self.loop.call_later(1, self._look)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def _look(self) -> None:
        self._next_look = self.loop.call_later(1, self._look)
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if self._unsent:
            self._stalled_seconds = self._stalled_seconds + 1 if self._unsent == before else 0
            if self._is_overdue():
                self.transport.abort()
        elif not self.answering:
            self.idle_seconds += 1
            crowded = 0 < resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2 * len(self.connections)
            if self.idle_seconds >= (CROWDED_IDLE_SECONDS if crowded else IDLE_SECONDS):
                self.transport.close()

    def _is_overdue(self) -> bool:
        if self.send_deadline is None:
            return self._stalled_seconds >= STALL_SECONDS
        return time.monotonic() > self.send_deadline


def watched(app: ASGIApp, timeout: float | None) -> ASGIApp:
    """Tell each request's connection whose turn it is."""

    async def watching(scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]

        def heard() -> None:
            connection.idle_seconds = 0
            connection.send_deadline = time.monotonic() + timeout if timeout else None

        async def receiving() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                heard()
                connection.answering = None if message.get("more_body") else scope
            return message

        heard()
        try:
            await app(scope, receiving, send)
        finally:
            if connection.answering is scope:
                connection.answering = None

    return watching
