"""GGUF's block layouts, to and from the matrices of `matrix.py`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base import machine
from bonsai_mlx.formats.gguf import base_three
from bonsai_mlx.formats.matrix import (
    DTYPES,
    Bytes,
    Matrix,
    QuantType,
    stack,
    unpack_codes,
)

_RUN_BYTES = 1 << 18  # What is decoded at once, so that it stays in cache.


@dataclass(frozen=True)
class BlockLayout:
    """A block is one fp16 scale and the codes of `group` consecutive weights of a row."""

    name: str
    type_id: int
    qtype: QuantType
    group: int
    file_type: int
    scale_last: bool = False
    in_base_three: bool = False

    @property
    def block_bytes(self) -> int:
        codes = base_three.CODE_BYTES if self.in_base_three else self.group * self.qtype.bits // 8
        return codes + (0 if self.qtype.dense else 2)

    def size(self, weights: int) -> int:
        return weights // self.group * self.block_bytes

    def split(self, blocks: Bytes) -> tuple[Bytes, NDArray[np.float16]]:
        """View [..., block_bytes] as codes [..., bytes] and scales [...]."""
        if self.scale_last:
            return blocks[..., :-2], blocks[..., -2:].view(np.float16)[..., 0]
        return blocks[..., 2:], blocks[..., :2].view(np.float16)[..., 0]


F32 = BlockLayout("F32", 0, QuantType.F32, 1, 0)
F16 = BlockLayout("F16", 1, QuantType.F16, 1, 1)
BF16 = BlockLayout("BF16", 30, QuantType.BF16, 1, 32)
Q4_0 = BlockLayout("Q4_0", 2, QuantType.INT4, 32, 2)
Q8_0 = BlockLayout("Q8_0", 8, QuantType.INT8, 32, 7)
Q1_0 = BlockLayout("Q1_0", 41, QuantType.BINARY, 128, 40)
PQ2_0 = BlockLayout("PQ2_0", 142, QuantType.TERNARY, 128, 141)
PTQ1_0 = BlockLayout(
    "PTQ1_0", 143, QuantType.TERNARY, 128, 143, scale_last=True, in_base_three=True
)
TQ2_0 = BlockLayout("TQ2_0", 35, QuantType.TERNARY, 256, 37, scale_last=True)
# Three engines gave id 42 three meanings; `type42.py` tells them apart.
Q2_0 = BlockLayout("Q2_0", 42, QuantType.TERNARY, 64, 41)
Q2_0_LEGACY = BlockLayout("Q2_0_legacy", 42, QuantType.TERNARY, 128, 41)
TQ2_0_G128 = BlockLayout("TQ2_0_g128", 42, QuantType.TERNARY, 128, 41, scale_last=True)

BY_KIND = {layout.qtype: layout for layout in (F32, F16, BF16, Q4_0, Q8_0, Q1_0, PQ2_0)}
BY_ID = {layout.type_id: layout for layout in (*BY_KIND.values(), PTQ1_0, TQ2_0)}


def decode(layout: BlockLayout, raw: Bytes, rows: int) -> Matrix:
    """Read a tensor's bytes, without a copy where the layout is already that of a Matrix."""
    if layout.qtype.dense:
        return Matrix.dense(raw.view(DTYPES[layout.qtype]).reshape(rows, -1))
    blocks = raw.reshape(rows, -1, layout.block_bytes)
    codes, scales = layout.split(blocks)
    if layout.qtype is not QuantType.TERNARY:
        return Matrix(layout.qtype, codes, scales)

    step = max(1, _RUN_BYTES // blocks[0].size)
    runs = [slice(at, at + step) for at in range(0, rows, step)]
    if layout.in_base_three:
        return Matrix(QuantType.TERNARY, _from_base_three(blocks, runs), scales)
    if layout is not TQ2_0 and not _has_code_three(layout, blocks, runs):
        if layout.group == QuantType.TERNARY.group:
            return Matrix(QuantType.TERNARY, codes, scales)
        if _halves_agree(scales):
            joined = codes.view("V16").copy().view(np.uint8).reshape(rows, -1, 32)
            return Matrix(QuantType.TERNARY, joined, scales[:, 0::2])
    return stack([_decode_ternary(layout, codes[run], scales[run]) for run in runs])


def encode(layout: BlockLayout, matrix: Matrix) -> Bytes:
    """Write a matrix of the layout's kind, as bytes [rows, bytes per row]."""
    if layout.qtype.dense:
        return np.ascontiguousarray(matrix.data).view(np.uint8)
    blocks = np.empty((matrix.rows, matrix.columns // layout.group, layout.block_bytes), np.uint8)
    codes, scales = layout.split(blocks)
    data = matrix.data
    if layout.in_base_three:
        data = base_three.from_digits(
            unpack_codes(data, 2).view(np.uint8).reshape(-1, layout.group)
        )
    codes[...] = data.reshape(codes.shape)
    scales[...] = matrix.scales.repeat(matrix.qtype.group // layout.group, axis=1)
    return blocks.reshape(matrix.rows, -1)


def _has_code_three(layout: BlockLayout, blocks: Bytes, runs: list[slice]) -> bool:
    """Scales are scanned along with the codes, and dropped afterwards: NumPy is slow to skip."""
    pairs = np.zeros(blocks.shape[1:], np.uint8)
    for run in runs:
        both = blocks[run] + blocks[run]
        both &= blocks[run]
        pairs |= np.bitwise_or.reduce(both, axis=0)
    return bool((layout.split(pairs)[0] & 0b1010_1010).any())


def _halves_agree(scales: NDArray[np.float16]) -> bool:
    bits = scales.view(np.uint16)
    return np.array_equal(bits[:, 0::2], bits[:, 1::2])


def _from_base_three(blocks: Bytes, runs: list[slice]) -> Bytes:
    codes = np.empty((*blocks.shape[:2], 32), np.uint8)

    def repack(run: slice) -> None:
        base_three.to_two_bits(blocks[run].reshape(-1, 28), codes[run].reshape(-1, 32))

    with ThreadPoolExecutor(machine.performance_cores()) as pool:
        list(pool.map(repack, runs))
    return codes


def _from_integers(integers: NDArray[np.int8], scales: NDArray[np.float16]) -> Matrix:
    """Pack small integers [rows, columns], whose scales each cover a multiple of 32 columns.

    The result is ternary where each 128 weights allow it, and Q8_0 otherwise.
    """
    rows, columns = integers.shape
    scales = scales.repeat(columns // scales.shape[1] // QuantType.INT8.group, axis=1)
    if columns % QuantType.TERNARY.group == 0:
        quarters = integers.reshape(rows, -1, 4, QuantType.INT8.group)
        own = np.where(quarters.any(axis=-1), scales.reshape(rows, -1, 4), 0)
        shared = np.take_along_axis(own, (own != 0).argmax(axis=-1, keepdims=True), axis=-1)
        signs = quarters * (own != 0)[..., None]
        if np.all((own == shared) | (own == 0)) and signs.min() >= -1 and signs.max() <= 1:
            return Matrix.pack(QuantType.TERNARY, signs, shared[..., 0])
    return Matrix.pack(QuantType.INT8, integers, scales)


def _decode_ternary(layout: BlockLayout, codes: Bytes, scales: NDArray[np.float16]) -> Matrix:
    rows = len(codes)
    integers = unpack_codes(codes, 2) - 1
    if layout is TQ2_0:  # Each byte holds weights that are 32 apart.
        integers = integers.reshape(rows, -1, 32, 4).swapaxes(2, 3)
    if layout is TQ2_0_G128:  # Code 3 is +2 in the other layouts.
        integers[integers == 2] = 0
    return _from_integers(integers.reshape(rows, -1), scales)
