"""The GPU that the Metal tests use: the real one on a Mac, and the emulator elsewhere."""

import platform
import sys

import mlx.core as mx
import pytest
from bonsai_mlx.metal.gpu import Gpu

REAL = mx.metal.is_available()
EMULATED = not REAL and (sys.platform, platform.machine()) == ("linux", "x86_64")

needs_gpu = pytest.mark.skipif(not (REAL or EMULATED), reason="needs Metal or x86-64 Linux")
needs_emulator = pytest.mark.skipif(not EMULATED, reason="needs the emulator, on x86-64 Linux")


def make_gpu(**settings):
    if REAL:
        return Gpu()
    from tests.emulator.device import Emulator

    return Emulator(**settings)
