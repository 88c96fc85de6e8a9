"""A pass, recorded once as a CUDA graph."""

import weakref
from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from bonsai_mlx.backends.cuda.driver import Card, checked
from bonsai_mlx.backends.cuda.memory import DeviceAllocation, Lease
from bonsai_mlx.backends.gpu.device import Shape
from bonsai_mlx.backends.gpu.geometry import round_up


class KernelLaunch(NamedTuple):
    """The arguments of cuLaunchKernel, or of a graph's node."""

    function: Any
    blocks: Shape
    threads: int
    arguments: NDArray[np.uint64]  # Two words for each parameter, which is enough for a Shape.

    def pointers(self) -> NDArray[np.uint64]:
        """Return the address of each argument, as the driver takes them."""
        return self.arguments.ctypes.data + 16 * np.arange(len(self.arguments), dtype=np.uint64)


class Recording:
    """Collects launches instead of running them, and lends them their memory.

    Replays never overlap, so all recordings use the same `shared` blocks, by size and number.
    """

    def __init__(
        self, card: Card, shared: MutableMapping[tuple[int, int], DeviceAllocation]
    ) -> None:
        self.launches: list[KernelLaunch] = []
        self._card, self._shared = card, shared
        self._blocks: dict[int, list[DeviceAllocation]] = defaultdict(list)
        self._returned: dict[int, list[DeviceAllocation]] = defaultdict(list)

    def lend(self, wanted: int) -> Lease:
        """Lend a block of `wanted` bytes or more, reusing a returned block if there is one."""
        size = round_up(wanted, 1 << max(8, wanted.bit_length() - 3))  # So that sizes recur.
        blocks, returned = self._blocks[size], self._returned[size]
        if not returned:
            block = self._shared.get((size, len(blocks))) or DeviceAllocation(self._card, size)
            self._shared[size, len(blocks)] = block
            blocks.append(block)
            returned.append(block)
        block = returned.pop()
        lease = Lease(block)
        weakref.finalize(lease, returned.append, block)
        return lease

    def finish(self) -> None:
        self._graph = _instantiated(self.launches)
        self._card.release_with(self, cu.cuGraphExecDestroy, self._graph)
        self.launches.clear()

    def replay(self) -> None:
        checked(cu.cuGraphLaunch(self._graph, self._card.stream))


def _instantiated(launches: Sequence[KernelLaunch]) -> Any:
    """Return an executable graph in which each launch waits for the previous launch."""
    graph = checked(cu.cuGraphCreate(0))
    last: list[Any] = []
    try:
        for launch in launches:
            node, pointers = cu.CUDA_KERNEL_NODE_PARAMS(), launch.pointers()
            node.func, node.kernelParams = launch.function, pointers.ctypes.data
            node.gridDimX, node.gridDimY, node.gridDimZ = launch.blocks
            node.blockDimX, node.blockDimY, node.blockDimZ = launch.threads, 1, 1
            last = [checked(cu.cuGraphAddKernelNode(graph, last or None, len(last), node))]
        return checked(cu.cuGraphInstantiate(graph, 0))
    finally:
        cu.cuGraphDestroy(graph)
