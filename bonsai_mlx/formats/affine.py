"""Affine quantization, as in MLX's packs: each weight is scale * code + bias."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base.arrays import Bytes, Floats
from bonsai_mlx.formats.matrix import Matrix, QuantType, stack, unpack_codes

# By bits per code: our quant type that has the same bytes, and the code that means zero in it.
SYMMETRIC_TYPES = {1: (QuantType.BINARY, 0.5), 2: (QuantType.TERNARY, 1), 4: (QuantType.INT4, 8)}


@dataclass(frozen=True, eq=False)
class AffineMatrix:
    """A matrix of unsigned codes, with a scale and a bias for each group of a row."""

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

    def __getitem__(self, rows: slice | Sequence[int] | NDArray[Any]) -> "AffineMatrix":
        return AffineMatrix(self.bits, self.codes[rows], self.scales[rows], self.biases[rows])

    def floats(self) -> Floats:
        groups = self._integers().reshape(*self.scales.shape, -1)
        with np.errstate(all="ignore"):  # The caller refuses weights that are not finite.
            floats: Floats = groups * self.scales[..., None] + self.biases[..., None]
        return floats.reshape(self.rows, -1)

    def centered(self) -> tuple[Matrix, Floats | None]:
        """View the codes as a symmetric quant type, with the offset that each group then needs.

        The offsets are None if all are zero. Q4_0 orders its nibbles differently, so in that view
        each 32 columns come as the even columns, and then the odd.
        """
        qtype, zero = SYMMETRIC_TYPES[self.bits]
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
        # Codes straddle bytes, but eight codes always fill `bits` whole bytes.
        words = np.pad(self.codes.reshape(-1, bits), ((0, 0), (0, 8 - bits))).view("<u8")
        integers: Bytes = (words >> np.arange(0, 8 * bits, bits, dtype=np.uint64)).astype(np.uint8)
        integers &= (1 << bits) - 1
        return integers


StoredMatrix = Matrix | AffineMatrix  # A dense matrix's columns are its tensor's last axis.
MatrixReader = Callable[[str], StoredMatrix]  # Reads a tensor by its name.
Shapes = dict[str, tuple[int, ...]]


def stack_stored(parts: Sequence[StoredMatrix]) -> StoredMatrix:
    """Join matrices by rows. Affine matrices must agree in their bits and group size."""
    if len(parts) == 1:
        return parts[0]
    affine = [part for part in parts if isinstance(part, AffineMatrix)]
    if len(affine) < len(parts):
        return stack([p if isinstance(p, Matrix) else Matrix.dense(p.floats()) for p in parts])
    codes = np.concatenate([part.codes for part in affine])
    scales = np.concatenate([part.scales for part in affine])
    biases = np.concatenate([part.biases for part in affine])
    return AffineMatrix(affine[0].bits, codes, scales, biases)
