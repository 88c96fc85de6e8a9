"""The operations that image models use. registry.py gives each backend's implementation."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from bonsai_mlx.backends.step import Indexes
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.affine import StoredMatrix

# A float32 array of NumPy or MLX. Models use only what both have: operators, indexes and means.
Array = Any
Weight = Any  # A matrix in the backend's own layout.
Keys = Any  # Keys and values in the backend's own layout.

Item = TypeVar("Item")
Result = TypeVar("Result")


class ArrayOps(Protocol):
    """A backend's operations on whole arrays.

    A model cuts its rows into pieces, and hands the work on the pieces to `each`. That bounds the
    memory for temporaries, and lets the CPU use its threads.
    """

    name: str
    tokens: int  # How many rows go in one piece.
    strip: int  # The rows of a latent picture in one piece of the VAE's work.

    def session(self) -> AbstractContextManager[Any]:
        """A context for all other calls, in which a device's failure becomes a BackendError."""

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Map `work` over the items, perhaps in parallel. An item is dropped once it is done."""

    def array(self, values: NDArray[Any]) -> Array:
        """Copy values from NumPy to the backend."""

    def floats(self, x: Array) -> Floats:
        """Copy an array back to NumPy."""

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
        """A 3x3 convolution of x [rows, columns, channels], by [outputs, 3 * 3 * channels].

        x gains a column of zeros on each side, and `padding` rows of zeros above and below.
        """

    def keys(self, pieces: Sequence[tuple[Array, Array]]) -> Keys:
        """Join pieces of keys and values, each [tokens, KV heads, size], for `attend`."""

    def attend(self, queries: Array, keys: Keys, visible: Indexes | None = None) -> Array:
        """Attention, from queries [tokens, heads, size] to [tokens, features].

        `visible`, if given, says how many of the first keys each token sees.
        """


def pieces(count: int, size: int) -> list[slice]:
    """Cut range(count) into slices of `size`."""
    return [slice(start, start + size) for start in range(0, count, size)]


def apply_rope(ops: ArrayOps, a: Array, b: Array, rope_table: Array) -> Array:
    """RoPE for the pairs (a, b), each [tokens, heads, pairs]. The table has cosines, then sines."""
    cosine, sine = rope_table[:, None, : a.shape[-1]], rope_table[:, None, a.shape[-1] :]
    return ops.join([a * cosine - b * sine, a * sine + b * cosine], axis=-1)
