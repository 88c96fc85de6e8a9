"""Array ops on the CPU: C kernels on NumPy's arrays, a piece of the rows on each thread.

The pieces do not depend on the number of threads, and so neither does any bit of the result.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.arrays.protocol import Array, Item, Keys, Result, Weight
from bonsai_mlx.backends.arrays.reference import ReferenceArrayOps
from bonsai_mlx.backends.cpu import _native
from bonsai_mlx.backends.cpu.backend import pack, start_device
from bonsai_mlx.backends.cpu.memory import Buffer, allocate
from bonsai_mlx.backends.cpu.recorder import (
    OPS,
    QTYPES,
    Op,
    Panels,
    matrix_fields,
    padded,
    quantized_bytes,
)
from bonsai_mlx.backends.step import Indexes
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.affine import AffineMatrix, StoredMatrix
from bonsai_mlx.formats.matrix import Matrix, QuantType

_CACHE_LINE = 64


class CpuArrayWeights(NamedTuple):
    """A matrix as panels. An affine matrix's biases are split off as `offsets`."""

    panels: Panels
    offsets: Panels | None = None  # [rows, groups], to multiply each group's sum of inputs.
    group: int = 0

    @property
    def rows(self) -> int:
        return self.panels.rows


class CpuArrayOps(ReferenceArrayOps):
    """Runs products and attention in C, and inherits the rest from NumPy's ops."""

    tokens = 64  # On AMX, 32 is a tenth slower. 128 gains little, and spreads less evenly.

    def __init__(self, tier: str, threads: int, exact: bool = False) -> None:
        """If `exact`, a second product makes up for the rounding of activations to int8."""
        self.name = f"cpu:{tier}"
        self._tier, self._threads, self._exact = tier, threads, exact
        self._packers = start_device(tier, threads)

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        def in_session(item: Item) -> Result:
            with self.session():
                return work(item)

        pool = ThreadPoolExecutor(self._threads)
        try:
            return list(pool.map(in_session, items))
        finally:
            pool.shutdown(cancel_futures=True)

    def matrix(self, stored: StoredMatrix) -> Weight:
        weights = partial(_panels, self._packers, take=partial(allocate, huge_pages=True))
        if not isinstance(stored, AffineMatrix):
            return CpuArrayWeights(weights(stored))
        matrix, offsets = stored.centered()
        rest = None if offsets is None else weights(Matrix.dense(offsets))
        return CpuArrayWeights(weights(matrix), rest, stored.group)

    def linear(self, x: Floats, weight: CpuArrayWeights) -> Array:
        product, panels = self._product, weight.panels
        if panels.qtype is QuantType.INT4:  # `AffineMatrix.centered` reordered its columns.
            x = x.reshape(-1, 16, 2).swapaxes(1, 2).reshape(x.shape)
        if self._exact and not panels.qtype.dense:
            values, scales = arithmetic.quantize(x)
            coarse = (values * scales[..., None]).reshape(x.shape)
            result = product(coarse, panels) + product(x - coarse, panels)
        else:
            result = product(x, panels)
        if weight.offsets:
            sums = np.einsum("tgi->tg", x.reshape(len(x), -1, weight.group))
            result += product(sums, weight.offsets)
        return result

    def swiglu(self, x: Floats, gate_up: CpuArrayWeights) -> Array:
        both, width = _widened(self.linear(x, gate_up)), gate_up.rows // 2
        result = _rows(len(x), width)
        self._run([Op(OPS["SWIGLU"], result, both, columns=width)], len(x))
        return result[:, :width]

    def keys(self, pieces: Sequence[tuple[Floats, Floats]]) -> Keys:
        """Pack each head's keys, and its transposed values, as dense matrices."""

        def of_head(head: int) -> tuple[Panels, Panels]:
            k, v = (np.concatenate([pair[side][:, head] for pair in pieces]) for side in (0, 1))
            packed = partial(_panels, _native.device(self._tier, 1), take=_scratch)
            return packed(Matrix.dense(k)), packed(Matrix.dense(v.T))

        return self.each(of_head, range(pieces[0][0].shape[1]))

    def attend(self, queries: Floats, keys: Keys, visible: Indexes | None = None) -> Array:
        (tokens, heads, size), length = queries.shape, keys[0][0].rows
        scaled, scores = _widened(queries.swapaxes(0, 1) * size**-0.5), _rows(tokens, length)
        results = _rows(heads * tokens, size).reshape(scaled.shape)
        softmax = Op(OPS["SOFTMAX"], scores, scores, extra=visible, columns=length)
        ops = []
        for head in range(heads):
            k, v = keys[head * len(keys) // heads]
            ops += [_matmul(scaled[head], k, scores), softmax, _matmul(scores, v, results[head])]
        self._run(ops, tokens)
        return results[..., :size].swapaxes(0, 1).reshape(tokens, -1)

    def _product(self, x: Floats, weight: Panels) -> Floats:
        x, result = _widened(x), _rows(len(x), weight.rows)
        if weight.qtype.dense:
            ops = [_matmul(x, weight, result)]
        else:
            groups = _scratch(quantized_bytes(len(x), weight.columns))
            quantize = Op(
                OPS["QUANTIZE"], groups, x, qtype=QTYPES[weight.qtype], columns=weight.columns
            )
            ops = [quantize, _matmul(groups, weight, result)]
        self._run(ops, len(x))
        return result[:, : weight.rows]

    def _run(self, ops: list[Op], tokens: int) -> None:
        """Run ops on the calling thread. They read nothing of the step but its length."""
        device, program = _native.device(self._tier, 1), _native.program(tuple(ops), tokens)
        zeros = np.zeros(tokens, np.int32)
        _native.run(device, program, zeros, zeros, zeros, zeros, zeros, (zeros,))


def _matmul(x: NDArray[Any], weight: Panels, output: NDArray[Any]) -> Op:
    return Op(OPS["MATMUL"], output, x, **matrix_fields(weight))


def _panels(device: "_native.Device", matrix: Matrix, take: Callable[[int], Buffer]) -> Panels:
    """Pack a matrix into memory that comes from `take`."""
    if matrix.qtype.dense and matrix.columns != padded(matrix.columns):
        matrix = Matrix.dense(_widened(matrix.data))
    buffer = take(matrix.qtype.size(padded(matrix.rows) * matrix.columns))
    pack(device, matrix, buffer)
    return Panels(matrix.qtype, matrix.rows, matrix.columns, buffer)


def _scratch(size: int) -> Buffer:
    """Return bytes that start on a cache line. Unlike a new mapping, the heap is soon reused."""
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size]


def _rows(count: int, width: int) -> NDArray[Any]:
    """Return room for an op's result, whose rows are padded to whole panels."""
    return _scratch(4 * count * padded(width)).view(np.float32).reshape(count, -1)


def _widened(x: NDArray[Any]) -> NDArray[Any]:
    """Rows as the kernels take them: contiguous, and filled up to whole panels with zeros."""
    if missing := padded(x.shape[-1]) - x.shape[-1]:
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
    return np.ascontiguousarray(x)
