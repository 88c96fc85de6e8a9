"""A record: one line of a job's output, with a request's answer or error."""

from typing import Any, NamedTuple

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.batch.answers import Outcome
from bonsai_mlx.batch.requests import BatchRequest
from bonsai_mlx.protocols.request import Json, new_id


class Usage(NamedTuple):
    """The tokens that an answer took."""

    prompt_tokens: int
    generated_tokens: int
    truncated: bool  # Whether a token limit cut the reply.


def new_record(request: BatchRequest, outcome: Outcome, settings: Json) -> Json:
    record: Json = {"id": request.id, "input_hash": request.input_hash}
    if request.is_openai:
        ids = {"id": new_id("batch_req_"), "custom_id": request.id}
        record |= ids | {"response": None, "error": None}
    if isinstance(outcome, InputError):
        error = {"code": "invalid_request", "message": str(outcome), "line": request.row.line}
        outcome = {"error": error}
    return labelled(record | outcome, request) | {"settings": settings}


def labelled(record: Json, request: BatchRequest) -> Json:
    """The record with this request's id and other columns, which may change without its answer."""
    record = record | {_id_key(record): request.id, "input": request.carried}
    if not request.carried:
        del record["input"]
    return record


def id_of(record: Json) -> Any:
    return record.get(_id_key(record))


def _id_key(record: Json) -> str:
    return "custom_id" if "custom_id" in record else "id"


def usage_of(record: Json) -> Usage:
    """Read a record's usage, in our shape or in that of any API."""
    match record.get("response") or record:
        case {"prompt_tokens": int(prompt), "generated_tokens": int(generated)}:
            return Usage(prompt, generated, record.get("finish_reason") == "length")
        case {"body": {"usage": dict(usage), "choices": list(choices)}}:
            cut = any(choice["finish_reason"] == "length" for choice in choices)
            return Usage(usage["prompt_tokens"], usage["completion_tokens"], cut)
        case {"body": {"usage": dict(usage), "status": status}}:
            return Usage(usage["input_tokens"], usage["output_tokens"], status == "incomplete")
        case {"body": {"usage": dict(usage), "stop_reason": reason}}:
            prompt = usage["input_tokens"] + usage["cache_read_input_tokens"]
            cut = reason in ("max_tokens", "model_context_window_exceeded")
            return Usage(prompt, usage["output_tokens"], cut)
    return Usage(0, 0, truncated=False)
