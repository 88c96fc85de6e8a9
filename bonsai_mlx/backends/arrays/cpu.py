"""The `cpu` kit: the C kernels on NumPy's arrays, with a piece of the rows on each thread.

The pieces do not depend on the number of threads, and so neither does any bit of the result.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.arrays.protocol import Array, Item, Keys, Result, Weight
from bonsai_mlx.backends.arrays.reference import ReferenceArrayOps
from bonsai_mlx.backends.cpu.eager import Kernels
from bonsai_mlx.backends.cpu.recorder import Panels
from bonsai_mlx.backends.step import Indexes
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.affine import AffineMatrix, StoredMatrix
from bonsai_mlx.formats.matrix import Matrix, QuantType


class CpuArrayWeights(NamedTuple):
    panels: Panels
    offsets: Panels | None = None  # [rows, groups], to multiply each group's sum of inputs.
    group: int = 0

    @property
    def rows(self) -> int:
        return self.panels.rows


class CpuArrayOps(ReferenceArrayOps):
    tokens = 64  # On AMX, 32 is a tenth slower. 128 gains little, and spreads less evenly.

    def __init__(self, tier: str, threads: int, exact: bool = False) -> None:
        """If `exact`, a second product makes up for the rounding of activations to int8."""
        self.name = f"cpu:{tier}"
        self._kernels, self._threads, self._exact = Kernels(tier, threads), threads, exact

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        def in_session(item: Item) -> Result:
            with self.session():
                return work(item)

        pool = ThreadPoolExecutor(self._threads)
        try:
            return list(pool.map(in_session, items))
        finally:
            pool.shutdown(cancel_futures=True)

    def matrix(self, stored: StoredMatrix) -> Weight:
        if not isinstance(stored, AffineMatrix):
            return CpuArrayWeights(self._kernels.weights(stored))
        matrix, offsets = stored.centered()
        rest = None if offsets is None else self._kernels.weights(Matrix.dense(offsets))
        return CpuArrayWeights(self._kernels.weights(matrix), rest, stored.group)

    def linear(self, x: Floats, weight: CpuArrayWeights) -> Array:
        product, panels = self._kernels.product, weight.panels
        if (
            panels.qtype is QuantType.INT4
        ):  # In the order that `AffineMatrix.centered` leaves its columns.
            x = x.reshape(-1, 16, 2).swapaxes(1, 2).reshape(x.shape)
        if self._exact and not panels.qtype.dense:
            values, scales = arithmetic.quantize(x)
            coarse = (values * scales[..., None]).reshape(x.shape)
            result = product(coarse, panels) + product(x - coarse, panels)
        else:
            result = product(x, panels)
        if weight.offsets:
            sums = np.einsum("tgi->tg", x.reshape(len(x), -1, weight.group))
            result += product(sums, weight.offsets)
        return result

    def swiglu(self, x: Floats, gate_up: CpuArrayWeights) -> Array:
        return self._kernels.swiglu(self.linear(x, gate_up))

    def keys(self, pieces: Sequence[tuple[Floats, Floats]]) -> Keys:
        def of_head(head: int) -> tuple[Panels, Panels]:
            k, v = (np.concatenate([pair[side][:, head] for pair in pieces]) for side in (0, 1))
            return self._kernels.head(k, v)

        return self.each(of_head, range(pieces[0][0].shape[1]))

    def attend(self, queries: Floats, keys: Keys, visible: Indexes | None = None) -> Array:
        tokens, heads, size = queries.shape
        shared = [keys[head * len(keys) // heads] for head in range(heads)]
        results = self._kernels.attend(queries.swapaxes(0, 1) * size**-0.5, shared, visible)
        return results.swapaxes(0, 1).reshape(tokens, -1)
