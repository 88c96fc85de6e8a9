"""Arrays in a card's memory. They are allocated and freed in the order of its one stream."""

import math
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from bonsai_mlx.backends.cuda.driver import Card, checked
from bonsai_mlx.backends.gpu.device import Shape
from bonsai_mlx.base.errors import BackendError


class Allocation:
    """Bytes on the card, which go back to the driver's pool with the last reference to them."""

    def __init__(self, card: Card, size: int) -> None:
        self.address = int(checked(cu.cuMemAllocAsync(max(size, 1), card.stream)))
        weakref.finalize(self, _free, card, self.address).atexit = False


class Lease:
    """A recording's loan of a block, whose end tells it that the block can be used again."""

    def __init__(self, block: Allocation) -> None:
        self.address = block.address


class Array(NamedTuple):
    block: Allocation | Lease
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


def _free(card: Card, address: int) -> None:
    with suppress(BackendError), card.current():  # A card that has failed frees all at the exit.
        checked(cu.cuMemFreeAsync(address, card.stream))
