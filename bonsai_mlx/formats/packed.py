"""Weights stored as scale * code + bias, as MLX and ONNX pack them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.formats.matrix import (
    Bytes,
    Floats,
    Matrix,
    QuantType,
    row_runs,
    stack,
    unpack_codes,
)
from bonsai_mlx.formats.quantize import recognize

# For each width of code, the kind that has such bytes, and the code that it takes for zero.
KINDS = {1: (QuantType.BINARY, 0.5), 2: (QuantType.TERNARY, 1), 4: (QuantType.INT4, 8)}


@dataclass(frozen=True, eq=False)
class Packed:
    """Each group of a row has a scale and a bias."""

    bits: int  # From 1 to 8.
    codes: Bytes  # [rows, bytes], lowest code first
    scales: Floats  # [rows, groups]
    biases: Floats

    @property
    def rows(self) -> int:
        return len(self.codes)

    @property
    def columns(self) -> int:
        return int(self.codes.shape[1]) * 8 // self.bits

    @property
    def group(self) -> int:
        return self.columns // int(self.scales.shape[1])

    def __getitem__(self, rows: slice | Sequence[int] | NDArray[Any]) -> "Packed":
        return Packed(self.bits, self.codes[rows], self.scales[rows], self.biases[rows])

    def floats(self) -> Floats:
        groups = self._integers().reshape(*self.scales.shape, -1)
        with np.errstate(all="ignore"):  # Whoever reads a model refuses what is not finite.
            floats: Floats = groups * self.scales[..., None] + self.biases[..., None]
        return floats.reshape(self.rows, -1)

    def unrounded(self) -> Matrix:
        """The same weights: packed if they are 1-bit or ternary, and dense if not.

        Judging the values spares any assumption about the codes and biases that an exporter chose.
        """
        parts = []
        for rows in row_runs(self.rows, self.columns):
            dense = Matrix.dense(self[rows].floats())
            parts.append(found.matrix if (found := recognize(dense)) else dense)
        return stack(parts)

    def centered(self) -> tuple[Matrix, Floats | None]:
        """The same bytes as one of our kinds, and what each group's weights then lack, if anything.

        Q4_0 orders its nibbles otherwise: each 32 columns come as the even ones, then the odd.
        """
        qtype, zero = KINDS[self.bits]
        steps = self.scales / 2 if qtype is QuantType.BINARY else self.scales
        scales = steps.astype(np.float16).repeat(self.group // qtype.group, axis=1)
        offsets = self.biases + np.float32(zero) * self.scales
        matrix = Matrix(qtype, self.codes.reshape(*scales.shape, -1), scales)
        return matrix, offsets if offsets.any() else None

    def _integers(self) -> Bytes:
        bits = self.bits
        if bits == 8:
            return self.codes
        if 8 % bits == 0:
            return unpack_codes(self.codes, bits).view(np.uint8)
        # Codes straddle bytes, but eight of them always fill `bits` whole ones.
        words = np.pad(self.codes.reshape(-1, bits), ((0, 0), (0, 8 - bits))).view("<u8")
        integers: Bytes = (words >> np.arange(0, 8 * bits, bits, dtype=np.uint64)).astype(np.uint8)
        integers &= (1 << bits) - 1
        return integers


Stored = Matrix | Packed  # The columns of a dense one are its tensor's last axis.
Read = Callable[[str], Stored]  # From a tensor's name.
Shapes = dict[str, tuple[int, ...]]


def joined(parts: Sequence[Stored]) -> Stored:
    """Join matrices by rows. Packed ones must be packed alike."""
    packed = [part for part in parts if isinstance(part, Packed)]
    if len(parts) == 1:
        return parts[0]
    if len(packed) < len(parts):
        return stack([Matrix.dense(p.floats()) if isinstance(p, Packed) else p for p in parts])
    arrays = zip(*((part.codes, part.scales, part.biases) for part in packed), strict=True)
    return Packed(packed[0].bits, *map(np.concatenate, arrays))
