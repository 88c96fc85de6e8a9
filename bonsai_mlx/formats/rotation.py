"""Hadamard-rotated weights."""

from dataclasses import dataclass

from bonsai_mlx.formats.matrix import Floats


@dataclass(frozen=True, eq=False)
class Rotation:
    """A rotated matrix multiplies H(signs * x), and a row r of a rotated table means signs * H(r).

    H is the normalized Walsh-Hadamard transform of each `block` columns. Matrices that are rotated
    alike share one object.
    """

    signs: Floats  # +1 or -1 for each column.
    block: int  # A power of two.
