"""The backend that runs our kernels, on whichever device it is given."""

from collections.abc import Hashable, Iterable, Sequence

from bonsai_mlx.backends.gpu import pages
from bonsai_mlx.backends.gpu.device import Buffer, Device, Pass
from bonsai_mlx.backends.gpu.ops import GpuOps, Pending
from bonsai_mlx.backends.gpu.pooled import Bound, Holders, PooledBackend
from bonsai_mlx.backends.gpu.pools import Pools, Words
from bonsai_mlx.backends.gpu.slots import Slots
from bonsai_mlx.backends.gpu.tables import StepLayout, tabulate
from bonsai_mlx.backends.gpu.weights import Basis, GpuWeights, upload
from bonsai_mlx.backends.protocol import Forward
from bonsai_mlx.backends.state import Precision, StateLayout
from bonsai_mlx.backends.step import Step
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, stack

_RECORDINGS = 64  # The most recently used are kept, of whichever passes.


def why_not_for(state: StateLayout, widths: Iterable[int] = ()) -> str | None:
    if state.head_size % 64:
        return f"The GPU kernels need a head size that 64 divides, not {state.head_size}."
    if odd := [width for width in widths if width % 32]:
        return f"The GPU kernels need widths that 32 divides, not {odd[0]:,}."
    return None


class GpuBackend(PooledBackend[Pending, GpuWeights]):
    def __init__(self, name: str, state: StateLayout, device: Device, kv_limit: int) -> None:
        super().__init__(
            state, device, Pools(state, device, kv_limit), Slots(state.recurrence, device)
        )
        self.name, self.device, self.variant = name, device, device.default
        self.step_limits = device.step_limits
        self._recordings: dict[Hashable, Pass] = {}
        self._moves_recorded = 0
        self._bases: dict[Hadamard, Basis] = {}

    def matrix(self, parts: Sequence[Matrix], rotation: Hadamard | None = None) -> GpuWeights:
        if problem := why_not_for(self.state, [parts[0].columns]):
            raise BackendError(problem)
        with self.device.lock, self.device.session():
            return upload(self.device, stack(parts), self._basis(rotation) if rotation else None)

    def _basis(self, rotation: Hadamard) -> Basis:
        if rotation not in self._bases:
            self._bases[rotation] = Basis(self.device.upload(rotation.signs), rotation.block)
        return self._bases[rotation]

    def _to_words(self, rows: Matrix) -> Words:
        return pages.to_words(self.state, rows)

    def _to_rows(self, precision: Precision, words: Words) -> Matrix:
        return pages.to_rows(self.state, precision, words)

    def _bind(
        self, step: Step, forward: Forward[Buffer, Pending, GpuWeights]
    ) -> tuple[Bound, Holders]:
        layout, arrays = tabulate(step, self.state.recurrence is not None)
        inputs, run = list(map(self.device.upload, arrays)), self._pass(layout, forward)
        return (lambda ids, state: run([ids, *inputs], state)), self._holders(step)

    def _pass(self, layout: StepLayout, forward: Forward[Buffer, Pending, GpuWeights]) -> Pass:
        device, variant, caches = self.device, self.variant, self.state.caches

        def run(inputs: list[Buffer], state: list[Buffer]) -> tuple[Buffer, list[Buffer]]:
            pools, parts = list(state[:caches]), list(state[caches:])
            return forward(GpuOps(device, variant, layout, inputs, pools, parts)), pools + parts

        if layout.long or not variant.replay:  # Prefill's shapes seldom recur.
            return run
        if self._moves_recorded != self.pools.moves:
            self._recordings, self._moves_recorded = {}, self.pools.moves
        key = forward, variant, layout
        recording = self._recordings.pop(key) if key in self._recordings else device.record(run)
        self._recordings[key] = recording
        if len(self._recordings) > _RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        return recording

    def _start(self, logits: Buffer, state: list[Buffer]) -> None:
        if self.variant.early_start and state:
            # All that leads to this pool starts too. A hybrid's first is already some layers in.
            self.device.start(state[0 if self.state.recurrence else min(1, len(state) - 1)])
        self.device.start(logits)

    def _finish(self) -> None:
        if self.variant.drain:
            self.device.drain()
