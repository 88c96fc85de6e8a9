"""Matrices in the kernels' layout, which matrix.metal and codes.metal describe."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.gpu.device import Buffer, Memory
from bonsai_mlx.backends.gpu.geometry import round_up
from bonsai_mlx.formats.matrix import Matrix, QuantType

_ROW_MULTIPLE, _TILE = 64, 16


@dataclass(frozen=True, eq=False)
class GpuHadamard:
    """A Hadamard rotation, with its signs on the device."""

    signs: Buffer
    block: int


@dataclass(frozen=True, eq=False)
class GpuWeights:
    """A packed matrix on the device, and the rotation that its input needs, if any."""

    qtype: QuantType
    rows: int
    columns: int
    words: Buffer
    scales: Buffer
    row_count: Buffer  # Not a constant, so that matrices of any height share their kernels.
    rotation: GpuHadamard | None


def upload(memory: Memory, matrix: Matrix, rotation: GpuHadamard | None = None) -> GpuWeights:
    height = round_up(matrix.rows, _ROW_MULTIPLE)
    words = np.zeros((height // _TILE, matrix.columns * matrix.qtype.bits // 32, _TILE), np.uint32)
    scales = np.zeros((height // _TILE, max(1, matrix.scales.shape[1]), _TILE), np.float16)
    step = _ROW_MULTIPLE * max(1, 2**14 // matrix.columns)  # So that temporaries stay in cache.
    for first in range(0, matrix.rows, step):
        part = matrix[first : first + step]
        _put(words[first // _TILE :], _words(part))
        _put(scales[first // _TILE :], part.scales)
    rows = np.array(matrix.rows, np.int32)
    buffers = memory.upload(words), memory.upload(scales), memory.upload(rows)
    return GpuWeights(matrix.qtype, matrix.rows, matrix.columns, *buffers, rotation)


def _put(tiles: NDArray[Any], values: NDArray[Any]) -> None:
    """Write [rows, n] into the start of [tiles, n, 16]."""
    whole, rest = divmod(len(values), _TILE)
    by_row = tiles.swapaxes(1, 2)[..., : values.shape[1]]
    by_row[:whole] = values[: whole * _TILE].reshape(by_row[:whole].shape)
    by_row[whole : whole + 1, :rest] = values[whole * _TILE :]


def plain_words(matrix: Matrix) -> NDArray[np.uint32]:
    """Return [rows, words] of unsigned fields in the columns' order, lowest bits first."""
    data = matrix.data
    if matrix.qtype is QuantType.INT4:
        nibbles = np.concatenate([data & 15, data >> 4], axis=-1)
        data = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    elif matrix.qtype is QuantType.INT8:
        data = data ^ 128
    return np.ascontiguousarray(data).reshape(matrix.rows, -1).view(np.uint32)


def _words(matrix: Matrix) -> NDArray[np.uint32]:
    """Return [rows, words]. Ternary weights become pairs of masks: nonzero, then negative."""
    if matrix.qtype is not QuantType.TERNARY:
        return plain_words(matrix)
    codes = plain_words(matrix).view(np.uint64)
    nonzero = _even_bits(~codes)  # Codes 0 and 2.
    negative = nonzero & _even_bits(~codes >> np.uint64(1))
    return np.stack([nonzero, negative], axis=-1).reshape(matrix.rows, -1)


def _even_bits(words: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """Gather bits 0, 2, 4, ... of each 64-bit word into 32 bits."""
    words = words & np.uint64(0x5555_5555_5555_5555)
    for shift in (1, 2, 4, 8, 16):
        words |= words >> shift
        words &= (2**64 - 1) // (2 ** (2 * shift) + 1)  # 0x3333..., 0x0F0F..., and so on
    return words.astype(np.uint32)
