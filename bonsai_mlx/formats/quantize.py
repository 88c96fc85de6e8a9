"""Packs floats: without loss where they are 1-bit or ternary, and otherwise by rounding."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base import machine
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.matrix import Matrix, QuantType, Rounding, row_chunks, stack

GROUP = QuantType.TERNARY.group

# PrismML's ternary checkpoints hold a few groups whose magnitudes are one bfloat16 step apart.
TOLERANCE = 0.02
_FP16_MAX = 65504


class LowBit(NamedTuple):
    """Weights that turned out to be 1-bit or ternary."""

    matrix: Matrix
    uneven_groups: int  # Groups whose magnitudes differed, within TOLERANCE.


def detect_low_bit(matrix: Matrix) -> LowBit | None:
    """Pack a matrix whose weights are really 1-bit or ternary; return None for any other."""
    if matrix.qtype.low_bit:
        return LowBit(matrix, 0)
    return pack_low_bit(matrix.chunks())


def pack_low_bit(chunks: Iterable[Matrix]) -> LowBit | None:
    """Pack a matrix's chunks of rows, giving up at the first that is not 1-bit or ternary."""
    parts, uneven_groups = [], 0
    for chunk in chunks:
        if chunk.columns % GROUP:
            return None
        signs, scales, deviation = _signs(chunk)
        if not np.all((deviation <= TOLERANCE * scales) & (scales <= _FP16_MAX)):
            return None
        uneven_groups += int(np.count_nonzero(deviation))
        binary = np.count_nonzero(signs) == np.count_nonzero(scales) * GROUP
        qtype = QuantType.BINARY if binary else QuantType.TERNARY
        parts.append(_pack(qtype, signs, scales, chunk.rows))
    return LowBit(stack(parts), uneven_groups)


def round_to(qtype: QuantType, matrix: Matrix) -> Matrix:
    """Round to a packed quant type, whose group must divide the row. Weights must be finite."""
    rounder = {
        QuantType.BINARY: _round_binary,
        QuantType.TERNARY: _round_ternary,
        QuantType.INT4: _round_int4,
        QuantType.INT8: _round_int8,
    }[qtype]
    parts = []
    for chunk in matrix.chunks():
        integers, scales = rounder(chunk.floats().reshape(-1, qtype.group))
        parts.append(_pack(qtype, integers, scales, chunk.rows))
    return stack(parts)


def requantize(rows: int, columns: int, values: Callable[[slice], Floats]) -> Matrix:
    """Convert weights whose stored type no kernel runs. `values` decodes a slice of the rows.

    1-bit and ternary weights stay exact. Others become Q8_0, or F32 if Q8_0's groups do not divide
    a row.
    """

    def part(rows_slice: slice) -> Matrix:
        with np.errstate(all="ignore"):
            dense = Matrix.dense(np.ascontiguousarray(values(rows_slice)))
        # The first row alone rules most matrices out.
        if detect_low_bit(dense[:1]) and (low_bit := detect_low_bit(dense)):
            return low_bit.matrix
        # Rounding would hide infinity and NaN from the Checkpoint, which refuses them.
        if columns % QuantType.INT8.group or not np.isfinite(dense.data).all():
            return dense
        rounded = round_to(QuantType.INT8, dense)
        return replace(rounded, rounding=Rounding.between(dense, rounded))

    with ThreadPoolExecutor(machine.performance_cores()) as pool:
        return stack(list(pool.map(part, row_chunks(rows, columns))))


def _pack(
    qtype: QuantType, integers: NDArray[np.generic], scales: NDArray[np.generic], rows: int
) -> Matrix:
    halves = np.clip(scales, -_FP16_MAX, _FP16_MAX).astype(np.float16)
    return Matrix.pack(qtype, integers.astype(np.int8).reshape(rows, -1), halves.reshape(rows, -1))


def _signs(chunk: Matrix) -> tuple[NDArray[np.int8], Floats, Floats]:
    """For each group, return round(w / d), the scale d = max|w|, and the largest rounding error."""
    dense = chunk if chunk.qtype.dense else chunk.widened(QuantType.F32)
    # A float's bits order like its magnitude, and NumPy is far quicker on integers than on halves.
    bits = dense.data.view(f"i{dense.data.itemsize}").reshape(-1, GROUP)
    magnitudes = bits & np.iinfo(bits.dtype).max
    peaks = magnitudes.max(axis=1, keepdims=True)
    nonzero = magnitudes != 0
    signs = nonzero.view(np.int8) * (1 - 2 * (bits < 0).view(np.int8))
    scales = Matrix.dense(peaks.view(dense.data.dtype)).floats()[:, 0]

    deviation = np.zeros_like(scales)
    uneven = np.flatnonzero((nonzero & (magnitudes != peaks)).any(axis=1))
    weights, d = Matrix.dense(bits[uneven].view(dense.data.dtype)).floats(), scales[uneven, None]
    with np.errstate(invalid="ignore"):  # Infinity and NaN fail the caller's comparisons.
        signs[uneven] = np.rint(weights / d)
        deviation[uneven] = np.abs(weights - signs[uneven] * d).max(axis=1)
    return signs, scales, deviation


def _round_binary(groups: Floats) -> tuple[Floats, Floats]:
    return np.where(groups >= 0, np.float32(1), np.float32(-1)), np.abs(groups).mean(axis=1)


def _round_ternary(groups: Floats) -> tuple[Floats, Floats]:
    """Round as in Ternary Weight Networks, which leaves a truly ternary group unchanged."""
    magnitudes = np.abs(groups)
    nonzero = magnitudes > 0.7 * magnitudes.mean(axis=1, keepdims=True)
    scales = (magnitudes * nonzero).sum(axis=1) / np.maximum(nonzero.sum(axis=1), 1)
    return np.sign(groups) * nonzero, scales


def _reciprocal(scales: Floats) -> Floats:
    result: Floats = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-30)
    return result[:, None]


def _round_int8(groups: Floats) -> tuple[Floats, Floats]:
    """llama.cpp's Q8_0, which rounds ties away from zero."""
    scales = np.abs(groups).max(axis=1) / 127
    scaled = groups * _reciprocal(scales)
    whole = np.trunc(scaled)
    return whole + np.trunc(2 * (scaled - whole)), scales


def _round_int4(groups: Floats) -> tuple[Floats, Floats]:
    """llama.cpp's Q4_0, which maps the largest weight, with its sign, to -8."""
    scales = groups[np.arange(len(groups)), np.abs(groups).argmax(axis=1)] / -8
    return np.minimum(np.trunc(groups * _reciprocal(scales) + 8.5), 15) - 8, scales
