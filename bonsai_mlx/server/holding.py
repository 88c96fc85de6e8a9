"""The response of a route that needs a model. It holds the model until it has been sent."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.server import logs
from bonsai_mlx.server.errors import error_response
from bonsai_mlx.server.offers import Offer
from bonsai_mlx.server.pool import Pool
from bonsai_mlx.server.worker import Worker

PICTURES_ROUTE = "/v1/images/generations"


class Wanted(NamedTuple):
    """The model that a request asks for. See `Pool.choose` and `Pool.hold`."""

    name: str
    keep_alive: float | None = None
    any_name: bool = True
    pictures: bool = False


class HoldingResponse(Response):
    """Waits for a model, has `respond` make the real response off the event loop, and sends it."""

    def __init__(
        self,
        pool: Pool,
        wanted: Wanted,
        respond: Callable[[Worker[Any]], Response],
        timeout: float | None,
    ) -> None:
        super().__init__()
        self._pool, self._wanted, self._respond, self._timeout = pool, wanted, respond, timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pool, start = self._pool, time.monotonic()
        async with AsyncExitStack() as held:
            try:
                offer = await wanted_offer(pool, self._wanted)
                logs.request_fields(scope)["model"] = offer.name
                is_ready = pool.is_ready(offer)
                async with nullcontext() if is_ready else _while_wanted(receive, self._timeout):
                    hold = pool.hold(offer, self._wanted.keep_alive)
                    worker = await held.enter_async_context(hold)
                scope["state"]["waited"] = time.monotonic() - start
                response = await asyncio.to_thread(self._respond, worker)
            except ClientDisconnect:
                return
            except Exception as error:
                response = error_response(scope, error)
            await response(scope, receive, send)


async def wanted_offer(pool: Pool, wanted: Wanted) -> Offer:
    """Return the model that a request asks for, and refuse one of the wrong kind."""
    offer = await pool.choose(wanted.name, any_name=wanted.any_name, pictures=wanted.pictures)
    if wanted.pictures and not offer.makes_pictures:
        raise InputError(
            f"{offer.name} is a language model. "
            "For pictures, ask for an image model, as in: bonsai-mlx serve image-ternary"
        )
    if offer.makes_pictures and not wanted.pictures:
        raise HTTPException(404, f"{offer.name} makes pictures, not text: see {PICTURES_ROUTE}.")
    return offer


@asynccontextmanager
async def _while_wanted(receive: Receive, timeout: float | None) -> AsyncIterator[None]:
    """End the block with TimeoutError at the timeout, or ClientDisconnect if the client leaves."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not limit.expired():
            limit.reschedule(0)

    try:
        async with asyncio.timeout(timeout) as limit:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                has_left = not watcher.cancel()
    except TimeoutError:
        if has_left:
            raise ClientDisconnect from None
        raise
