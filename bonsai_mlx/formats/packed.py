"""MLX's packed matrices just as they are stored, for whatever must run them with no rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.formats.affine import affine_values
from bonsai_mlx.formats.matrix import Bytes, Floats, Kind, Matrix, stack

# For each width of code, the kind that has such bytes, and the code that it takes for zero.
KINDS = {1: (Kind.BINARY, 0.5), 2: (Kind.TERNARY, 1), 4: (Kind.INT4, 8)}


@dataclass(frozen=True, eq=False)
class Packed:
    """weight = scale * code + bias, with a scale and a bias for each group of a row."""

    bits: int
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
        return affine_values(self.codes, self.bits, self.scales, self.biases)

    def centered(self) -> tuple[Matrix, Floats | None]:
        """The same bytes as one of our kinds, and what each group's weights then lack, if anything.

        Q4_0 orders its nibbles otherwise: each 32 columns come as the even ones, then the odd.
        """
        kind, zero = KINDS[self.bits]
        steps = self.scales / 2 if kind is Kind.BINARY else self.scales
        scales = steps.astype(np.float16).repeat(self.group // kind.group, axis=1)
        offsets = self.biases + np.float32(zero) * self.scales
        matrix = Matrix(kind, self.codes.reshape(*scales.shape, -1), scales)
        return matrix, offsets if offsets.any() else None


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
