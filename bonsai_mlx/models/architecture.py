"""The types with which an architecture lists its tensors and loads them onto a backend."""

import math
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from bonsai_mlx.backends.protocol import AttentionSpec, Forward, Passes
from bonsai_mlx.base.arrays import Floats


class Role(Enum):
    """What a tensor is for, which decides how it may be quantized and rotated."""

    EMBEDDING = auto()
    HEAD = auto()  # Left out of the table if the model is tied.
    MATRIX = auto()
    GATE = auto()  # A small matrix, which is never rounded or rotated.
    DRAFT = auto()  # A matrix of the draft layer.
    VECTOR = auto()  # Floats that no matrix product reads. They may have two axes.


class TensorSpec(NamedTuple):
    """A row of an architecture's table of tensors: its names in each format, and its shape."""

    gguf: str
    hugging_face: str
    shape: tuple[int, ...]
    role: Role
    layer: int | None = None
    # If a GGUF reorders the rows in equal runs: each run's index in Hugging Face's order.
    gguf_rows: Sequence[int] | None = None
    # The same for columns, or a vector's values. A rotated matrix's columns cannot move.
    gguf_columns: Sequence[int] | None = None
    # If a GGUF may stack this tensor with another: the stack's name, and this one's index in it.
    gguf_stack: tuple[str, int] | None = None
    highest: float = math.inf  # The largest value that a vector may hold.

    @property
    def name(self) -> str:
        """The name that our code and `model.weight` use."""
        return self.gguf.removesuffix(".weight")

    def gguf_orders(self, rotated: bool) -> list[tuple[int, Sequence[int]]]:
        """Each axis that a GGUF reorders, with its order."""
        orders = self.gguf_rows, None if rotated else self.gguf_columns
        return [(axis, order) for axis, order in enumerate(orders) if order]


def row(gguf: str, hugging_face: str, shape: tuple[int, ...], **more: Any) -> TensorSpec:
    """Describe a matrix or a vector by its names within a layer."""
    role = Role.MATRIX if len(shape) == 2 else Role.VECTOR
    return TensorSpec(gguf, hugging_face, shape, role)._replace(**more)


def in_layer(
    layer: int, prefix: str, rows: Iterable[TensorSpec], matrices: Role = Role.MATRIX
) -> Iterator[TensorSpec]:
    """Give a layer's rows their full names. `prefix` is Hugging Face's for the layer."""
    for spec in rows:
        yield spec._replace(
            gguf=f"blk.{layer}.{spec.gguf}",
            hugging_face=f"{prefix}.{spec.hugging_face}",
            role=matrices if spec.role is Role.MATRIX else spec.role,
            layer=layer,
        )


class Loader(Protocol):
    """Loads tensors by name onto a backend, and returns the backend's handles for them."""

    def matrix(self, *names: str) -> Any:
        """Load a matrix, or several that are joined by rows."""

    def halves(self, name: str) -> tuple[Any, Any]:
        """Load a matrix as two: its left columns and its right columns."""

    def vector(self, name: str) -> Any:
        """Load floats. A tensor of two axes is transposed, then flattened."""

    def floats(self, name: str) -> Floats:
        """Read what `vector` would load, to compute a `constant` from."""

    def constant(self, values: Floats) -> Any:
        """Load floats that are not in the checkpoint."""


class AttentionInputs(NamedTuple):
    """What `model.trace` needs to compute one layer's attention weights."""

    forward: Forward[Any, Any, Any]  # Ends with each token's queries, keys and values.
    spec: AttentionSpec
    gains: tuple[str, str] | None  # The names of the norms on q and k.


class DraftPasses(NamedTuple):
    """The passes of a model with a multi-token prediction layer. Each reads `Step.given`.

    The draft layer needs the hidden states, so such a model's step is `first_layers`, then `head`.
    """

    head: Forward[Any, Any, Any]  # From the last layer's states to the model's logits.
    layer: Forward[Any, Any, Any]  # From normalized states and the tokens that followed, to states.
    # `layer` in three parts, for an image's rows: the sum of the first two is given to the third.
    layer_parts: tuple[Forward[Any, Any, Any], Forward[Any, Any, Any], Forward[Any, Any, Any]]
    draft_head: Forward[Any, Any, Any]  # From the layer's result to the draft's logits.
    norm: str  # The name of the gain that normalizes the layer's result, to draft further.
    shortlist_head: Forward[Any, Any, Any] | None = None  # As `draft_head`, for the likely tokens.


class LoadedModel(Passes, Protocol):
    """What an architecture's `load` returns: its passes, with the weights on a backend."""

    def attention_inputs(self) -> Sequence[AttentionInputs]:
        """List the layers whose attention `model.trace` can show."""
