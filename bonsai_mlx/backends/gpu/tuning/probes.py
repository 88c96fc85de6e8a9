"""Checks what a GPU has, and that it rounds as the CPU does, one operation at a time."""

from collections.abc import Callable

import numpy as np

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.gpu.device import Device
from bonsai_mlx.backends.gpu.geometry import make_call
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import BackendError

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
# The kernels are written to give the same bits even where these probes fail.
ADVISORY = {"a * b + c left unfused"}


def has_feature(device: Device, *, matrix: bool) -> bool:
    """Whether a GPU has SIMD-group operations, or with `matrix` a matrix unit.

    Only a virtual GPU may lack them.
    """
    call = make_call("features", (32,), 32, [((32,), "float32")], MATRIX=int(matrix))
    try:
        with device.lock, device.session():
            (found,) = device.launch(call, [device.upload(np.ones(32, np.float32))])
            return bool(np.all(device.read(found) == 32))
    except BackendError:
        return False


def run_probes(device: Device) -> dict[str, bool]:
    """Return, for each probe, whether the GPU's results equal the CPU's."""
    rng = np.random.default_rng(0)
    a, b, c = (rng.normal(size=(3, COUNT)) * 10).astype(np.float32)
    steps = np.arange(512, dtype=np.float32)
    a[:512], b[:512] = steps / 2 - 128, 2**23  # Ties, for rint and for addition.
    c[:512], c[512:1024] = 1 + steps / 2**11, steps / 2**25  # Ties and subnormals, for halves.
    call = make_call("probe", (COUNT,), 128, [((len(PROBES), COUNT), "float32")], COUNT=COUNT)
    with device.lock, device.session():
        rows = device.read(*device.launch(call, [device.upload(x) for x in (a, b, c)]))
    return {
        name: np.array_equal(row, np.asarray(expected(a, b, c)))
        for row, (name, expected) in zip(rows, PROBES.items(), strict=True)
    }
