"""GGUF's block layouts, to and from the matrices of `matrix.py`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base import machine
from bonsai_mlx.base.arrays import Bytes
from bonsai_mlx.formats.gguf import base_three
from bonsai_mlx.formats.matrix import DTYPES, Matrix, QuantType, stack, unpack_codes
from bonsai_mlx.formats.quantize import requantize

_RUN_BYTES = 1 << 18  # How much is decoded at once: little enough to stay in the CPU's cache.


@dataclass(frozen=True)
class BlockLayout:
    """A GGUF tensor type. A block is one fp16 scale and the codes of `group` weights of a row."""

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

BY_QTYPE = {layout.qtype: layout for layout in (F32, F16, BF16, Q4_0, Q8_0, Q1_0, PQ2_0)}
BY_ID = {layout.type_id: layout for layout in (*BY_QTYPE.values(), PTQ1_0, TQ2_0)}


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
        # If each two groups of 64 share a scale, they make one of our groups of 128.
        if np.array_equal(scales.view(np.uint16)[:, 0::2], scales.view(np.uint16)[:, 1::2]):
            joined = codes.view("V16").copy().view(np.uint8).reshape(rows, -1, 32)
            return Matrix(QuantType.TERNARY, joined, scales[:, 0::2])
    return stack([_decode_ternary(layout, codes[run], scales[run]) for run in runs])


def encode(layout: BlockLayout, matrix: Matrix) -> Bytes:
    """Encode a matrix of the layout's quant type, as bytes [rows, bytes per row]."""
    if layout.qtype.dense:
        return np.ascontiguousarray(matrix.data).view(np.uint8)
    blocks = np.empty((matrix.rows, matrix.columns // layout.group, layout.block_bytes), np.uint8)
    codes, scales = layout.split(blocks)
    data = matrix.data
    if layout.in_base_three:
        digits = unpack_codes(data, 2).view(np.uint8).reshape(-1, layout.group)
        data = base_three.from_digits(digits)
    codes[...] = data.reshape(codes.shape)
    scales[...] = matrix.scales.repeat(matrix.qtype.group // layout.group, axis=1)
    return blocks.reshape(matrix.rows, -1)


def _has_code_three(layout: BlockLayout, blocks: Bytes, runs: list[slice]) -> bool:
    """Whether any 2-bit code is 3, which no ternary weight has.

    The scales are scanned along with the codes, and dropped afterwards: NumPy is slow to skip them.
    """
    pairs = np.zeros(blocks.shape[1:], np.uint8)
    for run in runs:
        both = blocks[run] + blocks[run]  # A shift left, which NumPy does more slowly.
        both &= blocks[run]
        pairs |= np.bitwise_or.reduce(both, axis=0)
    return bool((layout.split(pairs)[0] & 0b1010_1010).any())


@cache
def _repacking_threads() -> int:
    """Counted once, since counting cores takes as long as repacking a small tensor."""
    return machine.performance_cores()


def _from_base_three(blocks: Bytes, runs: list[slice]) -> Bytes:
    codes = np.empty((*blocks.shape[:2], 32), np.uint8)

    def repack(run: slice) -> None:
        base_three.to_two_bits(blocks[run].reshape(-1, 28), codes[run].reshape(-1, 32))

    with ThreadPoolExecutor(_repacking_threads()) as pool:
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


# llama.cpp types that no kernel of ours runs, by type id. See `ForeignLayout`.
FOREIGN_TYPES = {
    3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K",
    16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S",
    22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 34: "TQ1_0", 39: "MXFP4",
}  # fmt: skip


@dataclass(frozen=True)
class ForeignLayout:
    """A llama.cpp type that no kernel of ours runs. The `gguf` package decodes it."""

    name: str
    group: int
    block_bytes: int

    @classmethod
    def of(cls, type_id: int) -> "ForeignLayout":
        import gguf  # This takes longer to import than a Bonsai model takes to open.

        return cls(
            FOREIGN_TYPES[type_id], *gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(type_id)]
        )

    @property
    def qtype(self) -> QuantType:
        return QuantType.TERNARY if self.name == "TQ1_0" else QuantType.INT8

    def size(self, weights: int) -> int:
        return weights // self.group * self.block_bytes

    def decode(self, raw: Bytes, rows: int) -> Matrix:
        import gguf

        blocks, known_as = raw.reshape(rows, -1), gguf.GGMLQuantizationType[self.name]
        columns = blocks.shape[1] // self.block_bytes * self.group
        return requantize(rows, columns, lambda some: gguf.dequantize(blocks[some], known_as))
