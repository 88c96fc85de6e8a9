"""Answers one request, streamed or not, for as long as its client stays."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager, suppress

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bonsai_mlx.engine.reply import Reply
from bonsai_mlx.protocols.calls import generations
from bonsai_mlx.protocols.protocol import ApiRequest
from bonsai_mlx.server import logs
from bonsai_mlx.server.failures import error_response, explain, json_response
from bonsai_mlx.server.guards.admission import Queue
from bonsai_mlx.server.settings import STALL_SECONDS, Settings
from bonsai_mlx.server.worker import Worker

# Coding agents drop a stream after five silent minutes, which a long prompt on a CPU can take.
# The log tells of such a prompt as often.
KEEP_ALIVE_SECONDS = 10.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Answer(Response, ABC):
    """Work that holds a place in the queue, and ends when its client leaves.

    It also ends at the timeout or, if there is none, once the queue has stalled.
    """

    def __init__(self, queue: Queue, timeout: float | None) -> None:
        super().__init__()
        self._queue, self._timeout = queue, timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        work = asyncio.create_task(self._respond(scope, receive, send))
        watcher = asyncio.create_task(watch())
        try:
            await asyncio.wait([work])
            with suppress(asyncio.CancelledError):
                work.result()
        finally:
            work.cancel()
            watcher.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._queue.place():
                timeout = self._timeout
                async with asyncio.timeout(timeout) if timeout else _stall_limit(self._queue):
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
async def _stall_limit(queue: Queue) -> AsyncIterator[None]:
    """End the block once it has lasted through STALL_SECONDS in which the queue did not move."""

    async def watch() -> None:
        left: float = STALL_SECONDS
        while left > 0:
            await asyncio.sleep(left)
            left = queue.progress_at + STALL_SECONDS - time.monotonic()
        limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        raise HTTPException(
            504, f"The request made no progress for {STALL_SECONDS} seconds."
        ) from None


class Replies(Answer):
    """No header is sent until the call has passed every check, so a bad one gets a real status."""

    def __init__(self, call: ApiRequest, worker: Worker, settings: Settings) -> None:
        super().__init__(worker.queue, settings.timeout)
        self._call, self._worker, self._defaults = call, worker, settings.defaults
        self._streaming, self._written_at = False, 0.0

    async def _failed(self, scope: Scope, send: Send, error: Exception) -> Response | None:
        if not self._streaming:
            return error_response(scope, error)
        await self._write(send, [self._call.failure(*explain(scope, error))])
        return None

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super()._respond(scope, receive, send)
        except BaseException:
            if self._streaming:
                self._call.abandon()
            raise

    async def _run(self, scope: Scope, send: Send) -> Response | None:
        call, worker, replies = self._call, self._worker, dict[int, Reply]()
        running = await run_in_threadpool(generations, call, worker.engine, self._defaults)
        if call.stream:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self._streaming = True
            await self._write(send, call.opening(running[0].prompt_length))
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
                if call.stream:
                    await self._write(send, (e for item in batch for e in call.piece(*item)))
                    if time.monotonic() - self._written_at >= KEEP_ALIVE_SECONDS:
                        await self._write(send, [call.keep_alive()])
        ordered = [replies[index] for index in range(len(running))]
        if not call.stream:
            return await run_in_threadpool(lambda: json_response(call.whole(ordered)))
        await self._write(send, call.closing(ordered))
        return None

    async def _write(self, send: Send, events: Iterable[str]) -> None:
        if text := "".join(events):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            self._written_at = time.monotonic()
