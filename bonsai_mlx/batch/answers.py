"""Runs a job's requests on an engine in this process."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict

from bonsai_mlx.base.checks import check_choice
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.batch.requests import BatchRequest
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.reply import Reply
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.dispatch import PROTOCOLS, generations
from bonsai_mlx.protocols.request import Json, new_id

Outcome = Json | InputError  # The fields of a record that hold its answer, or why it has none.
_Formatter = Callable[[list[Reply]], Json]  # From a request's replies to those fields.


def answer(
    engine: Engine, requests: Iterable[BatchRequest], defaults: Options
) -> Iterator[Outcome]:
    """Yield each request's outcome, in order. A bad request fails alone."""
    started: deque[tuple[int, _Formatter]] = deque()  # With each request's number of generations.

    def work() -> Iterator[Generation | Exception]:
        for request in requests:
            try:
                made, formatter = _start(engine, request, defaults)
            except InputError as error:
                started.append((1, lambda _: {}))
                yield error
            else:
                started.append((len(made), formatter))
                yield from made

    replies = engine.replies(work())
    for first in replies:
        count, formatter = started.popleft()
        results = [first, *(next(replies) for _ in range(count - 1))]
        errors = [result for result in results if isinstance(result, Exception)]
        if not errors:
            yield formatter([result for result in results if isinstance(result, Reply)])
        elif isinstance(errors[0], InputError):
            yield errors[0]
        else:
            raise errors[0]  # A fault of the model or the machine, which would fail every row.


def _start(
    engine: Engine, request: BatchRequest, defaults: Options
) -> tuple[list[Generation], _Formatter]:
    """Make a request's generations, and the function that formats their replies for its record."""
    if request.error:
        raise InputError(request.error)
    fields = dict(request.fields)
    if request.is_openai:
        url = check_choice("url", fields.get("url", "/v1/chat/completions"), PROTOCOLS)
        parsed = PROTOCOLS[url](Body(fields.get("body")), engine.checkpoint.name, engine.tokenizer)
        head = {"status_code": 200, "request_id": new_id("req_")}
        made = generations(parsed, engine, defaults)
        return made, lambda replies: {"response": head | {"body": parsed.response(replies)}}

    prompt = fields.pop("prompt" if "prompt" in fields else "messages")
    fields["images"] = request.images
    options = Options.parse(fields | {"fingerprint": True}).with_defaults(defaults)
    return [engine.generation(prompt, options)], lambda replies: asdict(replies[0])
