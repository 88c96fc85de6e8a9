"""Builds the Starlette app: reads bodies, and gives each route the model that it needs."""

import asyncio
import inspect
import logging
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.protocols.body import MAX_BODY, Body
from bonsai_mlx.server.errors import error_response, json_response
from bonsai_mlx.server.holding import HoldingResponse, Wanted
from bonsai_mlx.server.keep_alive import parse_keep_alive
from bonsai_mlx.server.pool import Pool
from bonsai_mlx.server.settings import MAX_BODY_WITHOUT_MEDIA, STALL_SECONDS, Settings

log = logging.getLogger(__name__)

Endpoint = Callable[[Request], Awaitable[Response] | Response]

_SMALL_BODY = 16_000  # Bytes. These are parsed sooner than they are passed to a thread.
_MAX_IGNORED = 100  # Names of fields to log, since a client can make up any number.
# Base64 in a data URL, in Anthropic's source, or bare as Ollama has it, where only the start of an
# image's file tells it from text. Some JSON writers escape slashes, plus signs and line breaks.
_MEDIA = re.compile(
    rb'(?:;base64,|"data": ?"|"(?:iVBOR|\\?/9j|UklGR|R0lGOD|Qk))[A-Za-z0-9+/=\\]{1000,}'
)


class Routes:
    """Builds an `app` that limits the size of bodies, and formats errors as the APIs do."""

    def __init__(self, pool: Pool, settings: Settings, main: Iterable[str]) -> None:
        """`main` are the paths that a 404 points to."""
        self.app = Starlette(exception_handlers={HTTPException: _on_error, BonsaiError: _on_error})
        self._pool, self._settings, self._ignored = pool, settings, set[str]()

        async def not_found(*_: object) -> None:
            paths = ", ".join(main)
            raise HTTPException(404, f"There is no such route. The main ones are {paths}.")

        self.app.router.default = not_found
        self.app.router.redirect_slashes = False

    def add(self, method: str, path: str, endpoint: Endpoint) -> None:
        """Add a route. As in llama-server, OpenAI's routes are also found without their /v1."""
        bare = path if path.startswith("/v1/messages") else path.removeprefix("/v1")
        for spelling in {path, bare}:
            self.app.add_route(spelling, endpoint, methods=[method])

    def get(self, path: str, handle: Callable[[], object]) -> None:
        """Add a GET route whose `handle` is quick, and returns a response or a JSON value.

        `handle` runs on the event loop, so the route answers even when every thread is busy.
        """

        async def endpoint(_: Request) -> Response:
            return _as_response(handle())

        self.add("GET", path, endpoint)

    def post(self, path: str, handle: Callable[[Body], object], *, media: bool = False) -> None:
        """Add a POST route whose `handle` takes the body, and returns a response or a JSON value.

        Unless it is async, `handle` runs off the event loop, since its work can take a while. Only
        a route that takes `media` gets the larger limit on a body's size.
        """

        async def endpoint(request: Request) -> Response:
            body = await self.read(request, media=media)
            if inspect.iscoroutinefunction(handle):
                response = _as_response(await handle(body))
            else:
                response = await asyncio.to_thread(lambda: _as_response(handle(body)))
            if not isinstance(response, HoldingResponse):  # That has yet to read the body.
                self._log_ignored(body.unread())
            return response

        self.add("POST", path, endpoint)

    def post_to_model(
        self,
        path: str,
        handle: Callable[[Body, Any], object],
        *,
        media: bool = False,
        any_name: bool = True,
        pictures: bool = False,
    ) -> None:
        """As `post`, but `handle` also gets the worker of the model that the body names."""

        async def route(body: Body) -> Response:
            return self.with_model(body, handle, any_name=any_name, pictures=pictures)

        self.post(path, route, media=media)

    def with_model(
        self,
        body: Body,
        handle: Callable[[Body, Any], object],
        *,
        any_name: bool = True,
        pictures: bool = False,
    ) -> Response:
        """Return a response that holds the body's `model`, and leaves the rest to `handle`.

        `handle` gets an EngineWorker, or with `pictures` an ImageWorker. It runs off the event
        loop. With `any_name`, a lone model answers to every name.
        """

        def respond(worker: object) -> Response:
            response = _as_response(handle(body, worker))
            self._log_ignored(body.unread())
            return response

        given = body.raw("keep_alive")
        keep_alive = None if given is None else parse_keep_alive(given)
        wanted = Wanted(body.take("model", str, ""), keep_alive, any_name, pictures)
        return HoldingResponse(self._pool, wanted, respond, self._settings.timeout)

    async def read(self, request: Request, *, media: bool = False) -> Body:
        """Receive and parse a request's body."""
        limit = MAX_BODY if media else MAX_BODY_WITHOUT_MEDIA
        data = await _read_body(request, limit, self._settings.timeout or STALL_SECONDS)
        if len(data) <= _SMALL_BODY:
            return self._parse(data)
        return await asyncio.to_thread(self._parse, data)

    def _parse(self, data: bytes) -> Body:
        limit = MAX_BODY_WITHOUT_MEDIA
        if len(data) > limit and len(_MEDIA.sub(b"", data)) > limit:
            raise HTTPException(413, f"The body is over the limit of {limit:,} bytes, media apart.")
        return Body.parse(data, lenient=self._settings.ignore_unknown_fields)

    def _log_ignored(self, names: Iterable[str]) -> None:
        """Warn of each field that had no effect, the first time that a request has it."""
        for name in (name[:60] for name in names):
            if name not in self._ignored and len(self._ignored) < _MAX_IGNORED:
                self._ignored.add(name)
                log.warning("Ignoring the field %r, here and from now on.", name)


async def _read_body(request: Request, limit: int, timeout: float) -> bytes:
    data = bytearray()
    try:
        async with asyncio.timeout(timeout):
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    raise HTTPException(413, f"The body is over the limit of {limit:,} bytes.")
                request.state.count_body(len(chunk))
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "The body did not arrive.") from None
    return bytes(data)


def _as_response(result: object) -> Response:
    return result if isinstance(result, Response) else json_response(result)


def _on_error(request: Request, error: Exception) -> Response:
    return error_response(request.scope, error)
