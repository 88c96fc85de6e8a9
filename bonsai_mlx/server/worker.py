"""The thread that loads the model and takes its steps, and the event loop's way to it."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress

from bonsai_mlx.engine.embedding import Embeddings
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.reply import Piece
from bonsai_mlx.server.guards.admission import Queue, loaded
from bonsai_mlx.server.metrics import Metrics

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, max_requests: int) -> None:
        self.metrics, self.queue = Metrics(), Queue(max_requests)
        self._engine: Engine | None = None
        self._wake, self._stopping = threading.Event(), False

    @property
    def engine(self) -> Engine:
        return loaded(self._engine)

    def run(self, load: Callable[[], Engine]) -> None:
        engine = load()
        log.info("Serving %s on %s", engine.checkpoint.name, engine.network.backend.name)
        self.metrics.watch(engine)
        self._engine = engine
        while not self._stopping:
            self._wake.clear()
            if engine.core.step():
                self.queue.note_progress()
            else:
                self._wake.wait(1)

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    async def pieces(
        self, generations: list[Generation], patience: float
    ) -> AsyncGenerator[list[tuple[int, Piece]], None]:
        """Yield the pieces that have come, with their generations' indexes. Leaving cancels all.

        After `patience` seconds without a piece, the batch is empty.
        """
        news, core = asyncio.Event(), self.engine.core
        arrived, latest, left = time.perf_counter(), dict[int, float](), len(generations)
        try:
            for generation in generations:
                generation.notify = _setter(news)
                core.add(generation)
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
