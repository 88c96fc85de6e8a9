"""What an architecture's module works with: its table of tensors, and its weights on a backend."""

import math
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from bonsai_mlx.backends.protocol import AttentionSpec, Forward, Passes


class Role(Enum):
    EMBEDDING = auto()
    HEAD = auto()  # Left out of the table if the model is tied.
    MATRIX = auto()
    GATE = auto()  # A small matrix, which is never rounded or rotated.
    DRAFT = auto()  # A matrix of the draft layer.
    VECTOR = auto()  # Floats that no matrix product reads. They may have two axes.


class TensorSpec(NamedTuple):
    """A row of an architecture's table. The names are whole, as the files spell them."""

    gguf: str
    hugging_face: str
    shape: tuple[int, ...]
    role: Role
    layer: int | None = None
    # Where a GGUF reorders equal runs of rows: for each, which that is in Hugging Face's order.
    gguf_rows: Sequence[int] | None = None
    # The same for columns, or a vector's values. A rotated matrix's columns cannot move.
    gguf_columns: Sequence[int] | None = None
    # Where a GGUF may stack it with another: the stack's name, and its own place there.
    gguf_stack: tuple[str, int] | None = None
    highest: float = math.inf  # Of a vector's values.

    @property
    def name(self) -> str:
        """What we and our users call it."""
        return self.gguf.removesuffix(".weight")

    def gguf_orders(self, rotated: bool) -> list[tuple[int, Sequence[int]]]:
        """Each axis that a GGUF reorders, with its order."""
        orders = self.gguf_rows, None if rotated else self.gguf_columns
        return [(axis, order) for axis, order in enumerate(orders) if order]


def row(gguf: str, hugging_face: str, shape: tuple[int, ...], **more: Any) -> TensorSpec:
    """A matrix or a vector, by its names within a layer."""
    role = Role.MATRIX if len(shape) == 2 else Role.VECTOR
    return TensorSpec(gguf, hugging_face, shape, role)._replace(**more)


def in_layer(
    layer: int, prefix: str, rows: Iterable[TensorSpec], matrices: Role = Role.MATRIX
) -> Iterator[TensorSpec]:
    """Give such rows their whole names. `prefix` is Hugging Face's for the layer."""
    for spec in rows:
        yield spec._replace(
            gguf=f"blk.{layer}.{spec.gguf}",
            hugging_face=f"{prefix}.{spec.hugging_face}",
            role=matrices if spec.role is Role.MATRIX else spec.role,
            layer=layer,
        )


class Loader(Protocol):
    """Hands tensors, by name, to a backend, and returns what stands for them there."""

    def matrix(self, *names: str) -> Any:
        """Several names are joined by rows."""

    def halves(self, name: str) -> tuple[Any, Any]:
        """A matrix's left and right columns."""

    def vector(self, name: str) -> Any:
        """A tensor of two axes is transposed, then flattened."""


class AttentionInputs(NamedTuple):
    forward: Forward[Any, Any, Any]  # Ends with each token's queries, keys and values.
    spec: AttentionSpec
    gains: tuple[str, str] | None  # The names of the norms on q and k.


class DraftPasses(NamedTuple):
    """A model's own draft layer, which guesses the token after next. Each pass is `given` states.

    With it, a step is the model's `first_layers` and then `head`, since the layer needs the states.
    """

    head: Forward[Any, Any, Any]  # From the last layer's states to the model's logits.
    layer: Forward[Any, Any, Any]  # From normalized states and the tokens that followed, to states.
    draft_head: Forward[Any, Any, Any]  # From those to the draft's logits.
    norm: str  # The gain that normalizes those, to draft further.


class LoadedModel(Passes, Protocol):
    def attention_inputs(self) -> Sequence[AttentionInputs]:
        """For each layer whose attention a trace can show."""
