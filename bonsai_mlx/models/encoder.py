"""The layers that encoders share, written once for every backend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from bonsai_mlx.backends.encoder import WIDTH_UNIT, EncoderOps, Linear, Rows
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.matrix import Matrix


@dataclass(frozen=True)
class EncoderLoader:
    """Loads an encoder's modules onto a backend, by their names without .weight or .bias."""

    ops: EncoderOps
    read: Callable[[str], Matrix]

    def floats(self, name: str) -> Floats:
        return self.read(name).floats().ravel()

    def linear(self, module: str) -> Linear:
        """Load a matrix and its bias. Zeros fill both axes up to a width that kernels take."""
        matrix, bias = self.read(f"{module}.weight"), self.floats(f"{module}.bias")
        rows, columns = -matrix.rows % WIDTH_UNIT, -matrix.columns % WIDTH_UNIT
        if rows or columns:  # Only a dense matrix can lack columns.
            axes = [(0, rows), (0, columns), (0, 0)][: matrix.data.ndim]
            scales = np.pad(matrix.scales, [(0, rows), (0, 0)])
            matrix = Matrix(matrix.qtype, np.pad(matrix.data, axes), scales)
        return self.ops.weight(matrix, np.pad(bias, (0, rows)))


@dataclass(frozen=True, eq=False)
class LayerNorm:
    """A LayerNorm's gain and bias."""

    gain: Rows
    bias: Rows
    epsilon: float

    @classmethod
    def load(cls, loader: EncoderLoader, module: str, epsilon: float) -> Self:
        gain, bias = loader.floats(f"{module}.weight"), loader.floats(f"{module}.bias")
        return cls(loader.ops.upload(gain), loader.ops.upload(bias), epsilon)

    def __call__(self, ops: EncoderOps, x: Rows) -> Rows:
        return ops.layer_norm(x, self.gain, self.bias, self.epsilon)
