"""An NVIDIA card as a Device. Work goes onto its stream as soon as it is asked for."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from bonsai_mlx.backends.cuda import compiler
from bonsai_mlx.backends.cuda.driver import Card, checked
from bonsai_mlx.backends.cuda.graph import Arguments, Graph
from bonsai_mlx.backends.cuda.memory import DeviceAllocation
from bonsai_mlx.backends.gpu import source
from bonsai_mlx.backends.gpu.arrays import DeviceArray
from bonsai_mlx.backends.gpu.device import KernelInstance
from bonsai_mlx.backends.gpu.queued_device import WORKING_BYTES, KernelLaunch, QueuedDevice
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.protocol import AvailableMemory, StepLimits

CudaArray = DeviceArray[DeviceAllocation]

_POOL = cu.CUmemPool_attribute


class CudaDevice(QueuedDevice[DeviceAllocation]):
    """The first visible card, with kernels compiled by NVRTC and steps replayed as CUDA graphs."""

    virtual, step_limits = False, StepLimits(512)
    # Untimed. A card has many more cores than a Mac, so the threadgroups are small.
    default = Variant(
        int8=True, mma=True, gemv_rows=16, gemm_tokens=64, heads_together=1, early_start=False
    )

    def __init__(self, kernels: Path, make_compiler: Callable[[int], Any] = compiler.Nvrtc) -> None:
        super().__init__((*compiler.FOLDERS, kernels))
        self._card = Card()
        self._compiler = make_compiler(self._card.chip)
        self.name = self._card.name
        version = source.version(*self._folders, Path(__file__).parent)
        self.software = (
            f"sm_{self._card.chip}, driver for CUDA {self._card.driver_version}, "
            f"{self._compiler.version}, kernels {version}"
        )
        # Keep freed memory until `settle`, or each step would have to map it again.
        self._set(_POOL.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 2**64 - 1)

    def session(self) -> AbstractContextManager[None]:
        return self._card.current()

    def available_memory(self) -> AvailableMemory | None:
        if self._card.integrated:
            return None
        with self.lock, self.session():
            self.settle([])
            free, _ = checked(cu.cuMemGetInfo())
        return AvailableMemory(max(0, int(free) - WORKING_BYTES), shared=False)

    def peak_bytes(self, *, reset: bool = False) -> int:
        if reset:
            self._set(_POOL.CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)
        with self.lock, self.session():
            which = _POOL.CU_MEMPOOL_ATTR_USED_MEM_HIGH
            return int(checked(cu.cuMemPoolGetAttribute(self._card.pool, which)))

    def write(self, buffer: CudaArray, values: NDArray[Any]) -> None:
        """Upload values. The driver copies them before it returns, unless the card reads ours."""
        values = np.ascontiguousarray(values, buffer.dtype)
        assert values.nbytes == buffer.nbytes
        target = buffer.block.address
        checked(cu.cuMemcpyHtoDAsync(target, values.ctypes.data, buffer.nbytes, self._card.stream))
        if self._card.reads_host_memory:
            self._card.wait()

    def read(self, buffer: CudaArray) -> NDArray[Any]:
        values, origin = np.empty(buffer.shape, buffer.dtype), buffer.block.address
        checked(cu.cuMemcpyDtoHAsync(values.ctypes.data, origin, buffer.nbytes, self._card.stream))
        self._card.wait()
        return values

    def start(self, *buffers: CudaArray) -> None:
        """Do nothing, since every launch starts at once."""

    def wait(self, buffers: list[CudaArray]) -> None:
        self._card.wait()

    def settle(self, buffers: list[CudaArray]) -> None:
        self._card.wait()
        checked(cu.cuMemPoolTrimTo(self._card.pool, 0))

    def _allocate(self, size: int) -> DeviceAllocation:
        return DeviceAllocation(self._card, size)

    def _transfer(self, origin: CudaArray, target: CudaArray) -> None:
        ends = target.block.address, origin.block.address
        checked(cu.cuMemcpyDtoDAsync(*ends, origin.nbytes, self._card.stream))

    def _compile(self, text: source.KernelSource, instance: KernelInstance) -> bytes:
        return bytes(self._compiler.cubin(compiler.translate(text, instance)))

    def _load(self, instance: KernelInstance, compiled: bytes) -> Any:
        module = checked(cu.cuModuleLoadData(compiled))
        return checked(cu.cuModuleGetFunction(module, compiler.entry_name(instance).encode()))

    def _enqueue(self, launch: KernelLaunch) -> None:
        arguments, stream = Arguments(launch), self._card.stream
        geometry = *launch.threadgroups, launch.threads, 1, 1
        checked(cu.cuLaunchKernel(launch.function, *geometry, 0, stream, arguments.address, 0))

    def _replayer(self, launches: Sequence[KernelLaunch]) -> Callable[[], None]:
        return Graph(self._card, launches).replay

    def _set(self, attribute: Any, value: int) -> None:
        """Set an attribute of the card's memory pool."""
        with self.lock, self.session():
            checked(cu.cuMemPoolSetAttribute(self._card.pool, attribute, cu.cuuint64_t(value)))
