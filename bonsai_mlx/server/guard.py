"""What surrounds every request: its id, the checks on who is asking, its log line and its count."""

import hmac
import logging
import re
import time
from urllib.parse import urlsplit

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bonsai_mlx.server import logs, page
from bonsai_mlx.server.dialect import new_id
from bonsai_mlx.server.failures import error_response
from bonsai_mlx.server.metrics import Metrics
from bonsai_mlx.server.settings import Settings, is_loopback

log = logging.getLogger(__name__)

_CLIENT_LEFT = 499
_KEYLESS = {"/health", *page.FILES}
_QUIET = {*_KEYLESS, "/metrics", *page.FREQUENT}


def guarded(app: FastAPI, metrics: Metrics, settings: Settings) -> ASGIApp:
    with_cors = CORSMiddleware(  # Outside the lock, or a page could not read its 401.
        _locked(app, settings.api_key) if settings.api_key else app,
        allow_origins=settings.cors_origin,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id"],
    )
    routes = {getattr(route, "path", "") for route in app.routes}
    return _Guard(with_cors, settings, metrics, routes)


class _Guard:
    def __init__(
        self, app: ASGIApp, settings: Settings, metrics: Metrics, routes: set[str]
    ) -> None:
        self._app, self._settings, self._metrics, self._routes = app, settings, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, start = Headers(scope=scope), time.perf_counter()
        given = headers.get("x-request-id", "")
        request_id = given if re.fullmatch(r"[\w.:-]{1,128}", given, re.A) else new_id("req_")
        # An unknown path is a stranger's text, and may hold anything.
        route = scope["path"] if scope["path"] in self._routes else "other"
        fields = logs.line(scope)
        fields |= {"id": request_id, "route": route, "status": _CLIENT_LEFT, "ms": 0}

        async def stamped(message: Message) -> None:
            if message["type"] == "http.response.start":
                fields["status"] = message["status"]
                ids = [(name, request_id.encode()) for name in (b"x-request-id", b"request-id")]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        try:
            self._check(headers)
            await self._app(scope, receive, stamped)
        except Exception as error:
            if fields["status"] == _CLIENT_LEFT:  # Nothing has been sent.
                await error_response(scope, error)(scope, receive, stamped)
        finally:
            self._metrics.requests.labels(route, fields["status"]).inc()
            fields["ms"] = round(1e3 * (time.perf_counter() - start))
            level = logging.DEBUG if scope["path"] in _QUIET else logging.INFO
            log.log(level, "request", extra={"fields": fields})

    def _check(self, headers: Headers) -> None:
        """A web page must not reach us by DNS rebinding or by a form."""
        settings, origin = self._settings, headers.get("origin")
        if not is_loopback(settings.host):
            return
        host = _host(headers.get("host", "localhost"))
        if not is_loopback(host) and not (host and host in map(_host, settings.allow_host)):
            raise HTTPException(
                403, f"This server does not answer to {host!r:.80}; name it with --allow-host."
            )
        named = origin in settings.cors_origin or "*" in settings.cors_origin
        if origin is not None and not named and origin != f"http://{headers.get('host')}":
            raise HTTPException(
                403, f"The origin {origin!r:.80} is not allowed; name it with --cors-origin."
            )


def _locked(app: ASGIApp, key: str) -> ASGIApp:
    """Ask for the key on every route but /health and the chat page's files."""

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        bearer = re.sub("(?i)^bearer +", "", headers.get("authorization", ""))
        offered = [text.encode("latin-1") for text in (bearer, headers.get("x-api-key", ""))]
        # A sum, so that the time taken does not tell which header matched.
        matches = sum(hmac.compare_digest(given, key.encode()) for given in offered)
        if matches or scope["path"] in _KEYLESS:
            await app(scope, receive, send)
            return
        challenge = {"WWW-Authenticate": "Bearer"}
        error = HTTPException(401, "The API key is missing or wrong.", challenge)
        await error_response(scope, error)(scope, receive, send)

    return checked


def _host(address: str) -> str | None:
    try:
        return urlsplit(f"//{address}").hostname
    except ValueError:
        return None
