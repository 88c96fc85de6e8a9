"""Array ops on a Mac's GPU: MLX's built-in operations, and our own kernel for 1-bit weights."""

from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from bonsai_mlx.backends.arithmetic import GROUP
from bonsai_mlx.backends.arrays.mlx import MlxArrayOps, MlxArrayWeights
from bonsai_mlx.backends.arrays.protocol import Array
from bonsai_mlx.backends.gpu import geometry, weights
from bonsai_mlx.backends.gpu.device import Device
from bonsai_mlx.backends.gpu.ops import multiply
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.affine import AffineMatrix, StoredMatrix


class _OneBitWeights(NamedTuple):
    """A 1-bit matrix in our kernel's layout, with its biases split off as `offsets`."""

    matrix: weights.GpuWeights
    offsets: mx.array | None  # [rows, groups], to multiply each group's sum of inputs.


class MetalArrayOps(MlxArrayOps):
    """MLX's array ops, extended to the 1-bit weights that MLX cannot multiply."""

    name = "metal"

    def __init__(self, device: Device, exact: bool = False) -> None:
        """If `exact`, a second product makes up for the rounding of activations to int8."""
        super().__init__()
        self._device, self._exact = device, exact
        # So that every product takes ActivationFormat.HALVES.
        self._variant = replace(device.default, popcount=False, tensor=False)

    def _upload(self, stored: StoredMatrix) -> Any:
        if not isinstance(stored, AffineMatrix) or stored.bits != 1:
            return super()._upload(stored)
        matrix, offsets = stored.centered()
        rest = None if offsets is None else self.array(offsets)
        return _OneBitWeights(weights.upload(self._device, matrix), rest)

    def _product(self, x: mx.array, weight: MlxArrayWeights) -> Array:
        if not isinstance(one_bit := weight.arrays, _OneBitWeights):
            return super()._product(x, weight)
        result = self._multiply(x, one_bit.matrix)
        if self._exact:
            result += self._multiply(x - _rounded(x), one_bit.matrix)
        if one_bit.offsets is not None:
            groups = self._effective(x).reshape(len(x), one_bit.offsets.shape[1], -1)
            result += groups.sum(axis=-1) @ one_bit.offsets.T
        return result

    def _as_multiplied(self, x: mx.array, weight: MlxArrayWeights) -> Floats:
        return self.floats(self._effective(x) if isinstance(weight.arrays, _OneBitWeights) else x)

    def _effective(self, x: mx.array) -> mx.array:
        """Return x as our kernel multiplies it: rounded to int8, unless `exact` undoes that."""
        return x if self._exact else _rounded(x)

    def _multiply(self, x: mx.array, matrix: weights.GpuWeights) -> Array:
        tiling = geometry.tiling(self._variant, matrix.qtype, len(x))
        return multiply(self._device, tiling, _halves(x), matrix, geometry.Epilogue.PLAIN)


def _quantized(x: mx.array) -> tuple[mx.array, mx.array]:
    """Return x as groups of whole numbers within 127 of zero, and the groups' scales."""
    groups = x.reshape(len(x), -1, GROUP)
    scales = mx.maximum(mx.abs(groups).max(axis=-1, keepdims=True), 2.0**-60) / 127
    return mx.round(groups / scales), scales


def _halves(x: mx.array) -> mx.array:
    """Quantize x to ActivationFormat.HALVES. A language model's norm kernel does this itself."""
    values, scales = _quantized(x)
    sums = values.sum(axis=-1, keepdims=True).astype(mx.int32)
    words = [part.view(mx.uint32) for part in (values.astype(mx.float16), scales, sums)]
    return mx.concatenate(words, axis=-1).view(mx.float32)


def _rounded(x: mx.array) -> mx.array:
    return mx.multiply(*_quantized(x)).reshape(x.shape)
