"""What surrounds every request: its id, the checks on who is asking, its log line and its count."""

import hmac
import logging
import re
import time
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bonsai_mlx.server.dialect import new_id
from bonsai_mlx.server.failures import error_response
from bonsai_mlx.server.metrics import Metrics
from bonsai_mlx.server.settings import Settings, is_loopback

log = logging.getLogger(__name__)

_CLIENT_LEFT = 499


class Guard:
    def __init__(
        self, app: ASGIApp, settings: Settings, metrics: Metrics, routes: set[str]
    ) -> None:
        self._app, self._settings, self._metrics, self._routes = app, settings, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, start, status = Headers(scope=scope), time.perf_counter(), None
        given = headers.get("x-request-id", "")
        request_id = given if re.fullmatch(r"[\w.:-]{1,128}", given, re.A) else new_id("req_")

        async def stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name, request_id.encode()) for name in (b"x-request-id", b"request-id")]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        try:
            self._check(scope, headers)
            await self._app(scope, receive, stamped)
        except Exception as error:
            if status is None:
                await error_response(scope["path"], error)(scope, receive, stamped)
        finally:
            # An unknown path is a stranger's text, and may hold anything.
            route = scope["path"] if scope["path"] in self._routes else "other"
            self._metrics.requests.labels(route, status or _CLIENT_LEFT).inc()
            fields = {"id": request_id, "route": route, "status": status or _CLIENT_LEFT}
            fields["ms"] = round(1e3 * (time.perf_counter() - start))
            level = logging.DEBUG if route in ("/health", "/metrics") else logging.INFO
            log.log(level, "request", extra={"fields": fields})

    def _check(self, scope: Scope, headers: Headers) -> None:
        settings, origin = self._settings, headers.get("origin")
        # A web page must not reach us by DNS rebinding or by a form.
        if is_loopback(settings.host):
            if not is_loopback(_host(f"//{headers.get('host', 'localhost')}")):
                raise HTTPException(403, "This server answers only to localhost.")
            named = origin in settings.cors_origin or "*" in settings.cors_origin
            if origin is not None and not named and origin != f"http://{headers.get('host')}":
                raise HTTPException(403, "This origin is not allowed; name it with --cors-origin.")
        is_preflight = scope["method"] == "OPTIONS" and "access-control-request-method" in headers
        if settings.api_key and scope["path"] != "/health" and not is_preflight:
            bearer = re.sub("(?i)^bearer +", "", headers.get("authorization", ""))
            offered = [key.encode("latin-1") for key in (bearer, headers.get("x-api-key", ""))]
            # A sum, so that the time taken does not tell which header matched.
            if not sum(hmac.compare_digest(key, settings.api_key.encode()) for key in offered):
                raise HTTPException(
                    401, "The API key is missing or wrong.", {"WWW-Authenticate": "Bearer"}
                )


def _host(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None
