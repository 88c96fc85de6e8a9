"""An NVIDIA card as a Device. Work goes onto its stream as soon as it is asked for."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from bonsai_mlx.backends.cuda import compiler
from bonsai_mlx.backends.cuda.driver import Card, checked
from bonsai_mlx.backends.cuda.graph import KernelLaunch, Recording
from bonsai_mlx.backends.cuda.memory import CudaArray, DeviceAllocation
from bonsai_mlx.backends.gpu import source
from bonsai_mlx.backends.gpu.device import Buffer, KernelCall, KernelInstance, Pass, Shape
from bonsai_mlx.backends.gpu.geometry import make_call, round_up
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.protocol import AvailableMemory, StepLimits
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BackendError

_THREADS = 256  # For the kernels that only move data.
_WORKING_BYTES = 1 << 30  # Left out of budgets: activations, logits and the driver's own needs.
_POOL = cu.CUmemPool_attribute


class CudaDevice:
    """The first visible card, with kernels compiled by NVRTC and steps replayed as CUDA graphs."""

    lazy, virtual, step_limits = False, False, StepLimits(512)
    # Untimed. A card has many more cores than a Mac, so the threadgroups are small.
    default = Variant(int8=True, gemv_rows=16, gemm_tokens=64, heads_together=1, early_start=False)

    def __init__(self, kernels: Path, make_compiler: Callable[[int], Any] = compiler.Nvrtc) -> None:
        self._card, self._folders = Card(), (compiler.FOLDER, kernels)
        self._compiler, self.lock = make_compiler(self._card.chip), threading.RLock()
        self._functions: dict[KernelInstance, Any] = {}
        self._recording: Recording | None = None
        self._scratch = weakref.WeakValueDictionary[tuple[int, int], DeviceAllocation]()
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
        return AvailableMemory(max(0, int(free) - _WORKING_BYTES), shared=False)

    def peak_bytes(self, *, reset: bool = False) -> int:
        if reset:
            self._set(_POOL.CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)
        with self.lock, self.session():
            which = _POOL.CU_MEMPOOL_ATTR_USED_MEM_HIGH
            return int(checked(cu.cuMemPoolGetAttribute(self._card.pool, which)))

    def upload(self, values: NDArray[Any]) -> CudaArray:
        buffer = self._empty(values.shape, values.dtype)
        self.write(buffer, values)
        return buffer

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

    def take(self, buffer: CudaArray, rows: CudaArray, width: int) -> CudaArray:
        words, (count,) = width * buffer.dtype.itemsize // 4, rows.shape
        by_row = CudaArray(buffer.block, (buffer.nbytes // 4 // words, words), np.dtype(np.uint32))
        rest = buffer.shape[1:]
        outputs = [((count * width // math.prod(rest), *rest), buffer.dtype.name)]
        call = make_call("take", (_THREADS * count,), _THREADS, outputs, THREADS=_THREADS)
        return self.launch(call, [by_row, rows])[0]

    def scatter(self, pool: CudaArray, indexes: CudaArray, words: CudaArray) -> CudaArray:
        grid = (round_up(indexes.shape[0], _THREADS),)
        self._run(
            make_call("scatter", grid, _THREADS, [], THREADS=_THREADS), [indexes, words, pool]
        )
        return pool

    def copy(self, buffer: CudaArray, into: CudaArray | None = None) -> CudaArray:
        """Copy with a kernel, so that a recording can hold the copy."""
        into = into or self._empty(buffer.shape, buffer.dtype)
        grid = (round_up(-(-buffer.shape[0] // 8), _THREADS),)
        self._run(make_call("copy", grid, _THREADS, [], THREADS=_THREADS, EACH=8), [buffer, into])
        return into

    def sweep(self, buffer: CudaArray) -> None:
        threads = buffer.nbytes // 16 // 64
        call = make_call("sweep", (threads,), _THREADS, [((threads,), "uint32")], EACH=64)
        self.launch(call, [buffer])
        self._card.wait()

    def start(self, *buffers: CudaArray) -> None:
        """Do nothing, since every launch starts at once."""

    def run_in_stages(self, stages: Iterable[list[CudaArray]]) -> None:
        """Do nothing: launches have started, and each reuses memory that earlier launches free."""

    def wait(self, buffers: list[CudaArray]) -> None:
        self._card.wait()

    def drain(self) -> None:
        """Do nothing, since finished work holds no buffers."""

    def settle(self, buffers: list[CudaArray]) -> None:
        self._card.wait()
        checked(cu.cuMemPoolTrimTo(self._card.pool, 0))

    def address(self, buffer: CudaArray) -> int:
        return buffer.block.address

    def preload(self, instances: Iterable[KernelInstance]) -> None:
        missing = list(dict.fromkeys(each for each in instances if each not in self._functions))
        with ThreadPoolExecutor(machine.usable_cpus()) as threads:
            cubins = [threads.submit(self._cubin, instance) for instance in missing]
            try:
                for instance, cubin in zip(missing, cubins, strict=True):
                    # If an instance fails, its launch will say why.
                    with suppress(BackendError), self.lock, self.session():
                        self._load(instance, cubin.result())
            finally:
                threads.shutdown(cancel_futures=True)

    def launch(self, call: KernelCall, inputs: Sequence[CudaArray]) -> list[CudaArray]:
        outputs = [self._empty(shape, np.dtype(dtype)) for shape, dtype in call.outputs]
        self._run(call, [*inputs, *outputs])
        return outputs

    def record(self, run: Pass) -> Pass:
        """Return a pass that replays a CUDA graph.

        The graph holds the addresses of the pools and slots without keeping them alive, so it is
        recorded again whenever they change.
        """
        recorded: dict[tuple[int, ...], tuple[Recording, list[CudaArray], CudaArray]] = {}

        def replay(inputs: list[Buffer], state: list[Buffer]) -> tuple[Buffer, list[Buffer]]:
            addresses = tuple(map(self.address, state))
            if addresses not in recorded:
                recorded.clear()
                self._recording = recording = Recording(self._card, self._scratch)
                try:
                    own_inputs = [self._empty(given.shape, given.dtype) for given in inputs]
                    result, _ = run(own_inputs, state)
                finally:
                    self._recording = None
                recording.finish()
                recorded[addresses] = recording, own_inputs, result
            recording, own_inputs, result = recorded[addresses]
            for own, given in zip(own_inputs, inputs, strict=True):
                self._transfer(given, own)
            recording.replay()
            return self._transfer(result, self._empty(result.shape, result.dtype)), state

        return replay

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> CudaArray:
        size = math.prod(shape) * dtype.itemsize
        block = (
            self._recording.lend(size) if self._recording else DeviceAllocation(self._card, size)
        )
        return CudaArray(block, shape, dtype)

    def _transfer(self, origin: CudaArray, target: CudaArray) -> CudaArray:
        """Copy any array on the card, outside any recording."""
        assert target.shape == origin.shape
        ends = target.block.address, origin.block.address
        checked(cu.cuMemcpyDtoDAsync(*ends, origin.nbytes, self._card.stream))
        return target

    def _run(self, call: KernelCall, buffers: Sequence[CudaArray]) -> None:
        """Launch a kernel on its inputs and outputs, or add the launch to the recording."""
        instance, text = call.instance, source.read(self._folders, call.instance.kernel)
        if instance not in self._functions:
            self._load(instance, self._cubin(instance))
        arguments: list[tuple[int, int]] = []
        for name, buffer in zip((*text.inputs, *text.outputs), buffers, strict=True):
            arguments.append((buffer.block.address, 0))
            if name in text.shaped:
                a, b, c, d = (*buffer.shape, 0, 0, 0)[:4]
                arguments.append((a | b << 32, c | d << 32))
        blocks = (call.grid[0] // instance.threads, *call.grid[1:], 1, 1)[:3]
        words = np.array(arguments, np.uint64)
        launch = KernelLaunch(self._functions[instance], blocks, instance.threads, words)
        if self._recording:
            self._recording.launches.append(launch)
            return
        pointers, stream = launch.pointers(), self._card.stream
        geometry = *blocks, instance.threads, 1, 1
        checked(cu.cuLaunchKernel(launch.function, *geometry, 0, stream, pointers.ctypes.data, 0))

    def _cubin(self, instance: KernelInstance) -> bytes:
        text = compiler.translate(source.read(self._folders, instance.kernel), instance)
        return bytes(self._compiler.cubin(text))

    def _load(self, instance: KernelInstance, cubin: bytes) -> None:
        module = checked(cu.cuModuleLoadData(cubin))
        name = compiler.entry_name(instance).encode()
        self._functions[instance] = checked(cu.cuModuleGetFunction(module, name))

    def _set(self, attribute: Any, value: int) -> None:
        """Set an attribute of the card's memory pool."""
        with self.lock, self.session():
            checked(cu.cuMemPoolSetAttribute(self._card.pool, attribute, cu.cuuint64_t(value)))
