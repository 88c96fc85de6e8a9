"""Holds a model's weights and KV pages, and runs recorded passes over them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from bonsai_mlx.backends.cpu import _native
from bonsai_mlx.backends.cpu.memory import Arena, Buffer
from bonsai_mlx.backends.cpu.recorder import KINDS, PANEL, Panels, Recorder, Rows, padded
from bonsai_mlx.backends.protocol import Forward, Launch
from bonsai_mlx.backends.step import Indexes, Step, page_bytes
from bonsai_mlx.errors import BackendError
from bonsai_mlx.formats.config import Config
from bonsai_mlx.formats.matrix import Floats, Matrix, common_kind, stack


class CpuBackend:
    step_tokens = 128
    asynchronous = False

    def __init__(self, config: Config, tier: str, threads: int) -> None:
        self.name = f"cpu:{tier}"
        self._config = config
        try:
            self._device = _native.device(tier, threads)
        except OSError as cause:
            raise BackendError(f"The system refused: {cause}. Lower --threads.") from None
        self._arena = arena = Arena()
        self._pages: dict[int, Buffer] = defaultdict(lambda: arena.take(page_bytes(config)))
        self._recorded: tuple[object, _native.Program, Floats] | None = None

    def matrix(self, parts: Sequence[Matrix]) -> Panels:
        if any(part.rows % PANEL for part in parts[:-1]):
            parts = [stack(parts)]
        kind, rows, columns = common_kind(parts), sum(p.rows for p in parts), parts[0].columns
        rest = buffer = self._arena.take(kind.size(padded(rows) * columns))
        for part in (part.widened(kind) for part in parts):
            codes = part.data[..., None].view(np.uint8) if kind.dense else part.data
            scales = part.scales[..., None].view(np.uint8)
            _native.pack(self._device, KINDS[kind], codes, scales, rest)
            rest = rest[kind.size(part.rows * columns) :]
        return Panels(kind, rows, columns, buffer)

    def vector(self, values: Floats) -> Rows:
        return Rows(len(values), values.view(np.uint8))

    def prepare(self, step: Step, forward: Forward[Rows, Rows, Panels]) -> Launch:
        program, results = self._record(forward)
        pages = tuple(self._pages[page] for page in step.pages.tolist())
        indexes = (step.positions, step.first_pages, step.outputs)

        def launch(ids: Indexes) -> Callable[[], Floats]:
            _native.run(self._device, program, ids, *indexes, step.rotations, pages)
            return results[: len(step.outputs)].copy

        return launch

    def copy_page(self, kv_bits: int, source: int, target: int) -> None:
        self._pages[target][:] = self._pages[source]

    def _record(self, forward: Forward[Rows, Rows, Panels]) -> tuple["_native.Program", Floats]:
        if not self._recorded or self._recorded[0] != forward:
            recorder = Recorder(self._config, self.step_tokens)
            last = forward(recorder)
            results = last.buffer.view(np.float32).reshape(self.step_tokens, -1)[:, : last.width]
            self._recorded = (
                forward,
                _native.program(tuple(recorder.ops), self.step_tokens),
                results,
            )
        return self._recorded[1:]
