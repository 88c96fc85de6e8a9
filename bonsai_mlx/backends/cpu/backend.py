"""The CPU backend, which records each forward pass once and replays it in C."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from bonsai_mlx.backends.cpu import _native, layouts
from bonsai_mlx.backends.cpu.encoder import CpuEncoderOps
from bonsai_mlx.backends.cpu.memory import Arena, Buffer, allocate
from bonsai_mlx.backends.cpu.recorder import PANEL, QTYPES, Panels, Recorder, Rows, Scratch, padded
from bonsai_mlx.backends.encoder import EncoderOps
from bonsai_mlx.backends.protocol import Forward, Launch, StepLimits
from bonsai_mlx.backends.state import PageContents, Precision, Recurrence, StateLayout
from bonsai_mlx.backends.step import Indexes, Span, Step
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, common_qtype, stack

# Recordings to keep. A model that drafts and embeds has six passes, in up to two precisions.
_RECORDINGS = 16


class _Recording(NamedTuple):
    """A pass that C can replay, and the buffer in which its result lands."""

    program: "_native.Program"
    results: Floats
    selects: bool  # Whether `results` has a row for each output, and not for each token.


class CpuBackend:
    """Holds a model's weights, KV pages and slots in ordinary memory. See `Backend`."""

    step_limits = StepLimits(128)
    asynchronous = False

    def __init__(self, state: StateLayout, tier: str, threads: int) -> None:
        self.name = f"cpu:{tier}"
        self._state = state
        self._recurrence = state.recurrence or Recurrence(0, 0, 0)
        self._device = start_device(tier, threads)
        self._arena = Arena()
        self._pages = {precision: _pool(state.page_bytes(precision)) for precision in Precision}
        self._slots = _pool(state.slot_bytes)
        scratch: Scratch = {}
        self._recording = lru_cache(_RECORDINGS)(partial(_record, self.step_limits.tokens, scratch))

    def matrix(self, parts: Sequence[Matrix], rotation: Hadamard | None = None) -> Panels:
        if any(part.rows % PANEL for part in parts[:-1]):
            parts = [stack(parts)]
        qtype, rows, columns = common_qtype(parts), sum(p.rows for p in parts), parts[0].columns
        rest = buffer = self._arena.take(qtype.size(padded(rows) * columns))
        for part in parts:
            pack(self._device, part.widened(qtype), rest)
            rest = rest[qtype.size(part.rows * columns) :]
        return Panels(qtype, rows, columns, buffer, rotation)

    def vector(self, values: Floats) -> Rows:
        return Rows(len(values), values.view(np.uint8))

    def prepare(self, step: Step, forward: Forward[Rows, Rows, Panels]) -> Launch:
        program, results, selects = self._recording(forward, step.precision)
        pages = tuple(self._pages[step.precision][page] for page in step.pages.tolist())
        indexes = (step.positions, step.first_pages, step.outputs)
        given = None if step.given is None else np.ascontiguousarray(step.given, np.float32)
        # A step without pages keeps no state, so it must not make a slot.
        spans = step.spans if self._state.recurrence and pages else ()
        slots = _span_table(spans), tuple(self._slots[span.slot] for span in spans)

        def compute(ids: Indexes) -> Floats:
            _native.run(self._device, program, ids, *indexes, step.rope_table, pages, given, *slots)
            return results[: len(step.outputs if selects else ids)].copy()

        return lambda ids: partial(compute, ids)

    def encoder_ops(self) -> EncoderOps:
        return CpuEncoderOps(self._device, self.matrix)

    def copy_page(self, precision: Precision, source: int, target: int) -> None:
        self._pages[precision][target][:] = self._pages[precision][source]

    def free_page(self, precision: Precision, page: int) -> None:
        self._pages[precision].pop(page, None)

    def read_page(self, precision: Precision, page: int) -> PageContents:
        return layouts.read_page(self._state, precision, self._pages[precision][page])

    def write_page(self, precision: Precision, page: int, contents: PageContents) -> None:
        layouts.write_page(precision, self._pages[precision][page], contents)

    def copy_slot(self, source: int, target: int) -> None:
        self._slots[target][:] = self._slots[source]

    def free_slot(self, slot: int) -> None:
        self._slots.pop(slot, None)

    def read_slot(self, slot: int) -> Floats:
        return layouts.read_slot(self._recurrence, self._slots[slot])

    def write_slot(self, slot: int, parts: Floats) -> None:
        layouts.write_slot(self._recurrence, self._slots[slot], parts)

    def free_all(self) -> None:
        for pool in (*self._pages.values(), self._slots):
            pool.clear()


def _pool(size: int) -> dict[int, Buffer]:
    """Buffers of one size by their numbers, each allocated when it is first used."""
    return defaultdict(partial(allocate, size, huge_pages=True))


def start_device(tier: str, threads: int) -> "_native.Device":
    """Start a pool of threads that run this tier's kernels."""
    try:
        return _native.device(tier, threads)
    except OSError as cause:
        raise BackendError(f"The system refused: {cause}. Lower --threads.") from None


def pack(device: "_native.Device", matrix: Matrix, panels: Buffer) -> None:
    """Write a matrix into `panels`, in the kernels' layout."""
    codes = matrix.data[..., None].view(np.uint8) if matrix.qtype.dense else matrix.data
    _native.pack(
        device, QTYPES[matrix.qtype], codes, matrix.scales[..., None].view(np.uint8), panels
    )


def _record(
    capacity: int, scratch: Scratch, forward: Forward[Rows, Rows, Panels], precision: Precision
) -> _Recording:
    recorder = Recorder(capacity, precision, scratch)
    last = forward(recorder)
    results = last.buffer.view(np.float32).reshape(capacity, -1)[:, : last.width]
    return _Recording(_native.program(tuple(recorder.ops), capacity), results, recorder.selects)


def _span_table(spans: Sequence[Span]) -> Indexes:
    """Return the spans as an array of the `span` of csrc/ops.h."""
    table, token, row = [], 0, 0
    for span in spans:
        count = span.stop - span.start
        table.append((token, count, row, span.replayed, span.pending, span.fresh))
        token, row = token + count, row + span.replayed + count
    return np.array(table, np.int32)
