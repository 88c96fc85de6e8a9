"""From input lines to output records, one for one."""

import hashlib
import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import NamedTuple

from bonsai_mlx.base.checks import check_choice
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import parse_json
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.reply import Reply
from bonsai_mlx.server import calls
from bonsai_mlx.server.body import Body
from bonsai_mlx.server.dialect import Json, new_id

_Fields = Callable[[list[Reply]], Json]  # From a line's replies to the rest of its record.


class Line(NamedTuple):
    number: int
    data: bytes

    @property
    def digest(self) -> str:
        """Each record carries this, so that a resumed job knows which requests it has answered."""
        return hashlib.sha256(self.data.strip()).hexdigest()[:16]

    def identity(self) -> Json:
        """The field that names this request in its record. Without one, its line number does."""
        try:
            request = self.request()
        except InputError:
            request = {}
        key = "custom_id" if _is_openai(request) else "id"
        return {key: request.get(key, self.number)}

    def request(self) -> Json:
        request = parse_json(self.data, f"Line {self.number}")
        if not isinstance(request, dict):
            raise InputError(f"Line {self.number} is not a JSON object.")
        return request


def _filled(request: Json) -> Json:
    """A table gives each line every column, with null or NaN in the empty cells."""
    return {
        key: value
        for key, value in request.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def _is_openai(request: Json) -> bool:
    return "custom_id" in request and bool({"custom_id", "body"} & _filled(request).keys())


class _Job(NamedTuple):
    line: Line
    generations: int
    fields: _Fields


def answer(engine: Engine, lines: Iterable[Line], defaults: Options) -> Iterator[str]:
    """Yield each line's record as JSON, in order. A bad line gets an error, and the rest go on."""
    jobs: deque[_Job] = deque()

    def work() -> Iterator[Generation | Exception]:
        for line in lines:
            try:
                made, fields = _start(engine, line.request(), defaults)
            except InputError as error:
                jobs.append(_Job(line, 1, lambda _: {}))
                yield error
            else:
                jobs.append(_Job(line, len(made), fields))
                yield from made

    outcomes = engine.replies(work())
    for first in outcomes:
        job = jobs.popleft()
        results = [first, *(next(outcomes) for _ in range(job.generations - 1))]
        errors = [result for result in results if isinstance(result, Exception)]
        if errors and not isinstance(errors[0], InputError):
            raise errors[0]  # The model's fault, or the machine's: a later run may do better.
        record = job.line.identity() | {"input_hash": job.line.digest}
        if "custom_id" in record:
            record = {"id": new_id("batch_req_"), **record, "response": None, "error": None}
        if errors:
            record["error"] = {
                "code": "invalid_request",
                "message": str(errors[0]),
                "line": job.line.number,
            }
        else:
            record |= job.fields([result for result in results if isinstance(result, Reply)])
        yield json.dumps(record)


def _start(engine: Engine, request: Json, defaults: Options) -> tuple[list[Generation], _Fields]:
    is_openai, request = _is_openai(request), _filled(request)
    if is_openai:
        url = check_choice("url", request.get("url", "/v1/chat/completions"), calls.DIALECTS)
        call = calls.DIALECTS[url](Body(request.get("body")), engine.checkpoint.name, engine.codec)
        head = {"status_code": 200, "request_id": new_id("req_")}
        made = calls.generations(call, engine, defaults)
        return made, lambda replies: {"response": head | {"body": call.whole(replies)}}

    prompts = [request[key] for key in ("prompt", "messages") if key in request]
    if len(prompts) != 1:
        raise InputError("A line needs either a prompt or messages.")
    options = {
        key: value for key, value in request.items() if key not in ("id", "prompt", "messages")
    }
    parsed = Options.parse(options | {"fingerprint": True}).over(defaults)
    generation = engine.generation(prompts[0], parsed)
    return [generation], lambda replies: asdict(replies[0])
