"""The `cpu` kit: the C kernels on NumPy's arrays, with a piece of the rows on each thread.

The pieces do not depend on the number of threads, and so neither does any bit of the result.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.arrays.plain import PlainKit
from bonsai_mlx.backends.arrays.protocol import Array, Item, Keys, Result, Weight
from bonsai_mlx.backends.cpu import _native
from bonsai_mlx.backends.cpu.memory import Buffer, allocate
from bonsai_mlx.backends.cpu.recorder import KINDS, OPS, Op, padded
from bonsai_mlx.backends.step import Indexes
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.matrix import Floats, Kind, Matrix
from bonsai_mlx.formats.packed import Packed, Stored

_CACHE_LINE = 64


class Panels(NamedTuple):
    kind: Kind
    rows: int
    columns: int
    buffer: Buffer
    offsets: "Panels | None" = None  # [rows, groups], to multiply each group's sum of inputs.
    group: int = 0

    def product(self, x: NDArray[Any], output: NDArray[Any]) -> Op:
        shape = {"kind": KINDS[self.kind], "rows": self.rows, "columns": self.columns}
        return _op("MATMUL", x, output, weights=self.buffer, **shape)


class NativeKit(PlainKit):
    tokens = 32  # One strip of the kernels. On Zen 4, more is no faster and spreads less evenly.

    def __init__(self, tier: str, threads: int, exact: bool = False) -> None:
        """If `exact`, a second product makes up for the rounding of activations to int8."""
        self.name = f"cpu:{tier}"
        self._tier, self._threads, self._exact = tier, threads, exact
        try:
            self._packers = _native.device(tier, threads)
        except OSError as cause:
            raise BackendError(f"The system refused: {cause}. Lower --threads.") from None

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        def in_session(item: Item) -> Result:
            with self.session():
                return work(item)

        pool = ThreadPoolExecutor(self._threads)
        try:
            return list(pool.map(in_session, items))
        finally:
            pool.shutdown(cancel_futures=True)

    def matrix(self, stored: Stored) -> Weight:
        if not isinstance(stored, Packed):
            return _pack(self._packers, stored, lambda size: allocate(size, huge_pages=True))
        matrix, offsets = stored.centered()
        rest = None if offsets is None else self.matrix(Matrix.dense(offsets))
        return self.matrix(matrix)._replace(offsets=rest, group=stored.group)

    def linear(self, x: Floats, weight: Panels) -> Array:
        if weight.kind is Kind.INT4:  # In the order that `Packed.centered` leaves its columns.
            x = x.reshape(-1, 16, 2).swapaxes(1, 2).reshape(x.shape)
        if self._exact and not weight.kind.dense:
            values, scales = arithmetic.quantize(x)
            coarse = (values * scales[..., None]).reshape(x.shape)
            result = self._product(coarse, weight) + self._product(x - coarse, weight)
        else:
            result = self._product(x, weight)
        if weight.offsets:
            sums = np.einsum("tgi->tg", x.reshape(len(x), -1, weight.group))
            result += self._product(sums, weight.offsets)
        return result

    def swiglu(self, x: Floats, gate_up: Panels) -> Array:
        width = gate_up.rows // 2
        both, result = _widened(self.linear(x, gate_up)), _rows(len(x), width)
        self._run([_op("SWIGLU", both, result, columns=width)], len(x))
        return result[:, :width]

    def keys(self, pieces: Sequence[tuple[Floats, Floats]]) -> Keys:
        def of_head(head: int) -> tuple[Panels, Panels]:
            k, v = (np.concatenate([pair[side][:, head] for pair in pieces]) for side in (0, 1))
            device = _native.device(self._tier, 1)
            return _pack(device, Matrix.dense(k), _bytes), _pack(device, Matrix.dense(v.T), _bytes)

        return self.each(of_head, range(pieces[0][0].shape[1]))

    def attend(self, queries: Floats, keys: Keys, visible: Indexes | None = None) -> Array:
        (tokens, heads, size), count = queries.shape, keys[0][0].rows
        by_head = _widened(queries.swapaxes(0, 1) * size**-0.5)
        scores, results = _rows(tokens, count), _rows(heads * tokens, size).reshape(by_head.shape)
        ops = []
        for head in range(heads):
            k, v = keys[head * len(keys) // heads]
            ops.append(k.product(by_head[head], scores))
            ops.append(_op("SOFTMAX", scores, scores, extra=visible, columns=count))
            ops.append(v.product(scores, results[head]))
        self._run(ops, tokens)
        return results[..., :size].swapaxes(0, 1).reshape(tokens, -1)

    def _product(self, x: Floats, weight: Panels) -> Floats:
        x, result = _widened(x), _rows(len(x), weight.rows)
        if weight.kind.dense:
            ops = [weight.product(x, result)]
        else:
            runs = len(x) * math.ceil(weight.columns / arithmetic.RUN)
            groups = _bytes(runs * _native.QUANTIZED_RUN_BYTES)
            quantize = _op("QUANTIZE", x, groups, kind=KINDS[weight.kind], columns=weight.columns)
            ops = [quantize, weight.product(groups, result)]
        self._run(ops, len(x))
        return result[:, : weight.rows]

    def _run(self, ops: list[Op], tokens: int) -> None:
        """On the calling thread. These ops read nothing of the step but its length."""
        device, program = _native.device(self._tier, 1), _native.program(tuple(ops), tokens)
        zeros = np.zeros(tokens, np.int32)
        _native.run(device, program, zeros, zeros, zeros, zeros, zeros, (zeros,))


def _op(name: str, x: NDArray[Any], output: NDArray[Any], **fields: Any) -> Op:
    return Op(OPS[name], output, x, **fields)


def _pack(device: "_native.Device", matrix: Matrix, take: Callable[[int], Buffer]) -> Panels:
    kind = matrix.kind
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
