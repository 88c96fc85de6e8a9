"""A pass, recorded once as a CUDA graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from bonsai_mlx.backends.cuda.driver import Card, checked
from bonsai_mlx.backends.gpu.queued_device import KernelLaunch


class Arguments:
    """A launch's arguments as the driver takes them: `address` is that of a pointer to each."""

    def __init__(self, launch: KernelLaunch) -> None:
        self._values = np.array(launch.arguments, "S16")  # Room for the largest, a Shape.
        self._pointers = self._values.ctypes.data + 16 * np.arange(len(self._values), dtype="u8")
        self.address = self._pointers.ctypes.data


class Graph:
    """Launches that run one after another, at each replay."""

    def __init__(self, card: Card, launches: Sequence[KernelLaunch]) -> None:
        self._card, self._graph = card, _instantiated(launches)
        card.release_with(self, cu.cuGraphExecDestroy, self._graph)

    def replay(self) -> None:
        checked(cu.cuGraphLaunch(self._graph, self._card.stream))


def _instantiated(launches: Sequence[KernelLaunch]) -> Any:
    """Return an executable graph in which each launch waits for the previous launch."""
    graph = checked(cu.cuGraphCreate(0))
    last: list[Any] = []
    try:
        for launch in launches:
            node, arguments = cu.CUDA_KERNEL_NODE_PARAMS(), Arguments(launch)
            node.func, node.kernelParams = launch.function, arguments.address
            node.gridDimX, node.gridDimY, node.gridDimZ = launch.threadgroups
            node.blockDimX, node.blockDimY, node.blockDimZ = launch.threads, 1, 1
            last = [checked(cu.cuGraphAddKernelNode(graph, last or None, len(last), node))]
        return checked(cu.cuGraphInstantiate(graph, 0))
    finally:
        cu.cuGraphDestroy(graph)
