"""Builds a Starlette app, for a language model or an image model."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Iterable

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.protocols.body import MAX_BODY, Body
from bonsai_mlx.server.errors import error_response, json_response
from bonsai_mlx.server.settings import MAX_BODY_WITHOUT_MEDIA, STALL_SECONDS, Settings

log = logging.getLogger(__name__)

Endpoint = Callable[[Request], Awaitable[Response] | Response]

_MAX_IGNORED = 100  # Names of fields to log, since a client can make up any number.
# Base64 in a data URL, in Anthropic's source, or bare as Ollama has it, where only the start of an
# image's file tells it from text. Some JSON writers escape slashes, plus signs and line breaks.
_MEDIA = re.compile(
    rb'(?:;base64,|"data": ?"|"(?:iVBOR|\\?/9j|UklGR|R0lGOD|Qk))[A-Za-z0-9+/=\\]{1000,}'
)


class Routes:
    """Builds an `app` that limits the size of bodies, and formats errors as the APIs do."""

    def __init__(self, settings: Settings, main: Iterable[str]) -> None:
        """`main` are the paths that a 404 points to."""
        self.app = Starlette(exception_handlers={HTTPException: _on_error, BonsaiError: _on_error})
        self._settings, self._ignored = settings, set[str]()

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

        `handle` runs off the event loop, since parsing and tokenizing can take a while. Only a
        route that takes `media` gets the larger limit on a body's size.
        """

        def respond(data: bytes) -> Response:
            limit = MAX_BODY_WITHOUT_MEDIA
            if len(data) > limit and len(_MEDIA.sub(b"", data)) > limit:
                message = f"The body is over the limit of {limit:,} bytes, media apart."
                raise HTTPException(413, message)
            body = Body.parse(data, lenient=self._settings.ignore_unknown_fields)
            response = _as_response(handle(body))
            self._log_ignored(body.unread())
            return response

        async def endpoint(request: Request) -> Response:
            limit = MAX_BODY if media else MAX_BODY_WITHOUT_MEDIA
            data = await _read_body(request, limit, self._settings.timeout or STALL_SECONDS)
            return await run_in_threadpool(respond, data)

        self.add("POST", path, endpoint)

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
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "The body did not arrive.") from None
    return bytes(data)


def _as_response(result: object) -> Response:
    return result if isinstance(result, Response) else json_response(result)


def _on_error(request: Request, error: Exception) -> Response:
    return error_response(request.scope, error)
