"""What the two MLX backends share: one lazy graph for each step, over KV pools written in place."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Generic

import mlx.core as mx
import numpy as np

from bonsai_mlx.backends.protocol import Forward, Input, Launch, Ops, Weight
from bonsai_mlx.backends.step import Indexes, Step, page_bytes
from bonsai_mlx.errors import BackendError
from bonsai_mlx.formats.config import Config
from bonsai_mlx.formats.matrix import Floats

_FREED_BYTES_KEPT = 1 << 29  # MLX would otherwise keep freed buffers up to most of memory.

_lock = threading.RLock()


@cache
def _stream() -> mx.Stream:
    """MLX's usual streams belong to one thread. This one serves any, as long as they take turns."""
    if mx.metal.is_available():
        mx.set_cache_limit(_FREED_BYTES_KEPT)
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
    return mx.new_thread_unsafe_stream(mx.default_device())


@contextmanager
def on_stream() -> Iterator[None]:
    """Surround all MLX work with this."""
    with _lock:
        try:
            with mx.stream(_stream()):
                yield
        except (RuntimeError, ValueError) as error:  # A failed compile or launch, or no memory.
            raise BackendError(f"MLX failed: {str(error).strip()[:600]}") from error


def _finish(arrays: mx.array | list[mx.array]) -> None:
    """`eval` can return while Metal's completion handlers still hold the pools."""
    mx.eval(arrays)
    mx.synchronize()


def small_array(values: Indexes) -> mx.array:
    """Pad to 8 elements: MLX passes a shorter array to a kernel in another address space."""
    return mx.array(np.concatenate([values, np.zeros(max(0, 8 - len(values)), np.int32)]))


@cache
def late_writes_work() -> bool:
    """Whether a graph sees what is written into one of its inputs after it was built."""
    with on_stream():
        ids = small_array(np.zeros(1, np.int32))
        result, view = ids + 1, np.asarray(ids)
        if view.flags.writeable:
            view[0] = 6
        return bool(result[0].item() == 7)


class LazyBackend(ABC, Generic[Input, Weight]):
    step_tokens = 256  # macOS aborts GPU work that runs for too long.

    def __init__(self, config: Config, *, overlap: bool = True) -> None:
        self.config = config
        self.asynchronous = overlap and late_writes_work()
        self._pools: dict[int, list[mx.array]] = {}  # For each precision, each layer's words.
        self._used: dict[int, set[int]] = defaultdict(set)

    @abstractmethod
    def ops(self, step: Step, ids: mx.array, pools: list[mx.array]) -> Ops[mx.array, Input, Weight]:
        """The operations replace each of `pools` with its successor."""

    def vector(self, values: Floats) -> mx.array:
        return mx.array(values)

    def prepare(self, step: Step, forward: Forward[mx.array, Input, Weight]) -> Launch:
        """Build the graph on a buffer of ids that is filled in only at the launch.

        The launch itself must wait for the previous step's logits: running work holds on to its
        pools, and MLX copies an array that is held elsewhere instead of writing into it.
        """
        ids = small_array(np.zeros_like(step.positions))

        def build(ids: mx.array) -> tuple[mx.array, list[mx.array]]:
            with on_stream():
                pools = self._grown(step.kv_bits, int(step.pages.max()) + 1)
                return forward(self.ops(step, ids, pools)), pools

        graph = build(ids) if self.asynchronous else None

        def launch(tokens: Indexes) -> Callable[[], Floats]:
            self._used[step.kv_bits].update(step.written_pages.tolist())
            if graph:
                np.asarray(ids)[: len(tokens)] = tokens
            logits, self._pools[step.kv_bits] = graph or build(small_array(tokens))
            with on_stream():
                mx.async_eval(logits)  # type: ignore[no-untyped-call]

            def wait() -> Floats:
                with on_stream():
                    _finish(logits)
                    return np.array(logits)[: len(step.outputs)]

            return wait

        return launch

    def copy_page(self, kv_bits: int, source: int, target: int) -> None:
        words = self._page_words(kv_bits)
        self._used[kv_bits].add(target)
        with on_stream():
            pools = self._pools[kv_bits] = self._grown(kv_bits, target + 1)
            places = mx.arange(words)
            copies = [mx.take(pool, places + source * words) for pool in pools]
            _finish(copies)  # Or they would hold the pools during the write.
            places += target * words
            pools[:] = [
                mx.put_along_axis(p, places, c, 0) for p, c in zip(pools, copies, strict=True)
            ]
            _finish(pools)

    def free_page(self, kv_bits: int, page: int) -> None:
        """A pool cannot shrink, but it can go once none of its pages is in use."""
        self._used[kv_bits].discard(page)
        if not self._used[kv_bits]:
            self._pools.pop(kv_bits, None)

    def _page_words(self, kv_bits: int) -> int:
        return page_bytes(self.config, kv_bits) // self.config.layers // 2

    def _grown(self, kv_bits: int, pages: int) -> list[mx.array]:
        """Return the pools with room for `pages`. Growth is the only time that they are copied."""
        pools = self._pools.get(kv_bits) or [mx.zeros(0, mx.uint16)] * self.config.layers
        words = self._page_words(kv_bits)
        held = pools[0].size // words
        if pages <= held:
            return list(pools)
        more = max(pages - held, 4, min(held // 2, 64)) * words
        return [mx.concatenate([pool, mx.zeros(more, mx.uint16)]) for pool in pools]
