"""What a picture's models are written over. Each backend that makes pictures has a Kit."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from bonsai_mlx.backends.step import Indexes
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.affine import StoredMatrix

# NumPy's or MLX's, of float32. Models use what those share: operators, indexes, shapes and means.
Array = Any
Weight = Any  # A matrix in the ops's own layout.
Keys = Any  # Keys and values in the ops's own layout.

Item = TypeVar("Item")
Result = TypeVar("Result")


class ArrayOps(Protocol):
    """A model cuts its rows into pieces, and hands the work on them to `each`."""

    name: str
    tokens: int  # The rows in a piece.
    strip: int  # The rows of a latent picture in a piece.

    def session(self) -> AbstractContextManager[Any]:
        """Surround all other calls with this. A device's failure becomes a BackendError."""

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Finish the work on every item, perhaps side by side. No item is held past its turn."""

    def array(self, values: NDArray[Any]) -> Array: ...

    def floats(self, x: Array) -> Floats: ...

    def join(self, parts: Sequence[Array], axis: int = 0) -> Array: ...

    def silu(self, x: Array) -> Array: ...

    def rms_norm(self, x: Array, gain: Array, epsilon: float) -> Array: ...

    def layer_norm(self, x: Array, gain: Array, bias: Array, epsilon: float) -> Array: ...

    def matrix(self, stored: StoredMatrix) -> Weight: ...

    def linear(self, x: Array, weight: Weight) -> Array:
        """Return x @ weight.T, for x [tokens, columns]."""

    def swiglu(self, x: Array, gate_up: Weight) -> Array:
        """Return silu(gate(x)) * up(x), where gate's rows come before up's."""

    def convolve(self, x: Array, weight: Weight, padding: tuple[int, int]) -> Array:
        """3 by 3, over x [rows, columns, channels], with weights [outputs, y and x and channel].

        x gains a column of zeros on each side, and `padding` rows of them above and below.
        """

    def keys(self, pieces: Sequence[tuple[Array, Array]]) -> Keys:
        """Take in pairs of keys and values, each [tokens, KV heads, size]."""

    def attend(self, queries: Array, keys: Keys, visible: Indexes | None = None) -> Array:
        """From [tokens, heads, size] to [tokens, features]. Each sees its first `visible` keys."""


def pieces(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def rotated(ops: ArrayOps, a: Array, b: Array, turns: Array) -> Array:
    """RoPE for the pairs (a, b), each [tokens, heads, pairs]. `turns` has cosines, then sines."""
    cosine, sine = turns[:, None, : a.shape[-1]], turns[:, None, a.shape[-1] :]
    return ops.join([a * cosine - b * sine, a * sine + b * cosine], axis=-1)
