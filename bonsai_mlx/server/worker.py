"""The thread that loads the model and takes its steps, and the event loop's way to it."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress

from starlette.exceptions import HTTPException

from bonsai_mlx.engine.embedding import Embeddings
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.reply import Piece
from bonsai_mlx.server.metrics import Metrics

_RETRY = {"Retry-After": "1"}


class Worker:
    def __init__(self, max_requests: int) -> None:
        self.metrics = Metrics()
        self._engine: Engine | None = None
        self._free_places = self._max_requests = max_requests
        self._wake, self._stopping = threading.Event(), False

    @property
    def engine(self) -> Engine:
        if not self._engine:
            raise HTTPException(503, "The model is still loading.", _RETRY)
        return self._engine

    def run(self, load: Callable[[], Engine]) -> None:
        engine = load()
        self.metrics.watch(engine)
        self._engine = engine
        while not self._stopping:
            self._wake.clear()
            if not engine.scheduler.step():
                self._wake.wait(1)

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    @contextmanager
    def place(self) -> Iterator[None]:
        """Hold one of the places in the queue."""
        if not self._free_places:
            raise HTTPException(
                429, f"The server is busy with {self._max_requests} requests.", _RETRY
            )
        self._free_places -= 1
        try:
            yield
        finally:
            self._free_places += 1

    async def pieces(
        self, generations: list[Generation], patience: float
    ) -> AsyncGenerator[list[tuple[int, Piece]], None]:
        """Yield the pieces that have come, with their generations' indexes. Leaving cancels all.

        After `patience` seconds without a piece, the batch is empty.
        """
        news, scheduler = asyncio.Event(), self.engine.scheduler
        arrived, latest, left = time.perf_counter(), dict[int, float](), len(generations)
        try:
            for generation in generations:
                generation.notify = _setter(news)
                scheduler.add(generation)
            while left:
                self._wake.set()
                with suppress(TimeoutError):
                    async with asyncio.timeout(patience):
                        await news.wait()
                news.clear()
                batch = []
                for index, generation in enumerate(generations):
                    if generation.error:
                        raise generation.error
                    while generation.pieces:
                        batch.append((index, generation.pieces.popleft()))
                        latest[index] = self.metrics.token(generation, arrived, latest.get(index))
                left -= sum(piece.reply is not None for _, piece in batch)
                yield batch
        finally:
            for generation in generations:
                generation.done = True
            self._wake.set()

    async def embed(self, embeddings: Embeddings) -> None:
        """Wait until they are done. Leaving cancels them."""
        embeddings.notify = _setter(done := asyncio.Event())
        try:
            embeddings.start()
            self._wake.set()
            await done.wait()
            self.metrics.embedded(embeddings.tokens)
        finally:
            embeddings.cancel()


def _setter(event: asyncio.Event) -> Callable[[], None]:
    """A way for another thread to set the event."""
    loop = asyncio.get_running_loop()

    def set_it() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(event.set)

    return set_it
