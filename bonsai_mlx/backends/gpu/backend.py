"""The backend that runs our kernels, on whichever device it is given."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache, partial

from bonsai_mlx.backends.encoder import EncoderOps
from bonsai_mlx.backends.gpu import pages
from bonsai_mlx.backends.gpu.device import Buffer, Device, Pass
from bonsai_mlx.backends.gpu.encoder import GpuEncoderOps
from bonsai_mlx.backends.gpu.kv_pools import KVPools, Words
from bonsai_mlx.backends.gpu.ops import GpuOps, LazyInput
from bonsai_mlx.backends.gpu.pooled_backend import Binding, PooledBackend
from bonsai_mlx.backends.gpu.slots import SlotBuffers
from bonsai_mlx.backends.gpu.tables import StepLayout, tabulate
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.gpu.weights import GpuHadamard, GpuWeights, upload
from bonsai_mlx.backends.protocol import Forward
from bonsai_mlx.backends.state import PageContents, Precision, StateLayout
from bonsai_mlx.backends.step import Step
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, stack

GpuForward = Forward[Buffer, LazyInput, GpuWeights]

_MAX_RECORDINGS = 64


def why_not_for(state: StateLayout, widths: Iterable[int] = ()) -> str | None:
    """Return why the kernels cannot run a model with these shapes, or None if they can."""
    if state.head_size % 64:
        return f"The GPU kernels need a head size that 64 divides, not {state.head_size}."
    if odd := [width for width in widths if width % 32]:
        return f"The GPU kernels need widths that 32 divides, not {odd[0]:,}."
    return None


class GpuBackend(PooledBackend[LazyInput, GpuWeights]):
    """Runs a model with our kernels. A step of short spans is recorded once, and replayed."""

    def __init__(self, name: str, state: StateLayout, device: Device, kv_limit: int) -> None:
        super().__init__(KVPools(state, device, kv_limit), SlotBuffers(state.recurrence, device))
        self.name, self.device, self.variant = name, device, device.default
        self.step_limits = device.step_limits
        # The lambda holds no `self`, so no cycle keeps a closed model's recordings alive.
        self._recorded_pass = lru_cache(_MAX_RECORDINGS)(
            lambda *key: device.record(_build_pass(device, state.kv_layers, *key))
        )
        self._moves_recorded = 0
        self._rotations: dict[Hadamard | None, GpuHadamard] = {}

    def matrix(self, parts: Sequence[Matrix], rotation: Hadamard | None = None) -> GpuWeights:
        if problem := why_not_for(self.state, [parts[0].columns]):
            raise BackendError(problem)
        with self.device.lock, self.device.session():
            if rotation and rotation not in self._rotations:
                signs = self.device.upload(rotation.signs)
                self._rotations[rotation] = GpuHadamard(signs, rotation.block)
            return upload(self.device, stack(parts), self._rotations.get(rotation))

    def encoder_ops(self) -> EncoderOps:
        from bonsai_mlx.backends.gpu.tuning.first_use import (
            checked_variant,  # It imports this file.
        )

        checked = partial(checked_variant, self.name, self.device, self.variant)
        return GpuEncoderOps(self.device, cache(checked))

    def _to_words(self, precision: Precision, contents: PageContents) -> Words:
        return pages.to_words(precision, contents)

    def _to_contents(self, precision: Precision, words: Words) -> PageContents:
        return pages.to_contents(self.state, precision, words)

    def _bind(self, step: Step, forward: GpuForward) -> Binding:
        layout, arrays = tabulate(step, self.state.recurrence is not None)
        inputs = [self.device.upload(array) for array in arrays]
        if layout.long or not self.variant.replay:  # Prefill's shapes seldom recur.
            run = _build_pass(self.device, self.state.kv_layers, forward, self.variant, layout)
        else:
            if self._moves_recorded != self.pools.moves:  # A recording is tied to the pools.
                self._recorded_pass.cache_clear()
                self._moves_recorded = self.pools.moves
            run = self._recorded_pass(forward, self.variant, layout)
        return (lambda ids, state: run([ids, *inputs], state)), self._state_lists(step)

    def _start(self, logits: Buffer, state: list[Buffer]) -> None:
        if self.variant.early_start and state:
            # Start the second layer's pool, and so all that leads to it. In a hybrid, the first
            # pool is already some layers deep.
            self.device.start(state[0 if self.state.recurrence else min(1, len(state) - 1)])
        self.device.start(logits)

    def _finish(self) -> None:
        if self.variant.drain:
            self.device.drain()


def _build_pass(
    device: Device, kv_layers: int, forward: GpuForward, variant: Variant, layout: StepLayout
) -> Pass:
    def run(inputs: list[Buffer], state: list[Buffer]) -> tuple[Buffer, list[Buffer]]:
        pools, parts = list(state[:kv_layers]), list(state[kv_layers:])
        return forward(GpuOps(device, variant, layout, inputs, pools, parts)), pools + parts

    return run
