"""The base of the GPU and MLX backends, whose KV pools and slots stay on a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain, islice
from typing import Generic

import numpy as np

from bonsai_mlx.backends.gpu.device import Buffer
from bonsai_mlx.backends.gpu.kv_pools import KVPools, Words
from bonsai_mlx.backends.gpu.slots import SlotBuffers
from bonsai_mlx.backends.gpu.tables import at_least_eight
from bonsai_mlx.backends.protocol import Forward, Input, Launch, Weight
from bonsai_mlx.backends.state import PageContents, Precision
from bonsai_mlx.backends.step import Indexes, Step, needs_stages
from bonsai_mlx.base.arrays import Floats

# A Pass that lacks only its token ids: a function from (ids, state) to (logits, new state).
BoundPass = Callable[[Buffer, list[Buffer]], tuple[Buffer, list[Buffer]]]
# The lists whose buffers, end to end, are a step's state. The launch puts the new state in them.
StateLists = list[list[Buffer]]
Binding = tuple[BoundPass, StateLists]


class PooledBackend(ABC, Generic[Input, Weight]):
    """Runs steps on a device and keeps their state. Subclasses supply the operations."""

    asynchronous = True

    def __init__(self, pools: KVPools, slots: SlotBuffers) -> None:
        self.state, self.memory, self.pools, self.slots = pools.state, pools.memory, pools, slots

    @abstractmethod
    def _bind(self, step: Step, forward: Forward[Buffer, Input, Weight]) -> Binding:
        """Return the pass and the state for a step whose pages are given as page numbers."""

    @abstractmethod
    def _to_words(self, precision: Precision, contents: PageContents) -> Words:
        """Convert a page to the pools' layout, [layers, words]."""

    @abstractmethod
    def _to_contents(self, precision: Precision, words: Words) -> PageContents: ...

    def _start(self, logits: Buffer, state: list[Buffer]) -> None:
        """Start a step that is not run in stages."""
        self.memory.start(logits, *state)

    def _finish(self) -> None:
        """Clean up once a step's logits have been read."""
        self.memory.drain()

    def vector(self, values: Floats) -> Buffer:
        with self.memory.lock, self.memory.session():
            return self.memory.upload(values)

    def prepare(self, step: Step, forward: Forward[Buffer, Input, Weight]) -> Launch:
        """Prepare a step. A lazy device builds all of it now, and the launch fills in the ids.

        The launch itself must wait for the previous step's logits: running work holds on to its
        pools, and a pool that is held elsewhere is copied instead of written.
        """
        memory, staged = self.memory, needs_stages(step.spans)
        with memory.lock, memory.session():
            self._make_room_for(span.slot for span in step.spans if span.pages)
            bound, lists = self._bind(self._with_page_numbers(step), forward)
            ids = memory.upload(at_least_eight(np.zeros_like(step.positions)))
            built = bound(ids, list(chain(*lists))) if memory.lazy else None

        def launch(tokens: Indexes) -> Callable[[], Floats]:
            padded = at_least_eight(tokens)
            with memory.lock, memory.session():
                if built:
                    memory.write(ids, padded)
                    logits, state = built
                else:
                    logits, state = bound(memory.upload(padded), list(chain(*lists)))
                new_state = iter(state)
                for buffers in lists:
                    buffers[:] = islice(new_state, len(buffers))
                if not staged:
                    self._start(logits, state)
            awaited = [logits]  # A list, so that an interrupt can let go of the logits.

            def wait() -> Floats:
                with memory.lock, memory.session():
                    if staged:
                        self._run_by_layers(step, awaited, lists)
                    result = memory.read(awaited[0])[: len(step.outputs)]
                    self._finish()
                    return result

            return wait

        return launch

    def copy_page(self, precision: Precision, source: int, target: int) -> None:
        with self.memory.lock, self.memory.session():
            self.pools.copy(precision, source, target)

    def free_page(self, precision: Precision, page: int) -> None:
        self.pools.free(precision, page)

    def read_page(self, precision: Precision, page: int) -> PageContents:
        with self.memory.lock, self.memory.session():
            return self._to_contents(precision, self.pools.read(precision, page))

    def write_page(self, precision: Precision, page: int, contents: PageContents) -> None:
        with self.memory.lock, self.memory.session():
            self.pools.write(precision, page, self._to_words(precision, contents))

    def copy_slot(self, source: int, target: int) -> None:
        with self.memory.lock, self.memory.session():
            self._make_room_for([source, target])
            self.slots.copy(source, target)

    def free_slot(self, slot: int) -> None:
        self.slots.free(slot)

    def read_slot(self, slot: int) -> Floats:
        with self.memory.lock, self.memory.session():
            return self.slots.read(slot)

    def write_slot(self, slot: int, parts: Floats) -> None:
        with self.memory.lock, self.memory.session():
            self._make_room_for([slot])
            self.slots.write(slot, parts)

    def free_all(self) -> None:
        self.pools.clear()
        self.slots.clear()

    def _state_lists(self, step: Step) -> StateLists:
        """Return the KV pools, and then each span's slot. A step with no pages has no state."""
        if not len(step.pages):
            return []
        slots = [self.slots.buffers(span.slot) for span in step.spans]
        return [self.pools.layers(step.precision), *slots]

    def _run_by_layers(self, step: Step, awaited: list[Buffer], lists: StateLists) -> None:
        """Run a step in stages, each of which ends with one layer's new state.

        Left to itself, MLX would put several layers into a command buffer, which macOS may abort
        for its length, and would allocate the activations of ten such buffers ahead.
        """
        pools = self.pools.layers(step.precision)
        stages = self.slots.parts(step.spans[0].slot) or [[pool] for pool in pools]
        stages.append([*awaited, *chain(*lists)])
        try:
            self.memory.run_in_stages(stages)
        except BaseException:
            # A notebook keeps the traceback. Were the pools held by its frames, or by logits that
            # are never computed, the next step would copy them.
            for buffers in (*stages, awaited):
                buffers.clear()
            raise

    def _make_room_for(self, slots: Iterable[int]) -> None:
        """Shrink the KV pools if these slots need the memory. Freeing pages alone does not."""
        self.pools.reserve(self.slots.count_with(slots) * self.state.slot_bytes)

    def _with_page_numbers(self, step: Step) -> Step:
        """Return the step with each of the engine's page ids replaced by its page number."""
        numbers = self.pools.page_numbers(step.precision, step.pages.tolist())
        rest = iter(numbers)
        spans = [span._replace(pages=tuple(islice(rest, len(span.pages)))) for span in step.spans]
        return replace(step, spans=spans, pages=np.array(numbers, np.int32))
