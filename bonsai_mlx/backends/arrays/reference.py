"""Array ops in NumPy."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from bonsai_mlx.backends.arrays.protocol import Array, Item, Keys, Result, Weight, pieces
from bonsai_mlx.backends.step import Indexes
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.affine import StoredMatrix

_UNPACKED_ROWS = 1024  # Rows of a matrix that are dequantized at a time.
_PATCHES = 256  # Pixels whose neighbourhoods are copied out at a time, so as to stay in cache.


class ReferenceArrayOps:
    """`ArrayOps` in plain float32, with no rounding of activations."""

    name, tokens, strip = "reference", 1024, 1

    def session(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")  # The pipeline reports results that are not finite.

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return list(map(work, items))

    def array(self, values: NDArray[Any]) -> Array:
        return values

    def floats(self, x: Floats) -> Floats:
        return x

    def join(self, parts: Sequence[Floats], axis: int = 0) -> Array:
        return np.concatenate(parts, axis)

    def silu(self, x: Floats) -> Array:
        half = x / 2
        result = np.tanh(half)
        result += 1
        result *= half
        return result

    def rms_norm(self, x: Floats, gain: Floats, epsilon: float) -> Array:
        squares = np.einsum("...i,...i", x, x)[..., None]
        return x / np.sqrt(squares / x.shape[-1] + epsilon) * gain

    def layer_norm(self, x: Floats, gain: Floats, bias: Floats, epsilon: float) -> Array:
        return self.rms_norm(x - x.mean(axis=-1, keepdims=True), gain, epsilon) + bias

    def matrix(self, stored: StoredMatrix) -> Weight:
        return stored

    def linear(self, x: Floats, weight: Weight) -> Array:
        parts = [x @ weight[rows].floats().T for rows in pieces(weight.rows, _UNPACKED_ROWS)]
        return np.concatenate(parts, axis=1)

    def swiglu(self, x: Floats, gate_up: Weight) -> Array:
        gate, up = np.split(self.linear(x, gate_up), 2, axis=1)
        return self.silu(gate) * up

    def convolve(self, x: Floats, weight: Weight, padding: tuple[int, int]) -> Array:
        framed = np.pad(x, (padding, (1, 1), (0, 0)))
        patches = sliding_window_view(framed, (3, 3, x.shape[2]))[:, :, 0]
        result = np.empty((*patches.shape[:2], weight.rows), np.float32)
        for row, out in zip(patches, result, strict=True):
            for some in pieces(len(row), _PATCHES):
                out[some] = self.linear(row[some].reshape(-1, 9 * x.shape[2]), weight)
        return result

    def keys(self, pieces: Sequence[tuple[Floats, Floats]]) -> Keys:
        return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]

    def attend(self, queries: Floats, keys: Keys, visible: Indexes | None = None) -> Array:
        (k, v), (_, heads, size) = keys, queries.shape
        results = []
        for head in range(heads):
            shared = head * k.shape[1] // heads
            scores = queries[:, head] @ k[:, shared].T * size**-0.5
            if visible is not None:
                scores[np.arange(len(k)) >= visible[:, None]] = -np.inf
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            results.append(weights @ v[:, shared] / weights.sum(axis=1, keepdims=True))
        return np.concatenate(results, axis=1)
