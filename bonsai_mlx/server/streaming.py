"""The responses that run the model: queued, streamed or not, and cancelled if the client leaves."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bonsai_mlx.engine.reply import Reply
from bonsai_mlx.protocols.dispatch import generations
from bonsai_mlx.protocols.request import ApiRequest
from bonsai_mlx.server import logs
from bonsai_mlx.server.errors import error_response, explain, json_response
from bonsai_mlx.server.settings import STALL_SECONDS, Settings
from bonsai_mlx.server.worker import EngineWorker, Worker

# Coding agents drop a stream after five silent minutes, which a long prompt on a CPU can take.
# The log reports a prompt's progress at the same interval.
KEEP_ALIVE_SECONDS = 10.0

W = TypeVar("W", bound=Worker[Any])


async def start_stream(send: Send, media_type: str) -> None:
    headers = [(b"content-type", media_type.encode()), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


class QueuedResponse(Response, ABC, Generic[W]):
    """A response that does its work when it is sent, while it holds a place in the queue.

    The work is cancelled when the client leaves, and at the timeout. Without a timeout, it is
    cancelled once the worker has stalled.
    """

    def __init__(self, worker: W, settings: Settings) -> None:
        super().__init__()
        self._worker, self._settings = worker, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        work = asyncio.create_task(self._respond(scope, receive, send))
        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            await asyncio.wait([work])
            with suppress(asyncio.CancelledError):
                work.result()
        finally:
            work.cancel()
            watcher.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._worker.admit():
                timeout = self._settings.timeout
                left = timeout and asyncio.timeout(timeout - scope["state"]["waited"])
                async with left or _stall_limit(self._worker):
                    response = await self._run(scope, send)
        except Exception as error:
            response = await self._failed(scope, send, error)
        if response:
            await response(scope, receive, send)
        else:
            await send({"type": "http.response.body", "body": b""})

    @abstractmethod
    async def _run(self, scope: Scope, send: Send) -> Response | None:
        """Return the response, or None if it was streamed."""

    async def _failed(self, scope: Scope, send: Send, error: Exception) -> Response | None:
        return error_response(scope, error)


@asynccontextmanager
async def _stall_limit(worker: Worker[Any]) -> AsyncIterator[None]:
    """End the block with a 504 once the worker has made no progress for STALL_SECONDS of it."""

    async def watch() -> None:
        left: float = STALL_SECONDS
        while left > 0:
            await asyncio.sleep(left)
            left = worker.progress_at + STALL_SECONDS - time.monotonic()
        limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        message = f"The request made no progress for {STALL_SECONDS} seconds."
        raise HTTPException(504, message) from None


def _is_short(replies: list[Reply]) -> bool:
    """Whether the replies' JSON is made sooner than the work is passed to a thread."""
    tokens = sum(reply.prompt_tokens + reply.generated_tokens for reply in replies)
    return tokens < 1000 and not any(reply.logprobs for reply in replies)


class PromptResponse(QueuedResponse[EngineWorker]):
    """Sends the JSON that `describe` makes of an API request's prompt."""

    def __init__(
        self,
        request: ApiRequest,
        describe: Callable[[], object],
        worker: EngineWorker,
        settings: Settings,
    ) -> None:
        super().__init__(worker, settings)
        self._describe, self._has_images = describe, request.has_images()

    async def _run(self, scope: Scope, send: Send) -> Response:
        return await self._worker.build_prompts(
            lambda: json_response(self._describe()), has_images=self._has_images
        )


class GenerationResponse(QueuedResponse[EngineWorker]):
    """Runs an API request's generations, and sends the replies whole or as a stream.

    No header is sent until the request has passed every check, so a bad request gets a real status.
    """

    def __init__(self, request: ApiRequest, worker: EngineWorker, settings: Settings) -> None:
        super().__init__(worker, settings)
        self._request, self._streaming, self._written_at = request, False, 0.0
        self._has_images = request.has_images()

    async def _failed(self, scope: Scope, send: Send, error: Exception) -> Response | None:
        if not self._streaming:
            return error_response(scope, error)
        await self._write(send, [self._request.error_event(*explain(scope, error))])
        return None

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super()._respond(scope, receive, send)
        except BaseException:
            if self._streaming:
                self._request.abandon()
            raise

    async def _run(self, scope: Scope, send: Send) -> Response | None:
        request, worker, defaults = self._request, self._worker, self._settings.defaults
        replies: dict[int, Reply] = {}
        build = partial(generations, request, worker.model, defaults)
        running = await worker.build_prompts(build, has_images=self._has_images)
        if request.stream:
            await start_stream(send, request.stream_type)
            self._streaming = True
            await self._write(send, request.start_events(running[0].prompt_length))
        waiting, logged_at = dict(enumerate(running)), time.monotonic()
        async with aclosing(worker.pieces(running, KEEP_ALIVE_SECONDS)) as batches:
            async for batch in batches:
                for index, piece in batch:
                    waiting.pop(index, None)
                    if piece.reply:
                        replies[index] = piece.reply
                        logs.reply(scope, piece.reply)
                if waiting and time.monotonic() - logged_at >= KEEP_ALIVE_SECONDS:
                    logged_at = time.monotonic()
                    logs.prefill(scope, list(waiting.values()))
                if request.stream:
                    events = (e for n, piece in batch for e in request.piece_events(n, piece))
                    await self._write(send, events)
                    if time.monotonic() - self._written_at >= KEEP_ALIVE_SECONDS:
                        await self._write(send, [request.keep_alive_event()])
        ordered = [replies[index] for index in range(len(running))]
        if not request.stream:
            if _is_short(ordered):
                return json_response(request.response(ordered))
            return await asyncio.to_thread(lambda: json_response(request.response(ordered)))
        await self._write(send, request.end_events(ordered))
        return None

    async def _write(self, send: Send, events: Iterable[str]) -> None:
        if text := "".join(events):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            self._written_at = time.monotonic()
