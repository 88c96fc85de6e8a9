"""A kernel, compiled for this processor and ready to run."""

import ctypes
import math
import time
from typing import NamedTuple

from tests.emulator.compiler import OPTIMIZED, compiled, runtime

_OPTIMIZING_SECONDS = 0.15  # About what it takes.
_FAULTS = {
    1: "has a divergent SIMD operation",
    2: "has a divergent barrier",
    3: "overran a buffer",
    4: "trapped: an index, shift, alignment or conversion is out of range",
}
_BOUNDS = """extern "C" __attribute__((weak)) char __start_shared[], __stop_shared[];
    extern "C" { char *bounds[] = {__start_shared, __stop_shared}; }"""


class Units(NamedTuple):
    """How the matrix unit and the tensor unit behave. Tests plant faults here."""

    matrix_bits: int = 24  # That the matrix unit's sums keep.
    tensor_lane_swap: int = 0  # Flips these bits of each column in the tensor unit's result.


SOUND_UNITS = Units()


class Kernel:
    """A kernel built for the CPU. Most launches are tiny, so it is optimized only if that pays."""

    def __init__(self, text, flags, check=lambda: None):
        self._text, self._flags = text + _BOUNDS, flags
        self._library = compiled(self._text, flags, check)
        self._patience = math.inf if OPTIMIZED in flags else _OPTIMIZING_SECONDS

    @property
    def threadgroup_bytes(self):
        start, stop = self._threadgroup_memory()
        return stop - start

    def run(self, arguments, grid, threads, backwards, flush_to_zero=False, units=SOUND_UNITS):
        """Return what went wrong, if anything did."""

        def launch(first, last):
            start, stop = self._threadgroup_memory()
            return runtime().launch(
                self._library.entry,
                (ctypes.c_void_p * len(arguments))(*arguments),
                (ctypes.c_uint32 * 3)(*grid),
                threads,
                first,
                last,
                ctypes.c_void_p(start),
                ctypes.c_size_t(stop - start),
                backwards,
                flush_to_zero,
            )

        ctypes.c_int.in_dll(runtime(), "matrix_mask").value = -1 << 24 - units.matrix_bits
        ctypes.c_int.in_dll(runtime(), "tensor_lane_swap").value = units.tensor_lane_swap
        threadgroups, began = math.prod(grid) // threads, time.thread_time()
        status = launch(0, 1)
        self._patience -= (time.thread_time() - began) * threadgroups
        if self._patience < 0:
            self._library = compiled(self._text, (*self._flags, OPTIMIZED))
            self._patience = math.inf
        return _FAULTS.get(status or launch(1, threadgroups))

    def _threadgroup_memory(self):
        return [address or 0 for address in (ctypes.c_void_p * 2).in_dll(self._library, "bounds")]
