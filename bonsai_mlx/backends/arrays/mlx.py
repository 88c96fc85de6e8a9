"""Array ops from MLX's built-in operations, in float32, since the states overflow float16.

A GPU's library picks a kernel by shape, and has been seen to miscompile only the large ones. So the
first result of each shape is compared with NumPy's, at a sample of places.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.arrays.protocol import Array, Item, Keys, Result, Weight
from bonsai_mlx.backends.arrays.reference import ReferenceArrayOps
from bonsai_mlx.backends.lazy import MlxMemory, silu
from bonsai_mlx.backends.step import Indexes
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.affine import AffineMatrix, StoredMatrix
from bonsai_mlx.formats.matrix import QuantType

_TOLERANCE = 0.02  # Relative RMS error. The newest chips multiply float32 with fewer bits.
_REFERENCE, _MEMORY = ReferenceArrayOps(), MlxMemory()


class MlxArrayWeights(NamedTuple):
    """A matrix on MLX's device."""

    arrays: Any
    sample: StoredMatrix  # Some of the rows, on the host, for the check.
    rows: int


class MlxArrayOps:
    """`ArrayOps` on MLX, which checks each new shape of product, convolution and attention."""

    name, tokens, strip = "mlx", 1024, 8  # Untuned.

    def __init__(self) -> None:
        self._checked: set[Hashable] = set()

    @contextmanager
    def session(self) -> Iterator[None]:
        with _MEMORY.lock, _MEMORY.session(), _REFERENCE.session():
            yield
            mx.clear_cache()

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        results = []
        for result in map(work, items):
            mx.eval(result)  # Or every piece's temporaries would be alive at once.
            results.append(result)
        return results

    def array(self, values: NDArray[Any]) -> Array:
        return mx.array(np.require(values, requirements=["C", "ALIGNED"]))

    def floats(self, x: mx.array) -> Floats:
        return _MEMORY.read(x)

    def join(self, parts: Sequence[mx.array], axis: int = 0) -> Array:
        return mx.concatenate(list(parts), axis)

    silu = staticmethod(silu)

    def rms_norm(self, x: mx.array, gain: mx.array, epsilon: float) -> Array:
        return mx.fast.rms_norm(x, gain, epsilon)

    def layer_norm(self, x: mx.array, gain: mx.array, bias: mx.array, epsilon: float) -> Array:
        return mx.fast.layer_norm(x, gain, bias, epsilon)

    def matrix(self, stored: StoredMatrix) -> Weight:
        return MlxArrayWeights(
            self._upload(stored), stored[_sample_indexes(stored.rows)], stored.rows
        )

    def linear(self, x: mx.array, weight: MlxArrayWeights) -> Array:
        result = self._product(x, weight)
        form = weight.sample
        packing = (form.bits, form.group) if isinstance(form, AffineMatrix) else form.qtype
        if self._is_new("linear", x.shape, weight.rows, packing):
            tokens = self.array(_sample_indexes(len(x)))
            expected = _REFERENCE.linear(self._as_multiplied(x[tokens], weight), weight.sample)
            found = self.floats(result[tokens])[:, _sample_indexes(weight.rows)]
            self._compare(f"a product of {x.shape} by {weight.rows:,} rows", found, expected)
        return result

    def swiglu(self, x: mx.array, gate_up: MlxArrayWeights) -> Array:
        gate, up = mx.split(self.linear(x, gate_up), 2, axis=1)
        return self.silu(gate) * up

    def convolve(self, x: mx.array, weight: MlxArrayWeights, padding: tuple[int, int]) -> Array:
        x = mx.pad(x, [padding, (0, 0), (0, 0)])
        kernels = weight.arrays.reshape(weight.rows, 3, 3, -1).astype(mx.float32)
        result = mx.conv2d(x[None], kernels, padding=(0, 1))[0]
        if self._is_new("convolve", x.shape, weight.rows):
            expected = _REFERENCE.convolve(self.floats(x[-3:]), weight.sample, (0, 0))
            found = self.floats(result[-1:])[..., _sample_indexes(weight.rows)]
            self._compare(f"a convolution of {x.shape}", found, expected)
        return result

    def keys(self, pieces: Sequence[tuple[mx.array, mx.array]]) -> Keys:
        return [self.join(parts) for parts in zip(*pieces, strict=True)]

    def attend(self, queries: mx.array, keys: Keys, visible: Indexes | None = None) -> Array:
        q, k, v = (x.swapaxes(0, 1)[None] for x in (queries, *keys))
        mask = None if visible is None else mx.arange(k.shape[2]) < self.array(visible)[:, None]
        heads = mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[3] ** -0.5, mask=mask)
        result = heads[0].swapaxes(0, 1).reshape(len(queries), -1)
        if self._is_new("attend", q.shape, k.shape):
            tokens = _sample_indexes(len(queries))
            limits = None if visible is None else visible[tokens]
            some = self.floats(queries)[tokens]
            expected = _REFERENCE.attend(some, list(map(self.floats, keys)), limits)
            self._compare(f"attention of {queries.shape}", self.floats(result)[tokens], expected)
        return result

    def _upload(self, stored: StoredMatrix) -> Any:
        if isinstance(stored, AffineMatrix):
            words = stored.codes.view(np.uint32)
            return tuple(map(self.array, (words, stored.scales, stored.biases)))
        values = self.array(stored.data)
        return values.view(mx.bfloat16) if stored.qtype is QuantType.BF16 else values

    def _product(self, x: mx.array, weight: MlxArrayWeights) -> Array:
        if isinstance(form := weight.sample, AffineMatrix):
            words, scales, biases = weight.arrays
            return mx.quantized_matmul(x, words, scales, biases, True, form.group, form.bits)
        return x @ weight.arrays.T

    def _as_multiplied(self, x: mx.array, weight: MlxArrayWeights) -> Floats:
        """Return x as `_product` sees it, after any rounding, so that the check is fair."""
        return self.floats(x)

    def _is_new(self, *shapes: Hashable) -> bool:
        """Note these shapes as checked, and return whether they were not before."""
        new = shapes not in self._checked
        self._checked.add(shapes)
        return new

    def _compare(self, what: str, found: Floats, expected: Floats) -> None:
        error, size = np.linalg.norm(found - expected), np.linalg.norm(expected)
        if np.isfinite(size) and not error <= _TOLERANCE * size:  # Weights may hold NaN.
            self._checked.clear()
            raise BackendError(
                f"{self.name} failed its self-check: {what} is off by {error / size:.0%}. "
                "Use --backend cpu, and please report the output of `bonsai-mlx doctor`."
            )


def _sample_indexes(count: int) -> Indexes:
    """Up to 37 indexes, spread evenly from the first to the last."""
    return np.linspace(0, count - 1, min(count, 37), dtype=np.int32)
