"""What any of our apps does, whichever kind of model it serves."""

import asyncio
import re
from collections.abc import Callable, Iterable

from fastapi import FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.protocols.body import MAX_BODY, Body
from bonsai_mlx.server import logs
from bonsai_mlx.server.failures import error_response
from bonsai_mlx.server.settings import MAX_BODY_WITHOUT_MEDIA, STALL_SECONDS, Settings

_MEDIA = re.compile(rb'(?:;base64,|"data": ?")[A-Za-z0-9+/=]{1000,}')


class Routes:
    """Builds an `app` that limits its bodies, and words its errors as the APIs do."""

    def __init__(self, settings: Settings, main: Iterable[str]) -> None:
        """`main` are the paths that a 404 points to."""
        self.app = app = FastAPI(openapi_url=None, redirect_slashes=False)
        self._settings, self._ignored = settings, logs.Ignored()
        lost = f"There is no such route. The main ones are {', '.join(main)}."

        async def not_found(*_: object) -> None:
            raise HTTPException(404, lost)

        app.router.default = not_found
        for kind in (HTTPException, BonsaiError):
            app.add_exception_handler(kind, lambda asked, error: error_response(asked.scope, error))

    def add(self, method: str, path: str, endpoint: Callable[..., object]) -> None:
        """As in llama-server, OpenAI's routes are also found without their /v1."""
        bare = path if path.startswith("/v1/messages") else path.removeprefix("/v1")
        for spelling in {path, bare}:
            self.app.add_api_route(spelling, endpoint, methods=[method])

    def post(self, path: str, handle: Callable[[Body], Response]) -> None:
        """`handle` runs off the event loop, since parsing and tokenizing can take a while."""

        def respond(data: bytes) -> Response:
            _check_size(data)
            body = Body.parse(data, lenient=self._settings.ignore_unknown_fields)
            response = handle(body)
            self._ignored.note(body.unread())
            return response

        async def endpoint(request: Request) -> Response:
            data = await _read(request, self._settings.timeout or STALL_SECONDS)
            return await run_in_threadpool(respond, data)

        self.add("POST", path, endpoint)


async def _read(request: Request, timeout: float) -> bytes:
    data = bytearray()
    try:
        async with asyncio.timeout(timeout):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY:
                    raise HTTPException(413, f"The body is over the limit of {MAX_BODY:,} bytes.")
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "The body did not arrive.") from None
    return bytes(data)


def _check_size(data: bytes) -> None:
    limit = MAX_BODY_WITHOUT_MEDIA
    if len(data) > limit and len(_MEDIA.sub(b"", data)) > limit:
        raise HTTPException(413, f"The body is over the limit of {limit:,} bytes, media apart.")
