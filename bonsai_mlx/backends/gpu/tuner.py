"""Chooses among variants by timing real steps of the user's model, on the user's GPU."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from bonsai_mlx.backends.gpu.backend import GpuBackend
from bonsai_mlx.backends.gpu.pooled import PooledBackend
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.protocol import Forward
from bonsai_mlx.backends.state import Precision, pages_for
from bonsai_mlx.backends.step import Span, Step
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.matrix import Floats

MIN_BYTES = 100_000_000  # Of weights in a timed step, so that they come from memory and not cache.
MIN_SECONDS = 0.02  # For each sample.
MARGIN = 1.05  # A challenger must be this much faster, since a sample is noisy.
_ROUNDS = 3


class Workload(NamedTuple):
    tokens: int
    outputs: int
    depth: int


DECODE, PREFILL = Workload(1, 1, 256), Workload(128, 1, 128)


class Choice(NamedTuple):
    setting: str
    value: Any
    workload: Workload

    def applied(self, variant: Variant) -> Variant:
        return replace(variant, **{self.setting: self.value})


# Each setting's values, and what they trade.
_SETTINGS: dict[str, tuple[tuple[Any, ...], Workload]] = {
    "popcount": ((True, False), DECODE),  # Popcount's speed is known only for the M1 and M2.
    "gemv_rows": ((16, 32, 64), DECODE),  # More threadgroups, or fewer barriers.
    "gemv_tokens": ((4, 8, 16), Workload(0, 0, 256)),  # Where the matrix unit starts to pay.
    "paired": ((True, False), PREFILL),  # Splitting the pairs may cost what it saves.
    "gemm_tokens": ((32, 64), PREFILL),  # Fewer registers, or less decoding.
    "heads_together": ((1, 4), DECODE),  # More threads, or fewer loads.
    "prefill_queries": ((4, 8), Workload(128, 1, 2048)),  # Fewer registers, or fewer loads.
    "early_start": ((True, False), DECODE),  # An earlier start, or one command buffer fewer.
}
_METAL_ONLY = ("popcount", "paired", "early_start")


def choices(default: Variant) -> Iterator[Choice]:
    """Each departure from a device's default, with a step on which it makes a difference."""
    for setting, (values, workload) in _SETTINGS.items():
        usual = getattr(default, setting)
        for value in values:
            if value == usual or (default.int8 and setting in _METAL_ONLY):
                continue
            between = (value + usual) // 2  # For a threshold, a count that changes sides.
            step = workload if workload.tokens else Workload(between, between, workload.depth)
            yield Choice(setting, value, step)


@contextmanager
def stepping(
    backend: PooledBackend[Any, Any], forward: Forward[Any, Any, Any], workload: Workload
) -> Iterator[Iterator[Floats]]:
    """Yield the logits of endless steps, each prepared while the one before runs, as in decode.

    The backend must hold no pages or slots. The steps differ in their ids and positions.
    """
    state, (tokens, outputs, depth) = backend.state, workload
    wanted, rng = pages_for(depth + tokens + 8), np.random.default_rng(0)
    distinct = max(1, min(wanted, backend.pools.limit // max(state.page_bytes(), 1)))
    pages = tuple(n % distinct for n in range(wanted))
    rotations = rng.random((tokens, state.head_size), np.float32)
    spans = [Span(depth + n, depth + n + tokens, outputs, pages) for n in range(8)]
    steps = [Step.of([span], lambda _: rotations) for span in spans]
    ids = [np.full(tokens, token, np.int32) for token in (0, 1)]

    def results() -> Iterator[Floats]:
        launch = backend.prepare(steps[0], forward)
        for n in count(1):
            wait = launch(ids[n % len(ids)])
            launch = backend.prepare(steps[n % len(steps)], forward)
            yield wait()

    try:
        yield results()
    finally:
        backend.free_slot(0)
        for page in range(distinct):
            backend.free_page(Precision.F16, page)


def seconds(
    backend: PooledBackend[Any, Any], forward: Forward[Any, Any, Any], workload: Workload
) -> float:
    """The time of one step."""
    with stepping(backend, forward, workload) as steps:
        list(islice(steps, 2))  # These compile and record.
        start, taken, done = time.perf_counter(), 0.0, 0
        while taken < MIN_SECONDS:
            next(steps)
            taken, done = time.perf_counter() - start, done + 1
    return taken / done


def speedup(challenger: Callable[[], float], holder: Callable[[], float]) -> float:
    """They take turns, since a GPU's clock drifts."""
    samples = [(holder(), challenger()) for _ in range(_ROUNDS)]
    held, challenged = map(min, zip(*samples, strict=True))
    return float(held / challenged)


def tune(
    backend: GpuBackend, forward: Forward[Any, Any, Any], is_right: Callable[[Variant], bool]
) -> Variant:
    """Start from the backend's own variant, and take each choice that wins and is right."""

    def timed(variant: Variant, workload: Workload) -> float:
        backend.variant = variant
        return seconds(backend, forward, workload)

    best = backend.variant
    for choice in choices(backend.device.default):
        if (challenger := choice.applied(best)) == best:
            continue
        try:
            gain = speedup(*(partial(timed, v, choice.workload) for v in (challenger, best)))
        except BackendError:
            continue
        if gain >= MARGIN and is_right(challenger):
            best = challenger
    return best
