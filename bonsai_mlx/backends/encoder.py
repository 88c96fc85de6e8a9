"""The operations of an encoder, such as a vision tower: a network that keeps no state.

An encoder cuts its rows into *pieces*, and works on one piece at a time. That bounds the memory for
temporaries, and the time for which other work has to wait. No bit depends on where the cuts fall.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, Protocol

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.matrix import Matrix

# Each of these is in the backend's own layout.
Rows = Any  # A piece's float32 activations, [rows, width], or a vector.
Linear = Any  # A matrix with its bias.
Heads = Any  # A piece's queries, keys and values.
Keys = Any  # The keys and values of all the pieces.

WIDTH_UNIT = 32  # Every width is a multiple of this.
HEAD_SIZES = range(8, 129, 8)


class Activation(Enum):
    """A function that follows a matrix product. arithmetic.py defines each."""

    GELU_TANH = auto()
    GELU_ERF = auto()


class EncoderOps(Protocol):
    """A backend's operations for encoders. It may compute each at once, or only when waited for."""

    rows: int  # The most rows in a piece.

    def upload(self, values: Floats) -> Rows: ...

    def download(self, x: Rows) -> Floats: ...

    def wait(self, x: Rows | Heads) -> None:
        """Return once x has been computed."""

    def weight(self, matrix: Matrix, bias: Floats) -> Linear: ...

    def layer_norm(self, x: Rows, gain: Rows, bias: Rows, epsilon: float) -> Rows: ...

    def linear(
        self,
        x: Rows,
        weight: Linear,
        activation: Activation | None = None,
        *,
        add: Rows | None = None,
    ) -> Rows:
        """Return activation(x @ matrix.T + bias) + add."""

    def split_heads(self, qkv: Rows, heads: int, rope_table: Rows) -> Heads:
        """Split rows of all queries, all keys and all values, and apply RoPE to the first two.

        `rope_table` is [rows, head size]: the cosines, then the sines.
        """

    def join_keys(self, pieces: Sequence[Heads]) -> Keys:
        """Join the pieces' keys and values. All pieces but the last have `rows` rows."""

    def attend(self, piece: Heads, keys: Keys) -> Rows:
        """Attend from each of the piece's queries to every key."""
