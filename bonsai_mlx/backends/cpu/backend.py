"""Holds a model's weights, KV pages and slots, and runs recorded passes over them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bonsai_mlx.backends.cpu import _native, layouts
from bonsai_mlx.backends.cpu.memory import Arena, Buffer, allocate
from bonsai_mlx.backends.cpu.recorder import KINDS, PANEL, Panels, Recorder, Rows, Scratch, padded
from bonsai_mlx.backends.protocol import Forward, Launch, StepLimits
from bonsai_mlx.backends.state import Precision, Recurrence, StateLayout
from bonsai_mlx.backends.step import Indexes, Span, Step
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, common_qtype, stack

_RECORDINGS = 16  # A model that drafts and embeds has five passes, in up to three precisions.


class _Recording(NamedTuple):
    program: "_native.Program"
    results: Floats
    selects: bool


class CpuBackend:
    step_limits = StepLimits(128)
    asynchronous = False

    def __init__(self, state: StateLayout, tier: str, threads: int) -> None:
        self.name = f"cpu:{tier}"
        self._state = state
        self._recurrence = state.recurrence or Recurrence(0, 0, 0)
        try:
            self._device = _native.device(tier, threads)
        except OSError as cause:
            raise BackendError(f"The system refused: {cause}. Lower --threads.") from None
        self._arena = Arena()
        self._pages: dict[tuple[Precision, int], Buffer] = {}
        self._slots: dict[int, Buffer] = {}
        self._scratch = Scratch()
        self._recordings: dict[tuple[object, Precision], _Recording] = {}  # The last used is last.

    def matrix(self, parts: Sequence[Matrix], rotation: Hadamard | None = None) -> Panels:
        if any(part.rows % PANEL for part in parts[:-1]):
            parts = [stack(parts)]
        qtype, rows, columns = common_qtype(parts), sum(p.rows for p in parts), parts[0].columns
        rest = buffer = self._arena.take(qtype.size(padded(rows) * columns))
        for part in (part.widened(qtype) for part in parts):
            codes = part.data[..., None].view(np.uint8) if qtype.dense else part.data
            scales = part.scales[..., None].view(np.uint8)
            _native.pack(self._device, KINDS[qtype], codes, scales, rest)
            rest = rest[qtype.size(part.rows * columns) :]
        return Panels(qtype, rows, columns, buffer, rotation)

    def vector(self, values: Floats) -> Rows:
        return Rows(len(values), values.view(np.uint8))

    def prepare(self, step: Step, forward: Forward[Rows, Rows, Panels]) -> Launch:
        program, results, selects = self._recording(forward, step.precision)
        pages = tuple(self._page(step.precision, page) for page in step.pages.tolist())
        indexes = (step.positions, step.first_pages, step.outputs)
        given = None if step.given is None else np.ascontiguousarray(step.given, np.float32)
        # A step without pages keeps no state, so it must not make a slot.
        spans = step.spans if self._state.recurrence and pages else ()
        slots = _span_table(spans), tuple(self._slot(span.slot) for span in spans)

        def compute(ids: Indexes) -> Floats:
            _native.run(self._device, program, ids, *indexes, step.rope_table, pages, given, *slots)
            return results[: len(step.outputs if selects else ids)].copy()

        return lambda ids: partial(compute, ids)

    def copy_page(self, precision: Precision, source: int, target: int) -> None:
        self._page(precision, target)[:] = self._page(precision, source)

    def free_page(self, precision: Precision, page: int) -> None:
        self._pages.pop((precision, page), None)

    def read_page(self, precision: Precision, page: int) -> Matrix:
        return layouts.read_page(self._state, precision.qtype, self._page(precision, page))

    def write_page(self, precision: Precision, page: int, rows: Matrix) -> None:
        layouts.write_page(self._state, self._page(precision, page), rows)

    def copy_slot(self, source: int, target: int) -> None:
        self._slot(target)[:] = self._slot(source)

    def free_slot(self, slot: int) -> None:
        self._slots.pop(slot, None)

    def read_slot(self, slot: int) -> Floats:
        return layouts.read_slot(self._recurrence, self._slot(slot))

    def write_slot(self, slot: int, parts: Floats) -> None:
        layouts.write_slot(self._recurrence, self._slot(slot), parts)

    def free_pages(self) -> None:
        self._pages.clear()
        self._slots.clear()

    def _slot(self, slot: int) -> Buffer:
        if slot not in self._slots:
            self._slots[slot] = allocate(self._state.slot_bytes, huge_pages=True)
        return self._slots[slot]

    def _page(self, precision: Precision, page: int) -> Buffer:
        if (precision, page) not in self._pages:
            self._pages[precision, page] = allocate(
                self._state.page_bytes(precision), huge_pages=True
            )
        return self._pages[precision, page]

    def _recording(self, forward: Forward[Rows, Rows, Panels], precision: Precision) -> _Recording:
        if not (recording := self._recordings.pop((forward, precision), None)):
            tokens = self.step_limits.tokens
            recorder = Recorder(tokens, precision, self._scratch)
            last = forward(recorder)
            results = last.buffer.view(np.float32).reshape(tokens, -1)[:, : last.width]
            program = _native.program(tuple(recorder.ops), tokens)
            recording = _Recording(program, results, recorder.selects)
        self._recordings[forward, precision] = recording
        if len(self._recordings) > _RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        return recording


def _span_table(spans: Sequence[Span]) -> Indexes:
    """A `span` of csrc/ops.h for each."""
    table, token, row = [], 0, 0
    for span in spans:
        count = span.stop - span.start
        table.append((token, count, row, span.replayed, span.pending, span.fresh))
        token, row = token + count, row + span.replayed + count
    return np.array(table, np.int32)
