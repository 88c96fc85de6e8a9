"""Matrices in the kernels' layouts, which gemv.metal and dense.metal describe."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.formats.matrix import Kind, Matrix

ROW_MULTIPLE = 128  # Whole threadgroups of every tile size, so that only stores need a guard.
DENSE_KINDS = {Kind.F16: 0, Kind.BF16: 1, Kind.F32: 2}


@dataclass(frozen=True, eq=False)
class Weights:
    kind: Kind
    rows: int
    columns: int
    arrays: tuple[mx.array, ...]  # Signs and scales, or a dense matrix's words.


def upload(matrix: Matrix) -> Weights:
    if matrix.kind.dense:
        arrays = [_tiled(matrix.data, 32).view(np.uint16)]
    else:
        words = np.concatenate([_sign_words(chunk) for chunk in matrix.chunks()])
        arrays = [_tiled(words, 16), _tiled(matrix.scales, 16)]
    return Weights(matrix.kind, matrix.rows, matrix.columns, tuple(map(mx.array, arrays)))


def _tiled(values: NDArray[Any], height: int) -> NDArray[Any]:
    """[rows, n] becomes [tiles, n, height]."""
    if spare := -len(values) % ROW_MULTIPLE:
        values = np.pad(values, ((0, spare), (0, 0)))
    return np.ascontiguousarray(values.reshape(-1, height, values.shape[1]).swapaxes(1, 2))


def _sign_words(matrix: Matrix) -> NDArray[np.uint32]:
    """For each row and each 32 columns: their signs, or their nonzero and negative masks."""
    if matrix.kind is Kind.BINARY:
        return np.ascontiguousarray(matrix.data).view(np.uint32).reshape(matrix.rows, -1)
    codes = np.ascontiguousarray(matrix.data).view(np.uint64).reshape(matrix.rows, -1)
    nonzero = _even_bits(~codes)  # Codes 0 and 2.
    negative = nonzero & _even_bits(~codes >> np.uint64(1))
    return np.stack([nonzero, negative], axis=-1).reshape(matrix.rows, -1)


def _even_bits(words: NDArray[np.uint64]) -> NDArray[np.uint32]:
    words = words & np.uint64(0x5555_5555_5555_5555)
    for shift in (1, 2, 4, 8, 16):
        words |= words >> shift
        words &= (2**64 - 1) // (2 ** (2 * shift) + 1)  # 0x3333..., 0x0F0F..., and so on
    return words.astype(np.uint32)
