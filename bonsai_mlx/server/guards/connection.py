"""Closes idle and stalled connections.

uvicorn has no timeout for a request's headers or for a client that stops reading, and ASGI gives an
app no way to close a connection. So this module extends uvicorn's undocumented `H11Protocol`, and
pyproject.toml caps uvicorn's version.
"""

import asyncio
import time
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from bonsai_mlx.base import machine
from bonsai_mlx.server.settings import STALL_SECONDS

# How long a client may take over a request's headers, or between two parts of its body.
IDLE_SECONDS, CROWDED_IDLE_SECONDS = 10, 2


class Connection(H11Protocol):
    """An HTTP connection that checks once a second whether its client is idle or has stalled.

    Time is counted in checks, not by the clock, so that a busy event loop is not held against the
    client.
    """

    def __init__(self, *, app_state: dict[str, Any], **given: Any) -> None:
        super().__init__(app_state=app_state | {"connection": self}, **given)
        self.idle_seconds = 0
        self.answering: Scope | None = None  # The request that is read and awaits its response.
        self.send_deadline: float | None = None  # For the client to take what we have written.
        self._unsent = self._stalled_seconds = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._next_check = self.loop.call_later(1, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def _check(self) -> None:
        self._next_check = self.loop.call_later(1, self._check)
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if self._unsent:
            self._stalled_seconds = self._stalled_seconds + 1 if self._unsent == before else 0
            if self._is_overdue():
                self.transport.abort()
        elif not self.answering:
            self.idle_seconds += 1
            crowded = 0 < machine.open_file_limit() < 2 * len(self.connections)
            if self.idle_seconds >= (CROWDED_IDLE_SECONDS if crowded else IDLE_SECONDS):
                self.transport.close()

    def _is_overdue(self) -> bool:
        if self.send_deadline is None:
            return self._stalled_seconds >= STALL_SECONDS
        return time.monotonic() > self.send_deadline


def with_connection_timers(app: ASGIApp, timeout: float | None) -> ASGIApp:
    """Wrap an app, to tell each connection whether it waits for the client or for the server."""

    async def timed(scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]

        def restart_timers() -> None:
            connection.idle_seconds = 0
            connection.send_deadline = time.monotonic() + timeout if timeout else None

        async def receiving() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                restart_timers()
                connection.answering = None if message.get("more_body") else scope
            return message

        restart_timers()
        try:
            await app(scope, receiving, send)
        finally:
            if connection.answering is scope:
                connection.answering = None

    return timed
