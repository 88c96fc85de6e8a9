"""Turns an exception into an HTTP status, and a body in the shape of the request's protocol."""

import json
import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from bonsai_mlx.base.errors import BonsaiError, ContextLengthError, InputError
from bonsai_mlx.protocols.dispatch import protocol_for_errors
from bonsai_mlx.protocols.request import TOO_LONG
from bonsai_mlx.protocols.store import NoPreviousResponseError, NotStoredError
from bonsai_mlx.server import logs
from bonsai_mlx.server.faults import ServerFaultError, UnknownModelError, public_message

log = logging.getLogger(__name__)

RETRY = {"Retry-After": "1"}

_CODES = {
    ContextLengthError: TOO_LONG,
    NoPreviousResponseError: "previous_response_not_found",
    UnknownModelError: "model_not_found",
}


def json_response(content: object, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def explain(scope: Scope, error: Exception) -> tuple[int, str]:
    """Return the status and the message for the client, and add the message to the log line."""
    fields = logs.request_fields(scope)
    status, message = _status_and_message(error, str(fields.get("model", "The model")))
    if isinstance(error, BonsaiError) and message != str(error):
        log.error("%s", error, extra={"fields": {"id": fields.get("id")}})
    fields["reason"] = message
    return status, message


def _status_and_message(error: Exception, model: str) -> tuple[int, str]:
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case NotStoredError() | UnknownModelError():
            return 404, str(error)
        case InputError() if "mmproj" in error.options:  # It may quote the search for a tower.
            return 400, public_message(error, model)
        case InputError():
            return 400, str(error)
        case TimeoutError():
            return 504, "The request ran past the server's --timeout."
        case MemoryError():
            return 503, "The server is out of memory."
        case ServerFaultError():
            return 500, error.public
        case BonsaiError():
            return 500, public_message(error, model)
    # The exception's own text is left out, since it might quote a prompt.
    place = traceback.extract_tb(error.__traceback__)[-1]
    log.error("Internal error: %s at %s:%s", type(error).__name__, place.filename, place.lineno)
    return 500, "Internal error."


def error_response(scope: Scope, error: Exception) -> Response:
    status, message = explain(scope, error)
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
    protocol = protocol_for_errors(scope["path"])
    body = protocol.error_body(status, message, code)
    return json_response(body, status, getattr(error, "headers", None))
