"""Checks that this GPU rounds as the CPU does, one operation at a time."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.lazy import on_stream
from bonsai_mlx.formats.matrix import Floats
from bonsai_mlx.metal.gpu import Gpu

COUNT = 4096

# In the order of probe.metal.
PROBES: dict[str, Callable[[Floats, Floats, Floats], object]] = {
    "SIMD width 32": lambda a, b, c: np.arange(COUNT) % 32,
    "addition, ties to even": lambda a, b, c: a + b,
    "a * b + c left unfused": lambda a, b, c: a * b + c,
    "fma": arithmetic.fma,
    "division": lambda a, b, c: a / b,
    "square root": lambda a, b, c: np.sqrt(np.abs(a)),
    "rint": lambda a, b, c: np.rint(a),
    "half conversions": lambda a, b, c: c.astype(np.float16),
    "exp": lambda a, b, c: arithmetic.exp(-np.abs(c)),
    "shuffled sum": lambda a, b, c: arithmetic.tree_sum(a.reshape(-1, 32)).repeat(32),
}
# The kernels are written to give the same bits even where this one fails.
ADVISORY = {"a * b + c left unfused"}


def run_probes(gpu: Gpu) -> dict[str, bool]:
    rng = np.random.default_rng(0)
    a, b, c = (rng.normal(size=(3, COUNT)) * 10).astype(np.float32)
    steps = np.arange(512, dtype=np.float32)
    a[:512], b[:512] = steps / 2 - 128, 2**23  # Ties, for rint and for addition.
    c[:512], c[512:1024] = 1 + steps / 2**11, steps / 2**25  # Ties and subnormals, for halves.
    with on_stream():
        outputs = [((len(PROBES), COUNT), mx.float32)]
        (found,) = gpu.launch("probe", [*map(mx.array, (a, b, c))], outputs, (COUNT,), COUNT=COUNT)
        rows = np.array(found)
    return {
        name: np.array_equal(row, np.asarray(expected(a, b, c)))
        for row, (name, expected) in zip(rows, PROBES.items(), strict=True)
    }
