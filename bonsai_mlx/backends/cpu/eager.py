"""The C kernels, run at once on NumPy's arrays, for models that keep no pages."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.arithmetic import RUN
from bonsai_mlx.backends.cpu import _native
from bonsai_mlx.backends.cpu.memory import Buffer, allocate
from bonsai_mlx.backends.cpu.recorder import KINDS, OPS, Op, Panels, padded
from bonsai_mlx.backends.step import Indexes
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.matrix import Matrix

_CACHE_LINE = 64


class Kernels:
    """Only `weights` uses `threads`. The rest run on the caller's, and many may at once."""

    def __init__(self, tier: str, threads: int) -> None:
        self._tier = tier
        try:
            self._packers = _native.device(tier, threads)
        except OSError as cause:
            raise BackendError(f"The system refused: {cause}. Lower --threads.") from None

    def weights(self, matrix: Matrix) -> Panels:
        return _pack(self._packers, matrix, lambda size: allocate(size, huge_pages=True))

    def head(self, keys: Floats, values: Floats) -> tuple[Panels, Panels]:
        """Lay out one head's [tokens, size] for `attend`."""
        device = _native.device(self._tier, 1)
        k, v = (_pack(device, Matrix.dense(x), _bytes) for x in (keys, values.T))
        return k, v

    def product(self, x: Floats, weight: Panels) -> Floats:
        x, result = _widened(x), _rows(len(x), weight.rows)
        if weight.qtype.dense:
            ops = [_matmul(x, weight, result)]
        else:
            groups = _bytes(len(x) * math.ceil(weight.columns / RUN) * _native.QUANTIZED_RUN_BYTES)
            quantize = _op("QUANTIZE", x, groups, kind=KINDS[weight.qtype], columns=weight.columns)
            ops = [quantize, _matmul(groups, weight, result)]
        self._run(ops, len(x))
        return result[:, : weight.rows]

    def swiglu(self, both: Floats) -> Floats:
        """silu of the left half, times the right."""
        tokens, width = len(both), both.shape[1] // 2
        result = _rows(tokens, width)
        self._run([_op("SWIGLU", _widened(both), result, columns=width)], tokens)
        return result[:, :width]

    def attend(
        self, queries: Floats, heads: Sequence[tuple[Panels, Panels]], visible: Indexes | None
    ) -> Floats:
        """Scaled queries are [heads, tokens, size], as is the result."""
        (_, tokens, size), count = queries.shape, heads[0][0].rows
        queries, scores = _widened(queries), _rows(tokens, count)
        results = _rows(len(heads) * tokens, size).reshape(queries.shape)
        ops = []
        for query, (keys, values), result in zip(queries, heads, results, strict=True):
            ops.append(_matmul(query, keys, scores))
            ops.append(_op("SOFTMAX", scores, scores, extra=visible, columns=count))
            ops.append(_matmul(scores, values, result))
        self._run(ops, tokens)
        return results[..., :size]

    def _run(self, ops: list[Op], tokens: int) -> None:
        """These ops read nothing of the step but its length."""
        device, program = _native.device(self._tier, 1), _native.program(tuple(ops), tokens)
        zeros = np.zeros(tokens, np.int32)
        _native.run(device, program, zeros, zeros, zeros, zeros, zeros, (zeros,))


def _op(name: str, x: NDArray[Any], output: NDArray[Any], **fields: Any) -> Op:
    return Op(OPS[name], output, x, **fields)


def _matmul(x: NDArray[Any], weight: Panels, output: NDArray[Any]) -> Op:
    shape = {"kind": KINDS[weight.qtype], "rows": weight.rows, "columns": weight.columns}
    return _op("MATMUL", x, output, weights=weight.buffer, **shape)


def _pack(device: "_native.Device", matrix: Matrix, take: Callable[[int], Buffer]) -> Panels:
    kind = matrix.qtype
    if kind.dense and matrix.columns != padded(matrix.columns):
        matrix = Matrix.dense(_widened(matrix.data))
    buffer = take(kind.size(padded(matrix.rows) * matrix.columns))
    codes = matrix.data[..., None].view(np.uint8) if kind.dense else matrix.data
    _native.pack(device, KINDS[kind], codes, matrix.scales[..., None].view(np.uint8), buffer)
    return Panels(kind, matrix.rows, matrix.columns, buffer)


def _bytes(size: int) -> Buffer:
    """Scratch that starts on a cache line. Unlike a new mapping, it is soon used again."""
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size]


def _rows(count: int, width: int) -> Floats:
    return _bytes(4 * count * padded(width)).view(np.float32).reshape(count, -1)


def _widened(x: NDArray[Any]) -> NDArray[Any]:
    """Rows as the kernels take them: contiguous, and filled up to whole panels with zeros."""
    if missing := padded(x.shape[-1]) - x.shape[-1]:
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
    return np.ascontiguousarray(x)
