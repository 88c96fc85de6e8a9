"""A backend whose steps run on a device, over KV pools and slots that stay there."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain, islice
from typing import Generic

import numpy as np

from bonsai_mlx.backends.gpu.device import Buffer, Memory
from bonsai_mlx.backends.gpu.pools import Pools, Words
from bonsai_mlx.backends.gpu.slots import Slots
from bonsai_mlx.backends.gpu.tables import at_least_eight
from bonsai_mlx.backends.protocol import Forward, Input, Launch, Weight
from bonsai_mlx.backends.state import Precision, StateLayout
from bonsai_mlx.backends.step import Indexes, Step, needs_stages
from bonsai_mlx.formats.matrix import Floats, Matrix

# Token ids and the state, as a Pass takes it, give the logits and the state's successor.
Bound = Callable[[Buffer, list[Buffer]], tuple[Buffer, list[Buffer]]]
# The lists whose buffers, end to end, are a step's state. The launch puts their successors there.
Holders = list[list[Buffer]]


class PooledBackend(ABC, Generic[Input, Weight]):
    asynchronous = True

    def __init__(self, state: StateLayout, memory: Memory, pools: Pools, slots: Slots) -> None:
        self.state, self.memory, self.pools, self.slots = state, memory, pools, slots

    @abstractmethod
    def _bind(self, step: Step, forward: Forward[Buffer, Input, Weight]) -> tuple[Bound, Holders]:
        """Return the pass for a step whose pages are places in the pools, and its state."""

    @abstractmethod
    def _to_words(self, rows: Matrix) -> Words:
        """A page as the pools hold it, [layers, words]."""

    @abstractmethod
    def _to_rows(self, precision: Precision, words: Words) -> Matrix: ...

    def _start(self, logits: Buffer, state: list[Buffer]) -> None:
        self.memory.start(logits, *state)

    def _finish(self) -> None:
        self.memory.drain()

    def vector(self, values: Floats) -> Buffer:
        with self.memory.lock, self.memory.session():
            return self.memory.upload(values)

    def prepare(self, step: Step, forward: Forward[Buffer, Input, Weight]) -> Launch:
        """A lazy device builds the whole step now, on a buffer of ids that the launch fills in.

        The launch itself must wait for the previous step's logits: running work holds on to its
        pools, and a pool that is held elsewhere is copied instead of written.
        """
        memory, staged = self.memory, needs_stages(step.spans)
        with memory.lock, memory.session():
            self._make_room_for(span.slot for span in step.spans if span.pages)
            bound, holders = self._bind(self._in_pools(step), forward)
            ids = memory.upload(at_least_eight(np.zeros_like(step.positions)))
            built = bound(ids, list(chain(*holders))) if memory.lazy else None

        def launch(tokens: Indexes) -> Callable[[], Floats]:
            with memory.lock, memory.session():
                if built:
                    memory.write(ids, at_least_eight(tokens))
                logits, state = built or bound(
                    memory.upload(at_least_eight(tokens)), list(chain(*holders))
                )
                successors = iter(state)
                for holder in holders:
                    holder[:] = islice(successors, len(holder))
                if not staged:
                    self._start(logits, state)
            awaited = [logits]

            def wait() -> Floats:
                with memory.lock, memory.session():
                    if staged:
                        self._run_by_layers(step, awaited, holders)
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

    def read_page(self, precision: Precision, page: int) -> Matrix:
        with self.memory.lock, self.memory.session():
            return self._to_rows(precision, self.pools.read(precision, page))

    def write_page(self, precision: Precision, page: int, rows: Matrix) -> None:
        with self.memory.lock, self.memory.session():
            self.pools.write(precision, page, self._to_words(rows))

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

    def free_pages(self) -> None:
        self.pools.clear()
        self.slots.clear()

    def _holders(self, step: Step) -> Holders:
        """The pools, and then each span's slot. A step of bare rows has no state."""
        if not len(step.pages):
            return []
        return [
            self.pools.layers(step.precision),
            *(self.slots.buffers(s.slot) for s in step.spans),
        ]

    def _run_by_layers(self, step: Step, awaited: list[Buffer], holders: Holders) -> None:
        """Run a step in stages, each of which ends with one layer's new state.

        Left to itself, MLX would put several layers into a command buffer, which macOS may abort
        for its length, and would allocate the activations of ten such buffers ahead.
        """
        pools = self.pools.layers(step.precision)
        stages = self.slots.parts(step.spans[0].slot) or [[pool] for pool in pools]
        stages.append([*awaited, *chain(*holders)])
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

    def _in_pools(self, step: Step) -> Step:
        slots, spans = self.pools.slots(step.precision, step.pages.tolist()), []
        pages = np.array(slots, np.int32)
        for span in step.spans:
            spans.append(span._replace(pages=tuple(slots[: len(span.pages)])))
            del slots[: len(span.pages)]
        return replace(step, spans=spans, pages=pages)
