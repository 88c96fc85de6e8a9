"""Times the variants of each kernel on this GPU. They all give the same bits."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace

import mlx.core as mx
import numpy as np

from bonsai_mlx.backends.lazy import on_stream
from bonsai_mlx.backends.step import Span, Step, page_bytes, pages_for
from bonsai_mlx.formats.catalog import SHAPES
from bonsai_mlx.formats.matrix import Kind
from bonsai_mlx.formats.synthetic import random_matrix
from bonsai_mlx.metal.gpu import Gpu
from bonsai_mlx.metal.ops import MetalOps, Variant
from bonsai_mlx.metal.weights import upload

# For each kernel, the settings of a Variant that are worth a try.
CHOICES: dict[str, list[dict[str, int]]] = {
    "gemv": [{"popcount": form, "gemv_tiles": n} for form in (True, False) for n in (1, 2, 4)],
    "gemm": [
        {"gemm_down": down, "gemm_across": across} for down, across in ((4, 2), (2, 2), (2, 4))
    ],
    "attend_prefill": [{"prefill_queries": count} for count in (4, 8)],
}
_PREFILL = ("gemm", "attend_prefill")


def varied(variant: Variant, choice: dict[str, int]) -> Variant:
    return replace(variant, **choice)  # type: ignore[arg-type]


class Stopwatch:
    """Times single kernels at the widths of the 1.7B model."""

    def __init__(self, gpu: Gpu, kind: Kind) -> None:
        self._gpu = gpu
        self._config = config = replace(SHAPES["1.7b"], layers=1)
        self._tokens, self._repeats = (128, 24) if gpu.lazy else (9, 1)  # An emulator is slow.
        rows = 2 * config.feed_forward if gpu.lazy else 128
        with on_stream():
            self._weights = upload(
                random_matrix(kind, rows, config.hidden, np.random.default_rng(0))
            )

    def seconds(self, kernel: str, variant: Variant) -> float:
        """The best time for one call of the operation that `kernel` is the heart of."""
        with on_stream():
            call = self._call(kernel, variant)
            repeats = min(self._repeats, 2) if kernel in _PREFILL else self._repeats
            mx.eval(call())  # Compiles it.
            return min(_timed([call() for _ in range(repeats)]) for _ in range(3)) / repeats

    def _call(self, kernel: str, variant: Variant) -> Callable[[], mx.array]:
        c, tokens = self._config, self._tokens if kernel in _PREFILL else 1
        stop = 4 * self._tokens
        span = Span(stop - tokens, stop, tokens, tuple(range(pages_for(stop))))
        step = Step.of([span], lambda positions: np.ones((len(positions), c.head_dim), np.float32))
        pools = [mx.zeros(len(span.pages) * page_bytes(c) // 2, mx.uint16)]
        ops = MetalOps(self._gpu, variant, c, step, mx.zeros(8 * tokens, mx.int32), pools)
        x, gain = mx.ones((tokens, c.hidden)), mx.ones(c.hidden)
        qkv = mx.ones((tokens, (c.heads + 2 * c.kv_heads) * c.head_dim))
        normed = ops.rms_norm(x, gain)
        if kernel.startswith("attend"):
            return lambda: ops.attend(qkv, 0, None).groups
        if kernel == "norm":
            return lambda: ops.rms_norm(x, gain).groups
        if kernel == "embed":  # So little work that it shows the cost of a launch.
            return lambda: ops.embed(self._weights)
        return lambda: ops.linear(normed, self._weights)


def _timed(graph: Iterable[mx.array]) -> float:
    start = time.perf_counter()
    mx.eval(graph)
    return time.perf_counter() - start


def tune(gpu: Gpu, kind: Kind, variant: Variant) -> Variant:
    stopwatch = Stopwatch(gpu, kind)
    for kernel, choices in CHOICES.items():
        if kernel != "gemm" or variant.gemm_down:
            times = {v: stopwatch.seconds(kernel, v) for v in (varied(variant, c) for c in choices)}
            variant = min(times, key=times.__getitem__)
    return variant
