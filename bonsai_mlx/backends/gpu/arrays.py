"""Arrays at addresses that we manage, and the scratch memory that recorded passes share."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, MutableMapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from bonsai_mlx.backends.gpu.device import Shape
from bonsai_mlx.backends.gpu.geometry import round_up


class Allocation(Protocol):
    """Bytes on a GPU, which are freed with the last reference to them."""

    @property
    def address(self) -> int: ...


Block = TypeVar("Block", bound=Allocation)


class Lease:
    """The loan of a scratch block. Once the lease is garbage, the block can be lent again."""


class DeviceArray(NamedTuple, Generic[Block]):
    """The Buffer of CUDA and of Vulkan."""

    block: Block
    shape: Shape
    dtype: np.dtype[Any]
    lease: Lease | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Scratch(Generic[Block]):
    """Lends memory to the launches of one recording, and keeps that memory alive.

    Replays never overlap, so all recordings use the same `shared` blocks, by size and number.
    """

    def __init__(
        self, allocate: Callable[[int], Block], shared: MutableMapping[tuple[int, int], Block]
    ) -> None:
        self._allocate, self._shared = allocate, shared
        self._blocks: dict[int, list[Block]] = defaultdict(list)
        self._returned: dict[int, list[Block]] = defaultdict(list)

    def lend(self, wanted: int) -> tuple[Block, Lease]:
        """Lend a block of `wanted` bytes or more, reusing a returned block if there is one."""
        size = round_up(wanted, 1 << max(8, wanted.bit_length() - 3))  # So that sizes recur.
        blocks, returned = self._blocks[size], self._returned[size]
        if not returned:
            block = self._shared.get((size, len(blocks))) or self._allocate(size)
            self._shared[size, len(blocks)] = block
            blocks.append(block)
            returned.append(block)
        block, lease = returned.pop(), Lease()
        weakref.finalize(lease, returned.append, block)
        return block, lease
