"""Arrays in a card's memory, allocated and freed in the order of its one stream."""

import math
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from bonsai_mlx.backends.cuda.driver import Card, checked
from bonsai_mlx.backends.gpu.device import Shape


class DeviceAllocation:
    """Bytes on the card, which go back to the driver's pool with the last reference to them."""

    def __init__(self, card: Card, size: int) -> None:
        self.address = int(checked(cu.cuMemAllocAsync(max(size, 1), card.stream)))
        card.release_with(self, cu.cuMemFreeAsync, self.address, card.stream)


class Lease:
    """A recording's loan of a block. Once the lease is garbage, the block can be lent again."""

    def __init__(self, block: DeviceAllocation) -> None:
        self.address = block.address


class CudaArray(NamedTuple):
    """A CUDA device's Buffer."""

    block: DeviceAllocation | Lease
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize
