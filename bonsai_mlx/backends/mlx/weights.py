"""Matrices in the layouts that MLX multiplies, and their products."""

from functools import cache
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from bonsai_mlx.backends.gpu.weights import plain_words
from bonsai_mlx.backends.lazy import MlxMemory
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, QuantType


class Affine(NamedTuple):
    """A packed matrix, in which weight = scale * code + bias."""

    codes: mx.array
    scales: mx.array
    biases: mx.array
    group_size: int
    bits: int

    @property
    def dtype(self) -> mx.Dtype:
        return self.scales.dtype


class MlxWeights(NamedTuple):
    matrix: Affine | mx.array
    signs: mx.array | None = None  # Of the Hadamard rotation, if the matrix has one.
    block: int = 0


def stored_qtype(qtype: QuantType, half: bool) -> QuantType:
    """The quant type in which MLX holds weights: 1-bit becomes ternary where MLX lacks it."""
    return QuantType.TERNARY if qtype is QuantType.BINARY and not _one_bit_works(half) else qtype


def upload(matrix: Matrix, rotation: Hadamard | None, half: bool) -> MlxWeights:
    """Convert a matrix for MLX. With `half`, packed weights are multiplied in float16."""
    matrix = matrix.widened(stored_qtype(matrix.qtype, half))
    w = _dense(matrix) if matrix.qtype.dense else _affine(matrix, half)
    return MlxWeights(w, mx.array(rotation.signs), rotation.block) if rotation else MlxWeights(w)


def product(x: mx.array, weights: MlxWeights) -> mx.array:
    """Return x @ weights.T, multiplied in the weights' type and given back in that of x."""
    w, signs, block = weights
    given = (x if signs is None else _hadamard(x * signs, block)).astype(w.dtype)
    if not isinstance(w, Affine):
        return (given @ w.T).astype(x.dtype)
    result = mx.quantized_matmul(given, w.codes, w.scales, w.biases, True, w.group_size, w.bits)
    return result.astype(x.dtype)


def rows(table: MlxWeights, ids: mx.array, dtype: mx.Dtype) -> mx.array:
    """Look up rows of an embedding table."""
    w, signs, block = table
    if isinstance(w, Affine):
        found = mx.dequantize(w.codes[ids], w.scales[ids], w.biases[ids], w.group_size, w.bits)
    else:
        found = w[ids]
    if signs is not None:
        found = _hadamard(found.astype(mx.float32), block) * signs
    return found.astype(dtype)


@cache
def _one_bit_works(half: bool) -> bool:
    """Whether MLX takes 1-bit weights on this device."""
    codes, scales = np.full((32, 1, 16), 255, np.uint8), np.ones((32, 1), np.float16)
    ones = Matrix(QuantType.BINARY, codes, scales)
    try:
        with MlxMemory.lock, MlxMemory().session():
            weights = MlxWeights(_affine(ones, half))
            results = [product(mx.ones((tokens, 128)), weights) for tokens in (1, 64)]
            results.append(rows(weights, mx.array([0]), mx.float32) * 128)
            return all(mx.all(result == 128).item() for result in results)
    except BackendError:
        return False


def _affine(matrix: Matrix, half: bool) -> Affine:
    qtype, codes = matrix.qtype, mx.array(plain_words(matrix))
    step, zero = {1: (2, 1), 2: (1, 1), 4: (1, 8), 8: (1, 128)}[qtype.bits]
    # Powers of two, so float16 holds the products exactly, unless a weight itself overflows it.
    fits = half and float(np.abs(matrix.scales).max()) * max(step, zero) <= 65504
    d, dtype = matrix.scales.astype(np.float32), mx.float16 if fits else mx.float32
    scales, biases = mx.array(step * d, dtype), mx.array(-zero * d, dtype)
    return Affine(codes, scales, biases, qtype.group, qtype.bits)


def _dense(matrix: Matrix) -> mx.array:
    weights = mx.array(np.ascontiguousarray(matrix.data))
    weights = weights.view(mx.bfloat16) if matrix.qtype is QuantType.BF16 else weights
    mx.eval(weights)
    return weights


def _hadamard(x: mx.array, block: int) -> mx.array:
    return mx.hadamard_transform(x.reshape(-1, block)).reshape(x.shape)
