"""What the server writes to its log."""

import errno
import json
import logging
import re
import time

from starlette.types import Scope

from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.reply import Reply

log = logging.getLogger(__name__)

_MAX_VALUE = 300  # Characters.


def configure(as_json: bool) -> None:
    handlers = logging.getLogger("bonsai_mlx").handlers
    for handler in handlers:
        handler.setFormatter(_LogFormatter(as_json))
    for library in ("uvicorn", "asyncio"):
        logging.getLogger(library).handlers = handlers
    logging.getLogger("asyncio").addFilter(_OutOfFiles())


def request_fields(scope: Scope) -> dict[str, object]:
    """The fields of the line that is logged when a request ends. Any layer may add to them."""
    fields: dict[str, object] = scope["state"].setdefault("log", {})
    return fields


def prefill(scope: Scope, waiting: list[Generation]) -> None:
    """Log the progress of generations that have no token yet."""
    computed = sum(min(generation.computed, generation.prompt_length) for generation in waiting)
    total = sum(generation.prompt_length for generation in waiting)
    stage = "prefill" if any(generation.admitted_at for generation in waiting) else "queued"
    _log_progress(scope, stage, computed=computed, prompt_tokens=total)


def reply(scope: Scope, made: Reply) -> None:
    """Log the token counts and speeds of a finished reply."""
    _log_progress(
        scope,
        "reply",
        prompt_tokens=made.prompt_tokens,
        cached_tokens=made.cached_tokens,
        generated_tokens=made.generated_tokens,
        prompt_tps=round(made.prompt_tps, 1),
        generation_tps=round(made.generation_tps, 1),
        finish_reason=made.finish_reason,
    )


def _log_progress(scope: Scope, message: str, **fields: object) -> None:
    request = request_fields(scope)
    log.info(message, extra={"fields": {"id": request["id"], **fields, "model": request["model"]}})


class _LogFormatter(logging.Formatter):
    """Formats a record and its `fields` as JSON, or as a line of key=value pairs."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        message = record.getMessage()
        fields = {
            key: value[:_MAX_VALUE] if isinstance(value, str) else value
            for key, value in getattr(record, "fields", {}).items()
        }
        if self._as_json:
            level = record.levelname.lower()
            return json.dumps({"time": when, "level": level, "message": message, **fields})
        return " ".join([when, message, *(f"{key}={_quoted(v)}" for key, v in fields.items())])


def _quoted(value: object) -> str:
    """Quote free text, so that it can forge neither a field nor a line."""
    return str(value) if re.fullmatch(r"[\w./:-]+", str(value), re.A) else json.dumps(value)


class _OutOfFiles(logging.Filter):
    """Replaces asyncio's flood of errors for failed accepts with one warning a minute."""

    _quiet_until = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        if not isinstance(error, OSError) or error.errno not in (errno.EMFILE, errno.ENFILE):
            return True
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + 60
            log.warning("Too many connections are open, so new ones wait. Raise `ulimit -n`.")
        return False
