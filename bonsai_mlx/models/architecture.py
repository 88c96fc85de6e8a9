"""What an architecture's module works with: its table of tensors, and its weights on a backend."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from bonsai_mlx.backends.protocol import AttentionSpec, Forward, Passes


class Role(Enum):
    EMBEDDING = auto()
    HEAD = auto()  # Left out of the table if the model is tied.
    MATRIX = auto()
    VECTOR = auto()


class TensorSpec(NamedTuple):
    """A row of an architecture's table. The names are whole, as the files spell them."""

    gguf: str
    hugging_face: str
    shape: tuple[int, ...]
    role: Role
    layer: int | None = None
    # Where a GGUF reorders the rows: for each of its rows, which that is in Hugging Face's order.
    gguf_rows: Sequence[int] | None = None

    @property
    def name(self) -> str:
        """What we and our users call it."""
        return self.gguf.removesuffix(".weight")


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
