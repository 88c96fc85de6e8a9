"""The worker, which loads and runs the model off the event loop, and admits requests to it."""

import asyncio
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, NamedTuple, TypeVar

from starlette.exceptions import HTTPException

from bonsai_mlx.engine.embedding import Embeddings
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.reply import Piece
from bonsai_mlx.server.metrics import Metrics

log = logging.getLogger(__name__)

M = TypeVar("M")

_RETRY = {"Retry-After": "1"}


class ServedModel(NamedTuple):
    """What /v1/models and /health say of the model."""

    name: str
    backend: str
    context: int | None = None  # An image model has none.


class Worker(ABC, Generic[M]):
    """Holds the served model, and limits the requests that run on it or wait for it."""

    def __init__(self, max_requests: int) -> None:
        self.metrics, self.progress_at = Metrics(), time.monotonic()
        self._free = self._capacity = max_requests  # Only the event loop counts, so no lock.
        self._model: M | None = None

    @property
    def model(self) -> M:
        if self._model is None:
            raise HTTPException(503, "The model is still loading.", _RETRY)
        return self._model

    @abstractmethod
    def run(self, load: Callable[[], M]) -> None:
        """Load the model and serve it. This method has a thread of its own."""

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def describe(self) -> ServedModel: ...

    def note_progress(self) -> None:
        """Record that the model did some work, which also brings each waiting request nearer."""
        self.progress_at = time.monotonic()

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Hold a place in the queue during the block, or answer 429 if the queue is full."""
        if not self._free:
            raise HTTPException(429, f"The server is busy with {self._capacity} requests.", _RETRY)
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1


class EngineWorker(Worker[Engine]):
    """Steps a language model's engine core, and passes its results to the event loop."""

    def __init__(self, max_requests: int) -> None:
        super().__init__(max_requests)
        self._wake, self._stopping = threading.Event(), False

    def describe(self) -> ServedModel:
        engine = self.model
        return ServedModel(engine.checkpoint.name, engine.network.backend.name, engine.context)

    def run(self, load: Callable[[], Engine]) -> None:
        engine = load()
        log.info("Serving %s on %s", engine.checkpoint.name, engine.network.backend.name)
        self.metrics.watch(engine)
        self._model = engine
        while not self._stopping:
            self._wake.clear()
            if engine.core.step():
                self.note_progress()
            else:
                self._wake.wait(1)

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    async def pieces(
        self, generations: list[Generation], timeout: float
    ) -> AsyncGenerator[list[tuple[int, Piece]], None]:
        """Run generations, and yield their new pieces in batches of (index, piece).

        A batch is empty after `timeout` seconds without a piece. Closing the iterator cancels the
        generations.
        """
        ready, core = asyncio.Event(), self.model.core
        start, last, left = time.perf_counter(), dict[int, float](), len(generations)
        try:
            for generation in generations:
                generation.notify = _threadsafe_setter(ready)
                core.add(generation)
            while left:
                self._wake.set()
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        await ready.wait()
                ready.clear()
                batch = []
                for index, generation in enumerate(generations):
                    if generation.error:
                        raise generation.error
                    while generation.pieces:
                        batch.append((index, generation.pieces.popleft()))
                        last[index] = self.metrics.count_token(generation, start, last.get(index))
                left -= sum(piece.reply is not None for _, piece in batch)
                yield batch
        finally:
            for generation in generations:
                generation.done = True
            self._wake.set()

    async def embed(self, embeddings: Embeddings) -> None:
        """Compute the embeddings. Cancelling the wait cancels the work."""
        done = asyncio.Event()
        embeddings.notify = _threadsafe_setter(done)
        try:
            embeddings.start()
            self._wake.set()
            await done.wait()
            self.metrics.count_embedded(embeddings.tokens)
        finally:
            embeddings.cancel()


def _threadsafe_setter(event: asyncio.Event) -> Callable[[], None]:
    """Return a function with which another thread can set the event."""
    loop = asyncio.get_running_loop()

    def set_event() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(event.set)

    return set_event
