"""Speed and memory, measured through the engine as a user meets them."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice, product

import numpy as np

from bonsai_mlx import registry
from bonsai_mlx.backends.state import Precision, pages_for
from bonsai_mlx.backends.step import Span
from bonsai_mlx.base import machine
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.reply import Reply
from bonsai_mlx.formats.quantize import detect_low_bit
from bonsai_mlx.models.architecture import Role
from bonsai_mlx.models.loading.checkpoint import Checkpoint

SHORT_PROMPT = 16
_BANDWIDTH_BYTES = 1 << 29  # The most that a test of the bandwidth reads at once.
_READS = 48
_STREAMS = (1, 2, 4, 8)  # Addresses that each thread follows at once.


@dataclass(frozen=True)
class Figure:
    """The median of repeated measurements, with the lowest and the highest."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:,.1f} ({self.low:,.1f}-{self.high:,.1f})"


class Benchmark:
    """Times requests on one engine. A `depth` is a count of tokens that are cached beforehand.

    Prompts are random and never repeat, so the prefix cache helps only where that is the point.
    """

    def __init__(self, engine: Engine, repeats: int = 3, *, sampled: bool = False) -> None:
        self._engine, self._repeats, self._random = engine, repeats, random.Random(0)
        self._options = Options(temperature=None if sampled else 0, ignore_eos=True)
        self._prefixes: dict[int, list[int]] = {0: []}
        self._memory = registry.usable(engine.network.backend.name).memory()
        if self._memory:
            self._memory.peak_bytes(reset=True)
        self._run([self._tokens(SHORT_PROMPT)], 2)

    def prefill(self, tokens: int, depth: int = 0) -> Figure:
        """Prompt tokens a second."""
        return self._repeat(
            lambda: self._run([self._prefix(depth) + self._tokens(tokens)], 1)[0].prompt_tps
        )

    def decode(self, tokens: int, depth: int = 0) -> Figure:
        """Generated tokens a second."""
        return self._repeat(
            lambda: self._run([self._prefix(depth) + self._tokens(1)], tokens + 1)[0].generation_tps
        )

    def batch(self, tokens: int, requests: int) -> Figure:
        """Generated tokens a second, summed over requests that run together."""

        def once() -> float:
            replies = self._run([self._tokens(1) for _ in range(requests)], tokens + 1)
            return sum(reply.generation_tps for reply in replies)

        return self._repeat(once)

    def first_token(self) -> Figure:
        """Milliseconds to the first token of a short prompt."""
        return self._repeat(
            lambda: 1e3 * _seconds(lambda: self._run([self._tokens(SHORT_PROMPT)], 1))
        )

    def turns(self, tokens: int) -> tuple[float, float]:
        """Milliseconds to the first token of a long prompt, and of a short turn after it."""
        prompt = self._tokens(tokens)
        first = _seconds(lambda: self._run([prompt], 1))
        second = _seconds(lambda: self._run([prompt + self._tokens(SHORT_PROMPT)], 1))
        return 1e3 * first, 1e3 * second

    def steps(self, most: int, precision: Precision) -> list[float]:
        """Milliseconds for one step of 1 to `most` tokens with all their logits, as drafts need."""
        self._engine.check_length(most, room=0)
        self._engine.core.pool.clear()  # The steps write to the first pages, which must be free.
        network, pages = self._engine.network, tuple(range(pages_for(most)))

        def once(count: int) -> float:
            span, ids = Span(0, count, count, pages, precision), self._tokens(count)
            return 1e3 * _seconds(lambda: network.run([span], ids))

        try:
            once(most)
            rounds = [[once(n) for n in range(1, most + 1)] for _ in range(self._repeats)]
        finally:
            network.acquire_store().free_all()
        return [statistics.median(samples) for samples in zip(*rounds, strict=True)]

    def peak_memory(self) -> int:
        """Peak bytes of the process, or on a GPU of the device's arrays."""
        return self._memory.peak_bytes() if self._memory else machine.peak_memory()

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._engine.tokenizer.size), k=count)

    def _prefix(self, depth: int) -> list[int]:
        if depth not in self._prefixes:
            self._prefixes[depth] = self._tokens(depth)
            self._run([self._prefixes[depth]], 1)
        return self._prefixes[depth]

    def _run(self, prompts: list[list[int]], tokens: int) -> list[Reply]:
        options = replace(self._options, max_tokens=tokens)
        for prompt in prompts:
            self._engine.check_length(len(prompt), room=tokens)
        return self._engine.all_replies([self._engine.generation(p, options) for p in prompts])

    def _repeat(self, measure: Callable[[], float]) -> Figure:
        samples = []
        for _ in range(self._repeats):
            # Earlier samples would count toward the peak memory, but a depth's prefix must stay.
            if not any(self._prefixes.values()):
                self._engine.core.pool.clear()
            samples.append(measure())
        return Figure(statistics.median(samples), min(samples), max(samples))


def bytes_per_token(checkpoint: Checkpoint) -> int:
    """Bytes that a decode step must read: the weights that it uses, and any recurrent state.

    Writing the state back is left out, since writes need not take any of the reads' bandwidth.
    """
    checkpoint = checkpoint.without_draft_layer()
    config, recurrence = checkpoint.config, checkpoint.config.state.recurrence
    table = checkpoint.tensors[config.tensor(Role.EMBEDDING).name]
    head = table if config.tied else checkpoint.tensors[config.tensor(Role.HEAD).name]
    # A step reads one row of the embedding, and the head as the loader packed it.
    stored = sum(t.qtype.size(t.weights) for t in ([table] if config.tied else [table, head]))
    packed = detect_low_bit(head.read()) if head.qtype.dense else None
    head_size = (packed.matrix.qtype if packed else head.qtype).size(head.weights)
    state = recurrence.layers * recurrence.state_floats * 4 if recurrence else 0
    return checkpoint.loaded_size() - stored + head_size + state


def bandwidth(backend: str, threads: int, size: int) -> float:
    """The most bytes a second at which the backend's processor reads `size` bytes over and over.

    This is to be a limit on decode, so it is the fastest read and not a typical one. A CPU reads
    no more than `size`, so that its caches help the read as much as they can help decode.
    """
    if memory := registry.usable(backend).memory():
        with memory.lock, memory.session():
            buffer = memory.upload(np.arange(_BANDWIDTH_BYTES // 4, dtype=np.float32))
            return _best_rate(_BANDWIDTH_BYTES, [lambda: memory.sweep(buffer)])
    return _cpu_bandwidth(threads, min(size, _BANDWIDTH_BYTES))


def _cpu_bandwidth(threads: int, size: int) -> float:
    from bonsai_mlx.backends.cpu.memory import allocate

    if not registry.cpu_tiers():
        return _best_rate(size, [np.ones(size, np.uint8).max])
    from bonsai_mlx.backends.cpu import _native

    memory = allocate(size + -size % _native.READ_UNIT, huge_pages=True)  # As the weights are.
    memory[:] = 1
    device = _native.device("scalar", threads)
    ways = product(_STREAMS, (False, True))  # Processors differ in which way is the fastest.
    return _best_rate(len(memory), [partial(_native.read, device, memory, *way) for way in ways])


def _best_rate(size: int, reads: list[Callable[[], object]]) -> float:
    """Bytes a second in the fastest of `_READS` reads, for which the ways of reading take turns."""
    return size / min(_seconds(read) for read in islice(cycle(reads), _READS))


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
