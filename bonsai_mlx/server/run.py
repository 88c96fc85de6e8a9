"""Runs an app under uvicorn, with the pool of models on the same event loop."""

import asyncio
import logging
import signal
import socket

import uvicorn
from starlette.applications import Starlette

from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.server import logs
from bonsai_mlx.server.faults import ServerFaultError
from bonsai_mlx.server.guards.middleware import with_guards
from bonsai_mlx.server.pool import Pool
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.threads import start_request_threads

log = logging.getLogger(__name__)


def serve_app(app: Starlette, pool: Pool, settings: Settings) -> None:
    """Serve until a signal comes or the pool fails to start.

    The port opens before any model loads, so that a port in use is reported at once, and /health
    can say "loading".
    """
    try:
        from bonsai_mlx.server.guards.connection import Connection, with_connection_timers
    except ImportError as error:  # That module extends a class that uvicorn does not document.
        raise BonsaiError(
            f"The server cannot run on uvicorn {uvicorn.__version__}: {error}. "
            "Install bonsai-mlx again, which brings a version that fits."
        ) from None
    machine.use_one_heap()
    logs.configure(settings.log_format == "json")
    for path in settings.env_files:
        log.info("Read settings from %s", path)
    guarded_app = with_guards(app, pool.metrics, settings)
    listener = _listen(settings)
    address = f"[{settings.host}]" if ":" in settings.host else settings.host
    log.info("Listening on http://%s:%d", address, listener.getsockname()[1])

    # Shutdown waits a little longer than any request can take. With no timeout it needs no limit,
    # since each request ends by itself or by stalling.
    grace = round(settings.timeout) + 3 if settings.timeout else None
    config = uvicorn.Config(
        with_connection_timers(guarded_app, settings.timeout),
        http=Connection,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=grace,
    )
    server = uvicorn.Server(config)
    # Having drained, uvicorn raises the signal again. A drained SIGTERM is a clean exit.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    asyncio.run(_serve(server, listener, pool))


async def _serve(server: uvicorn.Server, listener: socket.socket, pool: Pool) -> None:
    failures = []

    async def start_pool() -> None:
        try:
            await pool.start()
        except Exception as error:
            failures.append(error.error if isinstance(error, ServerFaultError) else error)
            server.should_exit = True

    start_request_threads()
    starting = asyncio.create_task(start_pool())
    try:
        await server.serve([listener])
    finally:
        starting.cancel()
        pool.close()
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
            "Choose another --host or --port.",
            options=["host", "port"],
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
