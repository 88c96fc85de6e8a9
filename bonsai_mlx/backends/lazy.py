"""MLX's lazy arrays as a device's memory, for the `metal` and `mlx` backends."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.protocol import AvailableMemory, StepLimits
from bonsai_mlx.base.errors import BackendError

# macOS aborts GPU work that runs for too long. The multiply-adds of one layer's attention should
# take an M4 Pro about 70 ms, by an estimate.
STEP_LIMITS = StepLimits(tokens=256, attention=2**36)

_FREED_BYTES_KEPT = 1 << 29  # MLX would otherwise keep freed buffers up to most of memory.
_WORKING_BYTES = 1 << 30  # Left out of budgets: those freed buffers, activations and logits.

_WATCHDOG = (
    "macOS stopped the GPU's work because it held up the display. Close other programs that use "
    "the GPU and try again, or use --backend cpu."
)
_NO_MEMORY = (
    "The GPU ran out of memory. Close other programs that use it, or lower --context or "
    "--kv-memory."
)
# Each cause, by the words in which Metal or MLX reports it.
_CAUSES = {
    "Impacting Interactivity": _WATCHDOG,
    "GPU Timeout Error": _WATCHDOG,
    "Insufficient Memory": _NO_MEMORY,
    "[malloc] Unable to allocate": _NO_MEMORY,
}


def has_metal() -> bool:
    """Whether MLX can use a GPU. On a Mac, `is_available` is true even where it cannot."""
    return mx.metal.is_available() and mx.device_count(mx.gpu) > 0


def _working_set() -> int:
    """The bytes that Metal can keep in memory. MLX hands out more, which then swap or fail."""
    return int(mx.device_info()["max_recommended_working_set_size"])


@cache
def _stream() -> mx.Stream:
    """Our only stream. Unlike MLX's default streams it serves any thread, one at a time.

    We wire no memory, because freeing wired buffers is a reported trigger of kernel panics. A limit
    of just the weights' size would not do: MLX wires whichever buffers fit under the limit, so KV
    pools would take the place of a model that was closed.
    """
    if has_metal():
        mx.set_cache_limit(_FREED_BYTES_KEPT)
        # Past this limit, MLX lets running work finish and free its buffers before it adds more.
        mx.set_memory_limit(min(mx.get_memory_limit(), _working_set() - _FREED_BYTES_KEPT))
    return mx.new_thread_unsafe_stream(mx.default_device())


@cache
def _late_writes_work() -> bool:
    """Whether a graph sees what is written into one of its inputs after it was built."""
    ids = mx.array(np.zeros(8, np.int32))
    result, view = ids + 1, np.asarray(ids)
    if view.flags.writeable:
        view[0] = 6
    return bool(result[0].item() == 7)


def silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


def _explained(error: Exception) -> str:
    """Shorten MLX's error, and put its cause and remedy first if they are known."""
    lines = str(error).splitlines()  # A compiler's warnings would crowd out its errors.
    gist = " ".join([*lines[:1], *(line for line in lines[1:] if "error" in line)])
    causes = [cause for words, cause in _CAUSES.items() if words in gist]
    return " ".join([*causes[:1], f"MLX failed: {gist[:600]}"])


class MlxMemory:
    """A device's Memory, made of MLX arrays. Work is built as a graph, and runs at `start`."""

    lock = threading.RLock()  # Shared by all instances, as the stream is.

    @contextmanager
    def session(self) -> Iterator[None]:
        try:
            with mx.stream(_stream()):
                yield
        except (RuntimeError, ValueError) as error:  # A failed compile or launch, or no memory.
            raise BackendError(_explained(error)) from error

    @property
    def lazy(self) -> bool:
        return _late_writes_work()

    def upload(self, values: NDArray[Any]) -> mx.array:
        return mx.array(values)

    def write(self, buffer: mx.array, values: NDArray[Any]) -> None:
        np.asarray(buffer)[...] = values

    def take(self, buffer: mx.array, rows: mx.array, width: int) -> mx.array:
        taken = mx.take(buffer.reshape(-1, width), rows, axis=0)
        return taken.reshape(-1, *buffer.shape[1:])

    def scatter(self, pool: mx.array, indexes: mx.array, words: mx.array) -> mx.array:
        return mx.put_along_axis(pool, indexes, words, axis=0)

    def copy(self, buffer: mx.array, into: mx.array | None = None) -> mx.array:
        return buffer

    def start(self, *buffers: mx.array) -> None:
        mx.async_eval(*buffers)  # type: ignore[no-untyped-call]

    def run_in_stages(self, stages: Iterable[list[mx.array]]) -> None:
        running: list[mx.array] = []
        for stage in stages:
            self.start(*stage)
            mx.eval(running)
            running = stage

    def wait(self, buffers: list[mx.array]) -> None:
        mx.eval(buffers)

    def read(self, buffer: mx.array) -> NDArray[Any]:
        mx.eval(buffer)  # Otherwise a failure would surface inside NumPy, and abort the process.
        return np.array(buffer)

    def drain(self) -> None:
        """Wait for Metal's completion handlers, which may hold the inputs after `eval` returns."""
        mx.synchronize()

    def settle(self, buffers: list[mx.array]) -> None:
        mx.eval(buffers)
        mx.synchronize()
        mx.clear_cache()

    def address(self, buffer: mx.array) -> int:
        mx.eval(buffer)
        return int(np.asarray(buffer).ctypes.data)

    def available_memory(self) -> AvailableMemory | None:
        if not has_metal():
            return None
        free = _working_set() - _WORKING_BYTES - mx.get_active_memory()
        return AvailableMemory(max(0, free), shared=True)

    def peak_bytes(self, *, reset: bool = False) -> int:
        if reset:
            mx.reset_peak_memory()
        return mx.get_peak_memory()

    def sweep(self, buffer: mx.array) -> None:
        mx.eval(buffer.sum())
