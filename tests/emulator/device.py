"""A Metal device whose kernels run at once, on the CPU, under checks."""

import re
from collections import deque

import mlx.core as mx
import numpy as np

from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.metal import KERNELS
from bonsai_mlx.metal.device import MetalDevice
from tests.emulator.counters import counted
from tests.emulator.entries import metal_kernel
from tests.emulator.generated import KernelFault, export
from tests.emulator.guards import guarded_bytes
from tests.emulator.kernel import Units


class Emulator(MetalDevice):
    """A Metal device that compiles each launch's source for the CPU, and runs it at once.

    With `thorough`, each launch runs twice: in opposite orders, and on different garbage. With
    `tensor`, the device has an M5's tensor unit. `faults` are the fields of Units. With COUNTING
    among the compiler's `flags`, `counts` says what each launch did.
    """

    name, lazy, virtual = "Emulator", False, True

    def __init__(
        self, *, tensor=False, thorough=True, flush_to_zero=True, flags=(), edit=None, **faults
    ):
        super().__init__(KERNELS)
        self.thorough, self.flush_to_zero, self.flags = thorough, flush_to_zero, flags
        self.default, self.units = Variant(tensor=tensor), Units(**faults)
        self.counts = deque(maxlen=1000)
        self.edit = edit or (lambda source: source)  # For planting faults.

    def record(self, run):
        return run  # MLX cannot trace kernels that run at once.

    def scatter(self, pool, places, words):
        np.asarray(pool)[np.asarray(places)] = np.asarray(words)  # In place, as on Metal.
        return pool

    def create(self, **definition):
        real = mx.fast.metal_kernel(**definition)

        def call(inputs, **launch):
            source = self.edit(export(real, inputs, launch))
            results = self._run(definition, source, inputs, launch, backwards=False)
            if self.thorough:
                again = self._run(definition, source, inputs, launch, backwards=True)
                for first, second in zip(results, again, strict=True):
                    _compare(definition["name"], first, second)
            shapes, dtypes = launch["output_shapes"], launch["output_dtypes"]
            arrays = [
                mx.array(r).view(t).reshape(s)
                for r, s, t in zip(results, shapes, dtypes, strict=True)
            ]
            mx.eval(arrays)
            return arrays

        return call

    def _run(self, definition, source, inputs, launch, backwards):
        name, grid, (threads, *others) = definition["name"], launch["grid"], launch["threadgroup"]
        if others != [1, 1] or threads % 32 or threads > 256 or grid[0] % threads or min(grid) < 1:
            raise KernelFault(f"{name} has the grid {grid} in threadgroups of {threads}")
        arrays = dict(zip(definition["input_names"], map(np.asarray, inputs), strict=True))
        if not all(array.flags.c_contiguous for array in arrays.values()):
            raise KernelFault(f"{name} has a strided input, which MLX would copy")
        arrays |= {f"{key}_shape": np.int32(array.shape) for key, array in arrays.items()}
        for key, shape, dtype in zip(
            definition["output_names"],
            launch["output_shapes"],
            launch["output_dtypes"],
            strict=True,
        ):
            arrays[key] = np.full(
                int(np.prod(shape)) * dtype.size, 0 if backwards else 255, np.uint8
            )
        used = {key: arrays[key] for key in re.findall(r" (\w+) \[\[buffer", source)}
        if self.thorough:
            used = {key: _guarded(array, at_start=backwards) for key, array in used.items()}
        else:  # Metal aligns its buffers, and MLX's CPU back end does not.
            used = {key: a.copy() if a.ctypes.data % 16 else a for key, a in used.items()}

        kernel = metal_kernel(source, self.flags)
        if (size := kernel.threadgroup_bytes) > 32768:
            raise KernelFault(f"{name} takes {size} bytes of threadgroup memory")
        loaded = {key: used[key] for key in definition["input_names"] if used[key].ndim}
        with counted(name.removeprefix("bonsai_"), loaded, self.counts):
            addresses = [array.ctypes.data for array in used.values()]
            settings = backwards, self.flush_to_zero, self.units
            fault = kernel.run(addresses, grid, threads, *settings)
        if fault:
            raise KernelFault(f"{name} {fault}")
        return [used[key] for key in definition["output_names"]]


def _guarded(array, at_start):
    placed = guarded_bytes(array.nbytes + -array.nbytes % 16, at_start)[: array.nbytes]  # Aligned.
    placed[:] = array.reshape(-1).view(np.uint8)
    return placed


def _compare(name, first, second):
    differing = first != second
    if differing.any():
        unwritten = np.all(first[differing] == 255) and not second[differing].any()
        raise KernelFault(f"{name} {'left output unwritten' if unwritten else 'has a race'}")
