"""The `mlx` backend's weights and state, and the type in which it computes."""

from collections.abc import Sequence
from itertools import chain, islice

import mlx.core as mx
import numpy as np

from bonsai_mlx.backends.encoder import EncoderOps
from bonsai_mlx.backends.gpu.kv_pools import Words
from bonsai_mlx.backends.gpu.pooled_backend import Binding, PooledBackend
from bonsai_mlx.backends.gpu.slots import SlotBuffers
from bonsai_mlx.backends.lazy import STEP_LIMITS, MlxMemory
from bonsai_mlx.backends.mlx.encoder import MlxEncoderOps
from bonsai_mlx.backends.mlx.mirrors import MirroredPools
from bonsai_mlx.backends.mlx.ops import MlxOps, StepState
from bonsai_mlx.backends.mlx.weights import MlxWeights, stored_qtype, upload
from bonsai_mlx.backends.protocol import Forward
from bonsai_mlx.backends.state import PageContents, Precision, StateLayout
from bonsai_mlx.backends.step import Step
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, QuantType, stack


def on_gpu() -> bool:
    return mx.default_device().type == mx.gpu


def size_of(qtype: QuantType, weights: int) -> int:
    """The bytes that this many weights take here. Each group has a bias as well as a scale."""
    if qtype.dense:
        return qtype.size(weights)
    half = on_gpu()
    scale_bytes = weights // qtype.group * (2 if half else 4)
    return weights * stored_qtype(qtype, half).bits // 8 + 2 * scale_bytes


class MlxBackend(PooledBackend[mx.array, MlxWeights]):
    """The backend that runs MLX's built-in operations.

    On a GPU, scales and activations are 16 bits wide, as mlx-lm's are. On a CPU they are float32,
    so that the tests can compare our own kernels with this backend.
    """

    name, step_limits = "mlx", STEP_LIMITS
    pools: MirroredPools

    def __init__(self, state: StateLayout, kv_limit: int) -> None:
        memory = MlxMemory()
        # The recurrent state is a buffer of its own, so that it stays as MLX's kernel left it.
        cuts = [state.recurrence.state_floats] if state.recurrence else []
        slots = SlotBuffers(state.recurrence, memory, cuts)
        super().__init__(MirroredPools(state, memory, kv_limit), slots)
        self._half = on_gpu()
        # The activations' type. On a GPU it is that of the first matrix, which is the embedding.
        self._dtype = None if self._half else mx.float32
        # Norm gains in other types, by id. An entry keeps its original, so the id is not reused.
        self._conversions: dict[tuple[int, mx.Dtype], tuple[mx.array, mx.array]] = {}

    def matrix(self, parts: Sequence[Matrix], rotation: Hadamard | None = None) -> MlxWeights:
        with self.memory.lock, self.memory.session():
            weights = upload(stack(parts), rotation, self._half)
        self._dtype = self._dtype or weights.matrix.dtype
        return weights

    def encoder_ops(self) -> EncoderOps:
        return MlxEncoderOps(self.memory, self.step_limits)

    def _converted(self, vector: mx.array, dtype: mx.Dtype) -> mx.array:
        if (key := (id(vector), dtype)) not in self._conversions:
            self._conversions[key] = vector, vector.astype(dtype)
        return self._conversions[key][1]

    def _with_page_numbers(self, step: Step) -> Step:
        placed = super()._with_page_numbers(step)
        alone = len(step.spans) == 1 and len(step.pages) > 0
        if alone and self.pools.defragment(placed.spans[0].pages):
            return super()._with_page_numbers(step)
        return placed

    def _bind(self, step: Step, forward: Forward[mx.array, mx.array, MlxWeights]) -> Binding:
        lists, count = self._state_lists(step), len(step.spans)
        if lists:
            lists += [m.layers if m else [] for m in self.pools.mirrors_for(step.spans)]
        sizes = [len(buffers) for buffers in lists] or [0]  # A step with no pages has no pools.
        dtype = self._dtype or mx.float32

        def run(ids: mx.array, buffers: list[mx.array]) -> tuple[mx.array, list[mx.array]]:
            rest = iter(buffers)
            pools, *others = [list(islice(rest, size)) for size in sizes]
            state = StepState(pools, slots=others[:count], mirrors=others[count:])
            result = forward(MlxOps(self.state, step, ids, state, dtype, self._converted))
            return result.astype(mx.float32), list(chain(pools, *others))

        return run, lists

    def _to_words(self, precision: Precision, contents: PageContents) -> Words:
        by_position = np.ascontiguousarray(np.moveaxis(contents.codes, 3, 1))
        return by_position.view(np.uint16).reshape(self.state.kv_layers, -1)

    def _to_contents(self, precision: Precision, words: Words) -> PageContents:
        page = self.state.empty_page(precision)
        by_position = np.moveaxis(page.codes, 3, 1)
        by_position[...] = words.view(np.float16).reshape(by_position.shape)
        return page
