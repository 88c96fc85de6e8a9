"""Looking inside a model: its stored weights, and what its layers do to a few tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.protocol import Forward
from bonsai_mlx.backends.reference import split_heads
from bonsai_mlx.backends.state import DELTA_HEAD
from bonsai_mlx.backends.step import Span, Step
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix
from bonsai_mlx.formats.quantize import detect_low_bit
from bonsai_mlx.models.architecture import AttentionInputs
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.network import Network

MAX_TRACED = 64


class Weight:
    """A stored tensor. A packed weight is an integer times a scale that `group` weights share."""

    def __init__(self, matrix: Matrix, rotation: Hadamard | None = None) -> None:
        self._matrix = matrix
        self.kind, self.group = matrix.qtype.label, matrix.qtype.group
        self.shape = (matrix.rows, matrix.columns)
        self.nbytes = matrix.qtype.size(matrix.rows * matrix.columns)
        self.codes = matrix.data  # Bytes [rows, groups, bytes], or a dense tensor's values.
        self.scales = matrix.scales  # [rows, groups]
        self.rotation = rotation  # A Hadamard rotation's `signs` and `block`, or None.

    def __repr__(self) -> str:
        return f"<Weight {self.shape[0]:,} x {self.shape[1]:,}, {self.kind}, {self.nbytes:,} bytes>"

    def integers(self) -> NDArray[np.int8]:
        if self._matrix.qtype.dense:
            raise InputError(f"This tensor is {self.kind}; it has no integers.")
        return self._matrix.integers()

    def floats(self) -> Floats:
        return self._matrix.floats()


@dataclass(frozen=True, repr=False)
class Trace:
    """What each layer made of a few tokens.

    `states` are the backend's own values. `attention` is computed in NumPy from the backend's
    queries and keys.
    """

    states: Floats  # [layers + 1, tokens, hidden]: the embeddings, then each layer's result.
    attention: Floats  # [attention layers, heads, tokens, tokens]
    memories: Floats | None = None  # Final recurrent states: [DeltaNet layers, heads, key, value]


def read_weight(checkpoint: Checkpoint, name: str) -> Weight:
    if name not in checkpoint.tensors:
        raise InputError(f"There is no tensor {name!r:.40}; `model.shapes` lists them.")
    matrix = checkpoint.read(name)
    packed = detect_low_bit(matrix) if matrix.rows > 1 else None
    return Weight((packed.matrix if packed else matrix).copy(), checkpoint.rotations.get(name))


def trace(checkpoint: Checkpoint, network: Network, ids: list[int], span: Span) -> Trace:
    """Trace `ids`, using the pages and slot of `span`.

    A backend returns only a pass's last result, so the model is run once for each point of
    interest.
    """
    if not 0 < len(ids) <= MAX_TRACED:
        raise InputError(f"A trace takes 1 to {MAX_TRACED} tokens, not {len(ids):,}.")
    step = Step.of([span._replace(stop=len(ids), outputs=len(ids))], network.rope)

    def run(forward: Forward[Any, Any, Any]) -> Floats:
        return network.run_pass(forward, step, ids)

    model, depths = network.model, range(checkpoint.config.layers + 1)
    attention = [
        _attention(checkpoint, inputs, run(inputs.forward), step.rope_table)
        for inputs in model.attention_inputs()
    ]
    states, memories = np.array([run(model.first_layers(n)) for n in depths]), None
    if recurrence := checkpoint.config.state.recurrence:
        parts = network.acquire_store().read_slot(span.slot)[:, : recurrence.state_floats]
        memories = parts.reshape(len(parts), -1, DELTA_HEAD, DELTA_HEAD)
    return Trace(states, np.array(attention), memories)


def _attention(
    checkpoint: Checkpoint, inputs: AttentionInputs, qkv: Floats, rope_table: Floats
) -> Floats:
    """Return one layer's attention weights, [heads, tokens, tokens]."""
    spec = inputs.spec
    q, _, k, _ = split_heads(qkv, spec)
    if inputs.gains:
        q = arithmetic.rms_norm(q, checkpoint.vector(inputs.gains[0]), spec.epsilon)
        k = arithmetic.rms_norm(k, checkpoint.vector(inputs.gains[1]), spec.epsilon)
    keys = arithmetic.apply_rope(k, rope_table).repeat(spec.heads // spec.kv_heads, axis=1)
    scores = np.einsum("qhd,khd->hqk", arithmetic.apply_rope(q, rope_table), keys) * spec.size**-0.5
    scores = np.where(np.tri(len(qkv), dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    result: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return result
