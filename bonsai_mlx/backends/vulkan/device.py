"""A GPU with a Vulkan driver as a Device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.gpu import source
from bonsai_mlx.backends.gpu.arrays import DeviceArray
from bonsai_mlx.backends.gpu.device import KernelInstance
from bonsai_mlx.backends.gpu.geometry import make_call
from bonsai_mlx.backends.gpu.queued_device import WORKING_BYTES, KernelLaunch, QueuedDevice
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.protocol import AvailableMemory, StepLimits
from bonsai_mlx.backends.vulkan import compiler, driver
from bonsai_mlx.backends.vulkan.memory import Allocation, Heap
from bonsai_mlx.backends.vulkan.pipelines import Pipelines
from bonsai_mlx.backends.vulkan.queue import Queue
from bonsai_mlx.base.errors import BackendError

VulkanArray = DeviceArray[Allocation]


class VulkanDevice(QueuedDevice[Allocation]):
    """Runs kernels that Clang and our translator compile, and replays steps as command buffers."""

    # Untimed. With 8 queries, prefill attention would spill registers on AMD's RDNA 2.
    default = Variant(
        int8=True, gemv_rows=16, heads_together=1, prefill_queries=4, early_start=False
    )
    # Untimed, and meant to keep each launch well under a second on an integrated GPU.
    step_limits = StepLimits(tokens=256, attention=2**34)

    def __init__(self, kernels: Path, gpu: driver.Gpu | None = None) -> None:
        super().__init__((*compiler.FOLDERS, kernels))
        self.gpu = gpu = gpu or driver.find_gpu()
        self.name, self.virtual = gpu.name, gpu.is_software
        with self.session():
            device, family = driver.open_device(gpu)
            self._pipelines = Pipelines(gpu, device)
            self._queue = Queue(gpu, device, family, self._pipelines.layout)
            self._heap = Heap(gpu, device, self._queue.wait)
            self.target = compiler.Target(gpu.lanes, fused=True)  # For the probe itself.
            self.target = compiler.Target(gpu.lanes, self._fma_is_fused())
        fma = "native" if self.target.fused else "software"
        version = source.version(*self._folders, Path(__file__).parent)
        self.software = (
            f"{gpu.driver}, {gpu.lanes} lanes, {fma} fma, {compiler.version()}, kernels {version}"
        )

    def session(self) -> AbstractContextManager[None]:
        return driver.explained()

    def available_memory(self) -> AvailableMemory:
        with self.lock, self.session():
            spare = max(0, self._heap.spare() - WORKING_BYTES)
        return AvailableMemory(spare, not self.gpu.has_own_memory, self.gpu.largest_buffer)

    def peak_bytes(self, *, reset: bool = False) -> int:
        with self.lock:
            if reset:
                self._heap.reset_peak()
            return self._heap.peak

    def write(self, buffer: VulkanArray, values: NDArray[Any]) -> None:
        values = np.ascontiguousarray(values, buffer.dtype)
        assert values.nbytes == buffer.nbytes
        self._queue.write(buffer.block, values.reshape(-1).view(np.uint8))

    def read(self, buffer: VulkanArray) -> NDArray[Any]:
        values = np.empty(buffer.shape, buffer.dtype)
        self._queue.read(buffer.block, values.reshape(-1).view(np.uint8))
        return values

    def start(self, *buffers: VulkanArray) -> None:
        self._queue.submit()

    def wait(self, buffers: list[VulkanArray]) -> None:
        self._queue.wait()

    def settle(self, buffers: list[VulkanArray]) -> None:
        self._heap.trim()

    def _allocate(self, size: int) -> Allocation:
        return self._heap.allocate(size)

    def _transfer(self, origin: VulkanArray, target: VulkanArray) -> None:
        self._queue.copy(origin.block, target.block, origin.nbytes)

    def _compile(self, text: source.KernelSource, instance: KernelInstance) -> Any:
        return self._pipelines.create(compiler.module(text, instance, self.target))

    def _load(self, instance: KernelInstance, compiled: Any) -> Any:
        return compiled

    def _enqueue(self, launch: KernelLaunch) -> None:
        self._queue.launch(self._checked(launch))

    def _replayer(self, launches: Sequence[KernelLaunch]) -> Callable[[], None]:
        return self._queue.record([self._checked(launch) for launch in launches]).replay

    def _checked(self, launch: KernelLaunch) -> KernelLaunch:
        """Return a launch unless it is too large, which a driver would not report."""
        for count, most in zip(launch.threadgroups, self.gpu.most_threadgroups, strict=True):
            if count > most:
                raise BackendError(
                    f"{self.name} launches {most:,} threadgroups in a row at most, and this needs "
                    f"{count:,}. Use --backend cpu."
                )
        return launch

    def _fma_is_fused(self) -> bool:
        x = 1 + np.arange(1, 64, 2, dtype=np.float32) / 2**12  # No square of these fits a float.
        call = make_call("fused", (32,), 32, [((32,), "float32")], THREADS=32)
        (found,) = self.launch(call, [self.upload(x)])
        return np.array_equal(self.read(found), arithmetic.fma(x, x, -np.ones_like(x)))
