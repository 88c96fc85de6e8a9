"""Times real steps of a model on a device."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from bonsai_mlx.backends.gpu.pooled_backend import PooledBackend
from bonsai_mlx.backends.protocol import Forward
from bonsai_mlx.backends.state import PAGE, Precision, pages_for
from bonsai_mlx.backends.step import Span, Step
from bonsai_mlx.base.arrays import Floats

MIN_BYTES = 100_000_000  # Of weights in a timed step, so that they come from memory and not cache.
MIN_SECONDS = 0.02  # For each sample.
FULL_POOL_TOKENS = 32768
_ROUNDS = 3


class Workload(NamedTuple):
    """A step of one sequence, which has `depth` tokens before it."""

    tokens: int
    outputs: int
    depth: int
    full_pool: bool = False  # Whether other sequences' pages fill a large KV pool, as in a server.
    precision: Precision = Precision.F16


DECODE, PREFILL = Workload(1, 1, 256), Workload(128, 1, 128)
SERVING = Workload(1, 1, 4096, full_pool=True)


def full_pool_tokens(backend: PooledBackend[Any, Any]) -> int:
    """The tokens in a full KV pool. As for the prefix cache, the cap is half of KV memory."""
    fitting = backend.pools.limit // 2 // max(backend.state.page_bytes(), 1)
    return min(FULL_POOL_TOKENS, fitting * PAGE)


@contextmanager
def stepping(
    backend: PooledBackend[Any, Any], forward: Forward[Any, Any, Any], workload: Workload
) -> Iterator[Iterator[Floats]]:
    """Yield an endless run of steps' logits. As in decode, each step is prepared one ahead.

    The backend must hold no pages or slots. The steps differ in their ids and positions.
    """
    state, (tokens, outputs, depth, full_pool, precision) = backend.state, workload
    wanted, rng = pages_for(depth + tokens + 8), np.random.default_rng(0)
    distinct = max(1, min(wanted, backend.pools.limit // max(state.page_bytes(), 1)))
    held = range(max(distinct, pages_for(full_pool_tokens(backend)) if full_pool else 0))
    pages = tuple(n % distinct for n in range(wanted))
    rotations = rng.random((tokens, state.head_size), np.float32)
    spans = [Span(depth + n, depth + n + tokens, outputs, pages, precision) for n in range(8)]
    steps = [Step.of([span], lambda _: rotations) for span in spans]
    ids = [np.full(tokens, token, np.int32) for token in (0, 1)]

    def results() -> Iterator[Floats]:
        launch = backend.prepare(steps[0], forward)
        for n in count(1):
            wait = launch(ids[n % len(ids)])
            launch = backend.prepare(steps[n % len(steps)], forward)
            yield wait()

    try:
        with backend.memory.lock, backend.memory.session():
            backend.pools.page_numbers(precision, held)
        yield results()
    finally:
        backend.free_slot(0)
        for page in held:
            backend.free_page(precision, page)


def seconds(
    backend: PooledBackend[Any, Any], forward: Forward[Any, Any, Any], workload: Workload
) -> float:
    """The time of one step."""
    with stepping(backend, forward, workload) as steps:
        list(islice(steps, 2))  # The first steps compile and record.
        start, taken, done = time.perf_counter(), 0.0, 0
        while taken < MIN_SECONDS:
            next(steps)
            taken, done = time.perf_counter() - start, done + 1
    return taken / done


def speedup(challenger: Callable[[], float], incumbent: Callable[[], float]) -> float:
    """How many times as fast the challenger is. The two alternate, since a GPU's clock drifts."""
    samples = [(incumbent(), challenger()) for _ in range(_ROUNDS)]
    return min(old for old, _ in samples) / min(new for _, new in samples)
