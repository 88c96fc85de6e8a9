"""What surrounds every request: its id, the checks on who is asking, its log line and its count."""

import hmac
import logging
import re
import time

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bonsai_mlx.protocols.request import new_id
from bonsai_mlx.server import logs
from bonsai_mlx.server.errors import error_response
from bonsai_mlx.server.guards.access import Access
from bonsai_mlx.server.guards.bodies import BodyLimit
from bonsai_mlx.server.metrics import Metrics
from bonsai_mlx.server.page import routes as page
from bonsai_mlx.server.settings import Settings

log = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # The status that is logged for a request that got no response, as in nginx.
_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_KEYLESS = {"/health", *page.FILES}
_QUIET = {*_KEYLESS, "/metrics", *page.FREQUENT}


def with_guards(app: Starlette, metrics: Metrics, settings: Settings) -> ASGIApp:
    """Wrap an app in these layers, outermost first: id and log, Host and Origin, CORS, API key."""
    access, bodies = Access(settings), BodyLimit()
    with_cors = CORSMiddleware(  # Outside the key check, or a page could not read its 401.
        _require_key(app, settings.api_key) if settings.api_key else app,
        allow_origin_regex=access.origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id"],
    )
    routes = {getattr(route, "path", "") for route in app.routes}

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers, start = Headers(scope=scope), time.perf_counter()
        given = headers.get("x-request-id", "")
        request_id = given if re.fullmatch(r"[\w.:-]{1,128}", given, re.A) else new_id("req_")
        # Strangers can make up any number of paths, so the metrics group unknown paths.
        route = scope["path"] if scope["path"] in routes else "other"
        fields = logs.request_fields(scope)
        fields |= {"id": request_id, "route": route, "status": _CLIENT_LEFT, "ms": 0}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                fields["status"] = message["status"]
                ids = [(name, request_id.encode()) for name in (b"x-request-id", b"request-id")]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        try:
            access.check(headers)
            with bodies.counter() as count:
                scope["state"]["count_body"] = count  # For the route that reads the body.
                await with_cors(scope, receive, send_with_id)
        except Exception as error:
            if fields["status"] == _CLIENT_LEFT:  # Nothing has been sent.
                await error_response(scope, error)(scope, receive, send_with_id)
        finally:
            metrics.count_request(route, fields["status"], fields.get("model", ""))
            fields["ms"] = round(1e3 * (time.perf_counter() - start))
            if fields["status"] in (404, 405):
                fields |= {"method": scope["method"], "path": scope["path"]}
            level = logging.DEBUG if scope["path"] in _QUIET else logging.INFO
            log.log(level, "request", extra={"fields": fields})

    return guarded


def _require_key(app: ASGIApp, key: str) -> ASGIApp:
    """Ask for the key on every route but /health and the chat page's files."""
    secret = key.encode(errors="surrogateescape")  # A variable may hold bytes that are no text.

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        bearer = re.sub("(?i)^bearer +", "", headers.get("authorization", ""))
        offered = [text.encode("latin-1") for text in (bearer, headers.get("x-api-key", ""))]
        # A sum, so that the time taken does not tell which header matched.
        matches = sum(hmac.compare_digest(given, secret) for given in offered)
        if not matches and scope["path"] not in _KEYLESS:
            error = HTTPException(401, "The API key is missing or wrong.", _CHALLENGE)
            return await error_response(scope, error)(scope, receive, send)
        return await app(scope, receive, send)

    return checked
