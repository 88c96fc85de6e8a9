"""The GPU that the Metal tests use: the real one on a Mac, and the emulator elsewhere."""

import platform
import subprocess
import sys
from dataclasses import replace

import mlx.core as mx
import pytest

from bonsai_mlx import registry
from bonsai_mlx.backends.gpu.backend import GpuBackend
from bonsai_mlx.backends.gpu.tuning.probes import has_feature
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.metal import KERNELS
from bonsai_mlx.metal.device import MetalDevice
from tests.checkpoints import ROOT

_METAL = registry.BACKENDS["metal"]
REAL = not _METAL.why_not()  # As for `doctor` and `verify`, only missing hardware is a reason.
EMULATED = not REAL and (sys.platform, platform.machine()) == ("linux", "x86_64")

needs_gpu = pytest.mark.skipif(not (REAL or EMULATED), reason="needs Metal, or x86-64 Linux")
needs_emulator = pytest.mark.skipif(not EMULATED, reason="needs the emulator, on x86-64 Linux")

_NO_MATRIX_UNIT = REAL and _METAL.device.virtual and not has_feature(_METAL.device, matrix=True)
DEFAULT = Variant(gemm=not _NO_MATRIX_UNIT)
VARIANTS = {
    "default": DEFAULT,
    "wide": replace(DEFAULT, gemv_rows=64, gemv_tokens=4, gemm_tokens=64, early_start=False),
    "plain": replace(
        DEFAULT,
        popcount=False,
        paired=False,
        attention_units=False,
        heads_together=1,
        prefill_queries=4,
    ),
    "no gemm": replace(DEFAULT, gemm=False, gemv_rows=16, gemv_tokens=16),
}
needs_tensor_unit = pytest.mark.skipif(
    not (_METAL.device.default.tensor if REAL else EMULATED), reason="needs an M5, or the emulator"
)


def make_device(**settings):
    if REAL:
        return _METAL.device
    from tests.emulator.device import Emulator

    return Emulator(**settings)


def gpu_backend(config, device=None, variant=DEFAULT, kv_limit=sys.maxsize):
    backend = GpuBackend("metal", config.state, device or make_device(thorough=False), kv_limit)
    backend.variant = variant
    return backend


def emulated_command(*arguments):
    command = [sys.executable, "-m", "tests.emulator", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class StandIn(MetalDevice):
    """Lazy kernels made of MLX's own operations. Each output is a checksum of the inputs."""

    name, virtual = "Stand-in", False

    def __init__(self):
        super().__init__(KERNELS)
        self.launches = 0

    def launch(self, call, inputs):
        self.launches += 1
        parts = [x.reshape(-1)[:4096].view(mx.uint8) for x in inputs]
        checksum = mx.concatenate(parts).sum(keepdims=True) % 251
        outputs = [mx.full(shape, checksum, getattr(mx, dtype)) for shape, dtype in call.outputs]
        return mx.depends(outputs, outputs)  # A kernel makes all of them, or none.
