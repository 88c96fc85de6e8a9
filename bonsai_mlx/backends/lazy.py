"""MLX's lazy arrays as a device's memory, for the `metal` and `mlx` backends."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base.errors import BackendError

STEP_TOKENS = 256  # macOS aborts GPU work that runs for too long.
_FREED_BYTES_KEPT = 1 << 29  # MLX would otherwise keep freed buffers up to most of memory.


def has_metal() -> bool:
    """In a Mac's build the first is always true, even where the process may use no GPU."""
    return mx.metal.is_available() and mx.device_count(mx.gpu) > 0


@cache
def _stream() -> mx.Stream:
    """MLX's usual streams belong to one thread. This one serves any, as long as they take turns."""
    if has_metal():
        mx.set_cache_limit(_FREED_BYTES_KEPT)
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
    return mx.new_thread_unsafe_stream(mx.default_device())


@cache
def _late_writes_work() -> bool:
    """Whether a graph sees what is written into one of its inputs after it was built."""
    ids = mx.array(np.zeros(8, np.int32))
    result, view = ids + 1, np.asarray(ids)
    if view.flags.writeable:
        view[0] = 6
    return bool(result[0].item() == 7)


class MlxMemory:
    lock = threading.RLock()  # One for all, since they share a stream.

    @contextmanager
    def session(self) -> Iterator[None]:
        try:
            with mx.stream(_stream()):
                yield
        except (RuntimeError, ValueError) as error:  # A failed compile or launch, or no memory.
            lines = str(error).splitlines()  # A compiler's warnings would crowd out its errors.
            gist = " ".join([*lines[:1], *(line for line in lines[1:] if "error" in line)])
            raise BackendError(f"MLX failed: {gist[:600]}") from error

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

    def scatter(self, pool: mx.array, places: mx.array, words: mx.array) -> mx.array:
        return mx.put_along_axis(pool, places, words, axis=0)

    def copy(self, buffer: mx.array, into: mx.array | None = None) -> mx.array:
        return buffer

    def start(self, *buffers: mx.array) -> None:
        mx.async_eval(*buffers)  # type: ignore[no-untyped-call]

    def read(self, buffer: mx.array) -> NDArray[Any]:
        mx.eval(buffer)  # Or a failure would surface inside NumPy, where it aborts the process.
        return np.array(buffer)

    def drain(self) -> None:
        """`eval` can return while Metal's completion handlers still hold the inputs."""
        mx.synchronize()

    def settle(self, buffers: list[mx.array]) -> None:
        mx.eval(buffers)
        mx.synchronize()
        mx.clear_cache()

    def address(self, buffer: mx.array) -> int:
        mx.eval(buffer)
        return int(np.asarray(buffer).ctypes.data)

    def own_memory(self) -> None:
        return None

    def peak_bytes(self, *, reset: bool = False) -> int:
        if reset:
            mx.reset_peak_memory()
        return mx.get_peak_memory()

    def sweep(self, buffer: mx.array) -> None:
        mx.eval(buffer.sum())
