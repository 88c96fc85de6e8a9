"""The EncoderOps, made of MLX's built-in operations."""

import math
from collections.abc import Sequence

import mlx.core as mx

from bonsai_mlx.backends.encoder import Activation
from bonsai_mlx.backends.gpu.device_rows import DeviceRows
from bonsai_mlx.backends.mlx.weights import Affine, MlxWeights, product, upload
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.matrix import Matrix

# On Metal, MLX fuses attention for these sizes. For others it may hold all of a piece's scores.
_FUSED_HEAD_SIZES = (64, 80, 128)


def _gelu_tanh(x: mx.array) -> mx.array:
    return x * mx.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def _gelu_erf(x: mx.array) -> mx.array:
    return x * (1 + mx.erf(x / math.sqrt(2))) / 2


_ACTIVATIONS = {Activation.GELU_TANH: _gelu_tanh, Activation.GELU_ERF: _gelu_erf}


class MlxEncoderOps(DeviceRows):
    """The operations for encoders. Activations are float32, since a tower's overflow float16.

    `Heads` are the queries [1, heads, rows, size] and the `Keys` [keys and values, heads, rows,
    size]. Zeros fill the keys and values up to a size that MLX fuses.
    """

    def weight(self, matrix: Matrix, bias: Floats) -> tuple[MlxWeights, mx.array]:
        with self._session():
            return upload(matrix, None, half=False), mx.array(bias)

    def layer_norm(self, x: mx.array, gain: mx.array, bias: mx.array, epsilon: float) -> mx.array:
        with self._session():
            return mx.fast.layer_norm(x, gain, bias, epsilon)

    def linear(
        self,
        x: mx.array,
        weight: tuple[MlxWeights, mx.array],
        activation: Activation | None = None,
        *,
        add: mx.array | None = None,
    ) -> mx.array:
        weights, bias = weight
        with self._session():
            if not isinstance(weights.matrix, Affine):  # Widened for this product only.
                weights = MlxWeights(weights.matrix.astype(mx.float32))
            result = product(x, weights) + bias
            result = _ACTIVATIONS[activation](result) if activation else result
            return result if add is None else result + add

    def split_heads(self, qkv: mx.array, heads: int, rope_table: mx.array) -> list[mx.array]:
        with self._session():
            q, k, v = mx.split(qkv.reshape(len(qkv), 3, heads, -1).transpose(1, 2, 0, 3), 3)
            keys = mx.concatenate([_apply_rope(k, rope_table), v])
            return [_apply_rope(q, rope_table), _padded(keys)]

    def join_keys(self, pieces: Sequence[list[mx.array]]) -> mx.array:
        with self._session():
            return mx.concatenate([keys for _, keys in pieces], axis=2)

    def attend(self, piece: list[mx.array], keys: mx.array) -> mx.array:
        queries, size = piece[0], piece[0].shape[-1]
        with self._session():
            attended = mx.fast.scaled_dot_product_attention(
                _padded(queries), keys[:1], keys[1:], scale=size**-0.5
            )
            return attended[0, :, :, :size].swapaxes(0, 1).flatten(1)


def _apply_rope(x: mx.array, table: mx.array) -> mx.array:
    (a, b), (cosine, sine) = mx.split(x, 2, axis=-1), mx.split(table, 2, axis=-1)
    return mx.concatenate([a * cosine - b * sine, a * sine + b * cosine], axis=-1)


def _padded(heads: mx.array) -> mx.array:
    size = heads.shape[-1]
    missing = next(fused for fused in _FUSED_HEAD_SIZES if fused >= size) - size
    return mx.pad(heads, [(0, 0), (0, 0), (0, 0), (0, missing)]) if missing else heads
