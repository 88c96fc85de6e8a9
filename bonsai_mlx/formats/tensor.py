"""A tensor as a file has it, read on demand."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from bonsai_mlx.formats.matrix import Matrix, QuantType


@dataclass(frozen=True)
class Tensor:
    """`read` gives a matrix whose columns are the last axis, so a vector has one row."""

    shape: tuple[int, ...]
    qtype: QuantType
    layout: str  # What the file's format calls this way of storing it.
    read: Callable[[], Matrix]
    approximated: bool = False  # Whether `read` rounds the stored values to one of our types.
    stored_size: int | None = None  # Its bytes in the file, where `qtype` does not tell.

    @property
    def weights(self) -> int:
        return math.prod(self.shape)
