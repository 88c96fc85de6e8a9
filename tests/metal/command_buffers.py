"""Counts a step's command buffers by MLX's rule, on arrays that have a shape and no memory.

The rule is from MLX's backend/metal/device.cpp and eval.cpp. After each launch, the command buffer
is committed if it has more than `most_launches` of them, or if the distinct arrays bound to it have
more than `most_mi` Mi elements. The end of an `eval` or an `async_eval` commits it too.
"""

import math
import threading
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from bonsai_mlx.backends.gpu.backend import GpuBackend
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.gpu.weights import GpuWeights
from bonsai_mlx.backends.lazy import STEP_LIMITS
from bonsai_mlx.backends.state import Precision, pages_for
from bonsai_mlx.backends.step import Step


@dataclass(eq=False)
class Array:
    shape: tuple
    ready_after: int = 0  # How many of the launches must have run.


class Counter:
    """A device whose launches wait for `start`. `buffers` has each command buffer's kernels."""

    lazy, lock, session = False, threading.RLock(), nullcontext
    default, step_limits = Variant(replay=False), STEP_LIMITS

    def __init__(self, most_mi, most_launches=40):
        self.buffers, self._launches, self._run = [], [], 0
        self._most_mi, self._most_launches = most_mi, most_launches

    def upload(self, values):
        return Array(values.shape)

    def take(self, buffer, rows, width):
        shape = (rows.shape[0] * width // math.prod(buffer.shape[1:]), *buffer.shape[1:])
        return self._record("take", [buffer, rows], [Array(shape)])[0]

    def copy(self, buffer, into=None):
        return buffer

    def scatter(self, pool, indexes, words):
        return self._record("scatter", [indexes, words], [pool])[0]

    def launch(self, call, inputs):
        outputs = [Array(shape) for shape, _ in call.outputs]
        return self._record(call.instance.kernel, inputs, outputs)

    def start(self, *arrays):
        stop, kernels, bound = max(array.ready_after for array in arrays), [], set()
        while self._run < stop:
            kernel, used = self._launches[self._run]
            self._run += 1
            kernels.append(kernel)
            bound.update(used)
            elements = sum(math.prod(array.shape) for array in bound)
            full = len(kernels) > self._most_launches or elements >> 20 > self._most_mi
            if full or self._run == stop:
                self.buffers.append(kernels)
                kernels, bound = [], set()

    def run_in_stages(self, stages):
        for stage in stages:
            self.start(*stage)

    def settle(self, arrays):
        self.start(*arrays)

    def read(self, array):
        self.start(array)
        return np.zeros((1, 1))

    def drain(self):
        pass

    def _record(self, kernel, inputs, outputs):
        self._launches.append((kernel, [*inputs, *outputs]))
        for output in outputs:
            output.ready_after = len(self._launches)
        return outputs


class ShapeLoader:
    def __init__(self, config, qtype):
        self._shapes, self._qtype = {spec.name: spec.shape for spec in config.tensors()}, qtype

    def vector(self, name):
        return Array(self._shapes[name])

    def floats(self, name):
        return np.ones(self._shapes[name], np.float32)

    def constant(self, values):
        return Array(values.shape)

    def matrix(self, *names):
        qtype, columns = self._qtype, self._shapes[names[0]][1]
        rows = sum(self._shapes[name][0] for name in names)
        words, scales = (
            Array((rows, columns * qtype.bits // 32)),
            Array((rows, columns // qtype.group)),
        )
        return GpuWeights(qtype, rows, columns, words, scales, Array(()), None)


def command_buffers(config, qtype, spans, pool_tokens, most_mi):
    """The kernels in each command buffer of one step, with a pool of this size."""
    device = Counter(most_mi)
    backend = GpuBackend("metal", config.state, device, 2**40)
    model = config.load(ShapeLoader(config, qtype))
    backend.pools.page_numbers(Precision.F16, range(pages_for(pool_tokens)))
    device.buffers.clear()
    step = Step.of(spans, lambda at: np.zeros((len(at), config.rope_dims), np.float32))
    backend.prepare(step, model.forward)(np.zeros(len(step.positions), np.int32))()
    return device.buffers
