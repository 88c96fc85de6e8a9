"""What a backend provides. The architecture is written once, over these few coarse operations."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from bonsai_mlx.backends.encoder import EncoderOps
from bonsai_mlx.backends.state import PageContents, Precision
from bonsai_mlx.backends.step import Indexes, Step
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix

Array = TypeVar("Array")  # Floats: [tokens, features], or a norm's gain.
Input = TypeVar("Input")  # An Array in the form that the backend's matrix products take.
Weight = TypeVar("Weight")  # A matrix in the backend's own layout.
Weight_contra = TypeVar("Weight_contra", contravariant=True)


class AttentionSpec(NamedTuple):
    """The shape and settings of an attention layer."""

    heads: int
    kv_heads: int
    size: int  # The values in a head.
    cache: int  # This layer's index among the layers that have a part in each KV page.
    epsilon: float  # For the norms on q and k.
    non_rope_dims: int = 0  # How many of a head's last values get no RoPE.
    gated: bool = False  # Whether each query head is followed by its output gate, of equal size.

    @property
    def rope_dims(self) -> int:
        return self.size - self.non_rope_dims


class DeltaSpec(NamedTuple):
    """The shape and settings of a Gated DeltaNet layer."""

    key_heads: int
    value_heads: int
    part: int  # Which part of a slot is this layer's.
    epsilon: float  # For the norm on each head's result.
    cyclic: bool = False  # Whether value heads map to key heads as 0, 1, 0, 1 and not 0, 0, 1, 1.

    def key_head(self, value_head: int) -> int:
        """The key head whose queries and keys this value head uses."""
        per_key_head = self.value_heads // self.key_heads
        return value_head % self.key_heads if self.cyclic else value_head // per_key_head


class DeltaWeights(NamedTuple, Generic[Array]):
    """A DeltaNet layer's small tensors."""

    taps: Array  # [TAPS, channels], flattened. The last tap weighs the newest token.
    rates: Array  # For each value head, the logarithm of its decay per unit time: at most 0.
    biases: Array  # For each value head, added to its alpha.
    gain: Array  # For the norm on each head's result.


class Ops(Protocol[Array, Input, Weight_contra]):
    """The operations of one step. A backend may run them at once, or record them to run later."""

    precision: Precision  # Of the KV cache.

    def embed(self, table: Weight_contra) -> Array:
        """Return the table's row for each of the step's tokens."""

    def given(self, width: int) -> Array:
        """Return `Step.given`, the rows that the caller supplied in place of tokens."""

    def rms_norm(self, x: Array, gain: Array, epsilon: float) -> Input:
        """RMSNorm. The result may feed several matrices, of any quant types and rotations."""

    def linear(self, x: Input, weight: Weight_contra, *, add: Array | None = None) -> Array:
        """Return x @ weight.T + add."""

    def attend(self, qkv: Array, spec: AttentionSpec, gains: tuple[Array, Array] | None) -> Input:
        """Normalize q and k by their gains, apply RoPE, store k and v, and attend causally."""

    def delta_net(
        self, qkvz: Array, gates: Array, spec: DeltaSpec, weights: DeltaWeights[Array]
    ) -> Input:
        """Gated DeltaNet, on each span's slot. `gates` has every head's alpha, then its beta."""

    def swiglu(self, x: Input, gate_up: Weight_contra) -> Input:
        """Return silu(gate(x)) * up(x), where gate's rows come before up's."""

    def select_outputs(self, x: Array) -> Array:
        """Keep the rows whose logits the step asks for."""


# A forward pass: a function that calls a step's ops, and returns the last result.
Forward = Callable[[Ops[Array, Input, Weight]], Array]

# Starts a prepared step on its token ids, and returns a function that waits for its logits.
Launch = Callable[[Indexes], Callable[[], Floats]]


class StepLimits(NamedTuple):
    """The most that one step may hold."""

    tokens: int
    attention: int = sys.maxsize  # Multiply-adds in one layer's attention.


class AvailableMemory(NamedTuple):
    """The memory that a device can spare for weights and sequences' state."""

    size: int
    shared: bool  # Whether this is unified memory, to which the host's budget applies too.
    largest_buffer: int = sys.maxsize


class StateStore(Protocol):
    """Holds the bytes of KV pages and slots, each allocated when its number is first used."""

    def copy_page(self, precision: Precision, source: int, target: int) -> None: ...

    def free_page(self, precision: Precision, page: int) -> None: ...

    def read_page(self, precision: Precision, page: int) -> PageContents:
        """Return a copy."""

    def write_page(self, precision: Precision, page: int, contents: PageContents) -> None: ...

    def copy_slot(self, source: int, target: int) -> None: ...

    def free_slot(self, slot: int) -> None: ...

    def read_slot(self, slot: int) -> Floats:
        """Return a copy, [parts, floats], laid out as `Recurrence` says."""

    def write_slot(self, slot: int, parts: Floats) -> None: ...

    def free_all(self) -> None:
        """Free every page and every slot, even if an earlier call was cut short."""


class Backend(StateStore, Protocol[Array, Input, Weight]):
    """Holds one model's weights and its sequences' state, and runs its passes."""

    name: str
    step_limits: StepLimits
    asynchronous: bool  # Whether Python is free between a launch and its wait.

    def matrix(self, parts: Sequence[Matrix], rotation: Hadamard | None = None) -> Weight:
        """Load matrices that multiply the same input as one weight, joined by rows."""

    def vector(self, values: Floats) -> Array: ...

    def prepare(self, step: Step, forward: Forward[Array, Input, Weight]) -> Launch:
        """Do all the work that needs no token ids. A launch invalidates other prepared steps."""

    def encoder_ops(self) -> EncoderOps:
        """Return the operations for an encoder. They may run between steps, but not during one."""


AnyBackend = Backend[Any, Any, Any]


class Passes(Protocol):
    """The forward passes of a loaded model, on which a GPU backend checks and tunes itself."""

    def forward(self, ops: Ops[Any, Any, Any]) -> Any: ...

    def first_layers(self, count: int) -> Forward[Any, Any, Any]:
        """A pass that ends with the hidden states after `count` layers, or all if fewer."""
