"""Starts a server, and ends it in good order."""

import logging
import signal
import socket
import threading
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.server import logs
from bonsai_mlx.server.guards.connection import Connection, watched
from bonsai_mlx.server.guards.middleware import guarded
from bonsai_mlx.server.metrics import Metrics
from bonsai_mlx.server.settings import Settings

log = logging.getLogger(__name__)


def host(
    app: FastAPI,
    metrics: Metrics,
    work: Callable[[], None],
    stop: Callable[[], None],
    settings: Settings,
) -> None:
    """Serve until a signal comes or `work` fails. It has a thread of its own, and `stop` ends it.

    The port opens first, so that a taken one is known at once and /health can say "loading".
    """
    logs.configure(settings.log_format == "json")
    for path in settings.env_files:
        log.info("Read settings from %s", path)
    guarded_app = guarded(app, metrics, settings)
    listener = _listen(settings)
    address = f"[{settings.host}]" if ":" in settings.host else settings.host
    log.info("Listening on http://%s:%d", address, listener.getsockname()[1])

    failures = []
    # A Connection gives up first. With no timeout, each request ends by itself or by stalling.
    grace = round(settings.timeout) + 3 if settings.timeout else None
    server = uvicorn.Server(
        uvicorn.Config(
            watched(guarded_app, settings.timeout),
            http=Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=grace,
        )
    )

    def working() -> None:
        try:
            work()
        except Exception as error:
            failures.append(error)
            server.should_exit = True

    thread = threading.Thread(target=working, daemon=True)
    thread.start()
    # Having drained, uvicorn raises the signal again. A drained SIGTERM is a clean exit.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        server.run([listener])
    finally:
        stop()
        thread.join(5)
    if failures:
        raise failures[0]


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=512)
    except (OSError, ValueError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise BonsaiError(
            f"Cannot listen on {settings.host}:{settings.port}: {reason}. "
            "Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
