"""The workers, each of which loads, runs and frees one model on a thread of its own."""

import asyncio
import gc
import logging
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from starlette.exceptions import HTTPException

from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import ClosedError
from bonsai_mlx.engine.embedding import Embeddings
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.reply import Piece
from bonsai_mlx.image import ImageModel
from bonsai_mlx.server.errors import RETRY
from bonsai_mlx.server.metrics import ModelMetrics
from bonsai_mlx.server.threads import threadsafe_setter

log = logging.getLogger(__name__)

M = TypeVar("M")
Result = TypeVar("Result")


class RequestLimit:
    """Limits the requests that run or wait, on all models together."""

    def __init__(self, max_requests: int) -> None:
        self._free = self._capacity = max_requests  # Only the event loop counts, so no lock.

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Hold a place in the queue during the block, or answer 429 if the queue is full."""
        if not self._free:
            raise HTTPException(429, f"The server is busy with {self._capacity} requests.", RETRY)
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1


class Worker(ABC, Generic[M]):
    """Holds one model from its load to its unload. `name` is what requests call the model."""

    def __init__(self, name: str, limit: RequestLimit, metrics: ModelMetrics) -> None:
        self.name, self.admit, self.metrics = name, limit.admit, metrics
        self.progress_at = time.monotonic()
        self._model: M | None = None
        self._thread: threading.Thread | None = None
        self._wake, self._stopping = threading.Event(), False
        self._ended, self._error = asyncio.Event(), list[Exception]()

    @property
    def model(self) -> M:
        if self._model is None:
            raise ClosedError
        return self._model

    @property
    @abstractmethod
    def backend(self) -> str: ...

    async def load(self, load: Callable[[], M]) -> None:
        """Start the thread, and wait for the model. A failed load leaves no memory behind."""
        settled = asyncio.Event()
        signals = threadsafe_setter(settled), threadsafe_setter(self._ended)
        self._thread = threading.Thread(target=self._run, args=(load, *signals), daemon=True)
        self._thread.start()
        await settled.wait()
        if self._error:
            raise self._error.pop()

    async def unload(self) -> None:
        """Stop the thread, and wait until the model's memory is free."""
        self.stop()
        await self._ended.wait()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def join(self, timeout: float) -> None:
        if self._thread:
            self._thread.join(timeout)

    def note_progress(self) -> None:
        """Record that the model did some work, which also brings each waiting request nearer."""
        self.progress_at = time.monotonic()

    def _run(
        self, load: Callable[[], M], settled: Callable[[], None], ended: Callable[[], None]
    ) -> None:
        try:
            self._model = load()
            log.info("Serving %s on %s", self.name, self.backend)
            self.metrics.count_load()
            settled()
            self._serve()
            log.info("Unloaded %s", self.name)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the weights read so far.
            self._error.append(error)
        finally:
            self._model = None
            self.metrics.count_unload()
            gc.collect()
            machine.trim_heap()
            settled()
            ended()

    @abstractmethod
    def _serve(self) -> None:
        """Run the model until `stop`, and then close it."""


class ImageWorker(Worker[ImageModel]):
    """Runs an image model. Its `painter` has one thread, so that requests are served in order."""

    def __init__(self, name: str, limit: RequestLimit, metrics: ModelMetrics) -> None:
        super().__init__(name, limit, metrics)
        self.painter = ThreadPoolExecutor(1)

    @property
    def backend(self) -> str:
        return self.model.backend

    def _serve(self) -> None:
        self._wake.wait()
        self.painter.shutdown(cancel_futures=True)


class EngineWorker(Worker[Engine]):
    """Steps a language model's engine core, and passes its results to the event loop."""

    def __init__(self, name: str, limit: RequestLimit, metrics: ModelMetrics) -> None:
        super().__init__(name, limit, metrics)
        self._image_reader = ThreadPoolExecutor(1)

    @property
    def backend(self) -> str:
        return self.model.network.backend.name

    def _serve(self) -> None:
        engine = self.model
        self.metrics.watch(engine)
        while True:
            self._wake.clear()
            if self._stopping:
                self._image_reader.shutdown(wait=False, cancel_futures=True)
                return engine.close()
            if self._step(engine):
                self.note_progress()
            else:
                self._wake.wait(1)

    def _step(self, engine: Engine) -> bool:
        try:
            return engine.core.step()
        except Exception as error:  # The core recovers at its next step, and other models go on.
            for request in engine.core.requests:
                request.fail(error)
            return False

    async def build_prompts(self, build: Callable[[], Result], *, has_images: bool) -> Result:
        """Run `build` off the event loop.

        A model decodes one image at a time, and the first may download its tower. So requests with
        images queue for a thread of their own, and leave the shared threads to the others.
        """
        executor = self._image_reader if has_images else None
        return await asyncio.get_running_loop().run_in_executor(executor, build)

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
                generation.notify = threadsafe_setter(ready)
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
        embeddings.notify = threadsafe_setter(done)
        try:
            embeddings.start()
            self._wake.set()
            await done.wait()
            self.metrics.count_embedded(embeddings.tokens)
        finally:
            embeddings.cancel()
