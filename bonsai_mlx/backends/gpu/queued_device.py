"""The base of CUDA's and Vulkan's devices, which put each launch on a queue at once."""

import math
import struct
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.gpu import source
from bonsai_mlx.backends.gpu.arrays import Block, DeviceArray, Scratch
from bonsai_mlx.backends.gpu.device import Buffer, KernelCall, KernelInstance, Pass, Shape
from bonsai_mlx.backends.gpu.geometry import make_call, round_up
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BackendError

WORKING_BYTES = 1 << 30  # Left out of budgets: activations, logits and the driver's own needs.
_THREADS = 256  # For the kernels that only move data.


class KernelLaunch(NamedTuple):
    """A launch, in the terms of a driver."""

    function: Any  # What `_load` gave.
    threadgroups: Shape  # In each of three dimensions.
    threads: int  # In a threadgroup.
    arguments: list[bytes]  # For the parameters of `cpp.entry_point`.
    output_bytes: int


class _Recording(NamedTuple):
    """A recorded pass, and all the memory that is its own."""

    replay: Callable[[], None]
    inputs: list[Buffer]
    result: Buffer
    scratch: Scratch[Any]


class QueuedDevice(ABC, Generic[Block]):
    """A GPU that runs its work in order, so that freed memory can be used again at once."""

    lazy = False

    def __init__(self, folders: tuple[Path, ...]) -> None:
        """`folders` hold the kernels' sources."""
        self.lock, self._folders = threading.RLock(), folders
        self._functions: dict[KernelInstance, Any] = {}
        self._shared_scratch = weakref.WeakValueDictionary[tuple[int, int], Block]()
        # While a pass is recorded, its launches are collected and their outputs are scratch.
        self._scratch: Scratch[Block] | None = None
        self._collected: list[KernelLaunch] = []

    @abstractmethod
    def session(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def write(self, buffer: DeviceArray[Block], values: NDArray[Any]) -> None: ...

    @abstractmethod
    def wait(self, buffers: list[Buffer]) -> None: ...

    @abstractmethod
    def _allocate(self, size: int) -> Block: ...

    @abstractmethod
    def _transfer(self, origin: DeviceArray[Block], target: DeviceArray[Block]) -> None:
        """Copy an array within the GPU, outside any recording."""

    @abstractmethod
    def _compile(self, text: source.KernelSource, instance: KernelInstance) -> Any:
        """Compile an instance. Several threads may call this at once, outside any session."""

    @abstractmethod
    def _load(self, instance: KernelInstance, compiled: Any) -> Any:
        """Return the function to launch, given what `_compile` gave."""

    @abstractmethod
    def _enqueue(self, launch: KernelLaunch) -> None: ...

    @abstractmethod
    def _replayer(self, launches: Sequence[KernelLaunch]) -> Callable[[], None]:
        """Return a function that enqueues all of these launches, at little cost."""

    def upload(self, values: NDArray[Any]) -> DeviceArray[Block]:
        buffer = self._empty(values.shape, values.dtype)
        self.write(buffer, values)
        return buffer

    def take(self, buffer: Buffer, rows: Buffer, width: int) -> Buffer:
        words, (count,) = width * buffer.dtype.itemsize // 4, rows.shape
        shape = (buffer.nbytes // 4 // words, words)
        by_row, rest = buffer._replace(shape=shape, dtype=np.dtype(np.uint32)), buffer.shape[1:]
        outputs = [((count * width // math.prod(rest), *rest), buffer.dtype.name)]
        call = make_call("take", (_THREADS * count,), _THREADS, outputs, THREADS=_THREADS)
        return self.launch(call, [by_row, rows])[0]

    def scatter(self, pool: Buffer, indexes: Buffer, words: Buffer) -> Buffer:
        grid = (round_up(indexes.shape[0], _THREADS),)
        call = make_call("scatter", grid, _THREADS, [], THREADS=_THREADS)
        self._run(call, [indexes, words, pool])
        return pool

    def copy(self, buffer: Buffer, into: Buffer | None = None) -> Buffer:
        """Copy with a kernel, so that a recording can hold the copy."""
        into = into or self._empty(buffer.shape, buffer.dtype)
        grid = (round_up(-(-buffer.shape[0] // 8), _THREADS),)
        self._run(make_call("copy", grid, _THREADS, [], THREADS=_THREADS, EACH=8), [buffer, into])
        return into

    def sweep(self, buffer: Buffer) -> None:
        threads = buffer.nbytes // 16 // 64
        call = make_call("sweep", (threads,), _THREADS, [((threads,), "uint32")], EACH=64)
        self.wait(self.launch(call, [buffer]))

    def run_in_stages(self, stages: Iterable[list[Buffer]]) -> None:
        """Do nothing: launches are queued, and each reuses memory that earlier launches free."""

    def drain(self) -> None:
        """Do nothing, since finished work holds no buffers."""

    def address(self, buffer: DeviceArray[Block]) -> int:
        return buffer.block.address

    def preload(self, instances: Iterable[KernelInstance]) -> None:
        missing = list(dict.fromkeys(each for each in instances if each not in self._functions))
        with ThreadPoolExecutor(machine.usable_cpus()) as threads:
            builds = [threads.submit(self._compiled, instance) for instance in missing]
            try:
                for instance, build in zip(missing, builds, strict=True):
                    # If an instance fails, its launch will say why.
                    with suppress(BackendError), self.lock, self.session():
                        self._functions[instance] = self._load(instance, build.result())
            finally:
                threads.shutdown(cancel_futures=True)

    def launch(self, call: KernelCall, inputs: Sequence[Buffer]) -> list[Buffer]:
        outputs = [self._empty(shape, np.dtype(dtype)) for shape, dtype in call.outputs]
        self._run(call, [*inputs, *outputs], sum(output.nbytes for output in outputs))
        return outputs

    def record(self, run: Pass) -> Pass:
        """Return a pass that replays a recording.

        The recording holds the addresses of the pools and slots without keeping them alive, so it
        is made again whenever they change.
        """
        recorded: dict[tuple[int, ...], _Recording] = {}

        def replay(inputs: list[Buffer], state: list[Buffer]) -> tuple[Buffer, list[Buffer]]:
            addresses = tuple(map(self.address, state))
            if addresses not in recorded:
                recorded.clear()
                recorded[addresses] = self._record(run, inputs, state)
            recording = recorded[addresses]
            for given, own in zip(inputs, recording.inputs, strict=True):
                assert given.shape == own.shape
                self._transfer(given, own)
            recording.replay()
            result = self._empty(recording.result.shape, recording.result.dtype)
            self._transfer(recording.result, result)
            return result, state

        return replay

    def _record(self, run: Pass, inputs: list[Buffer], state: list[Buffer]) -> _Recording:
        self._scratch = scratch = Scratch(self._allocate, self._shared_scratch)
        try:
            own_inputs = [self._empty(given.shape, given.dtype) for given in inputs]
            result, _ = run(own_inputs, state)
            return _Recording(self._replayer(self._collected), own_inputs, result, scratch)
        finally:
            self._scratch, self._collected = None, []

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray[Block]:
        size = math.prod(shape) * dtype.itemsize
        block, lease = self._scratch.lend(size) if self._scratch else (self._allocate(size), None)
        return DeviceArray(block, shape, dtype, lease)

    def _run(self, call: KernelCall, buffers: Sequence[Buffer], output_bytes: int = 0) -> None:
        """Launch a kernel on its inputs and outputs, or add the launch to the recording."""
        instance, text = call.instance, source.read(self._folders, call.instance.kernel)
        if instance not in self._functions:
            self._functions[instance] = self._load(instance, self._compiled(instance))
        arguments = []
        for name, buffer in zip((*text.inputs, *text.outputs), buffers, strict=True):
            arguments.append(struct.pack("Q", buffer.block.address))
            if name in text.shaped:
                arguments.append(struct.pack("4I", *(*buffer.shape, 0, 0, 0, 0)[:4]))
        threadgroups = (call.grid[0] // instance.threads, *call.grid[1:], 1, 1)[:3]
        function = self._functions[instance]
        launch = KernelLaunch(function, threadgroups, instance.threads, arguments, output_bytes)
        if self._scratch:
            self._collected.append(launch)
        else:
            self._enqueue(launch)

    def _compiled(self, instance: KernelInstance) -> Any:
        return self._compile(source.read(self._folders, instance.kernel), instance)
