"""The GPU that the Metal tests use: the real one on a Mac, and the emulator elsewhere."""

import platform
import sys

import mlx.core as mx
import pytest

from bonsai_mlx.formats.matrix import Kind
from bonsai_mlx.metal import first_use
from bonsai_mlx.metal.gpu import Gpu
from bonsai_mlx.metal.ops import Variant

REAL = mx.metal.is_available()
EMULATED = not REAL and (sys.platform, platform.machine()) == ("linux", "x86_64")


def _is_usable():
    """A virtual Mac's GPU may lack the SIMD operations. On any other, a failure is a failure."""
    if REAL and "Paravirtual" in Gpu().name():
        return not first_use.check(Gpu(), Kind.BINARY, Variant())
    return REAL or EMULATED


needs_gpu = pytest.mark.skipif(not _is_usable(), reason="needs a whole Metal GPU, or x86-64 Linux")
needs_emulator = pytest.mark.skipif(not EMULATED, reason="needs the emulator, on x86-64 Linux")


def make_gpu(**settings):
    if REAL:
        return Gpu()
    from tests.emulator.device import Emulator

    return Emulator(**settings)
