"""Converts a KV page between the protocol's rows and the words that kv_cache.metal describes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.gpu.kv_pools import Words
from bonsai_mlx.backends.state import PAGE, Precision, StateLayout
from bonsai_mlx.formats.matrix import Matrix, QuantType, unpack_codes


def to_words(state: StateLayout, rows: Matrix) -> Words:
    qtype, size = rows.qtype, state.head_size
    codes = rows.data if qtype.dense else rows.integers().view(np.uint8) + np.uint8(_zero(qtype))
    keys, values = _keys_and_values(state, codes)
    key_scales, value_scales = _keys_and_values(state, rows.scales.view(np.uint16))
    keys = _packed(qtype, keys).reshape(len(keys), PAGE, -1, 8).swapaxes(1, 2)
    values = _packed(qtype, values.reshape(len(values), PAGE, size // 32, 32).swapaxes(2, 3))
    parts = keys, key_scales.swapaxes(1, 2), values, value_scales
    return np.hstack([part.reshape(len(part), -1) for part in parts]).reshape(state.kv_layers, -1)


def to_rows(state: StateLayout, precision: Precision, words: Words) -> Matrix:
    qtype, size, heads = precision.qtype, state.head_size, state.kv_layers * state.kv_heads
    codes, scales = np.split(words.reshape(heads, 2, -1), [PAGE * size * qtype.bits // 16], axis=2)
    keys = _unpacked(qtype, codes[:, 0].reshape(heads, -1, PAGE, 8).swapaxes(1, 2))
    values = _unpacked(qtype, codes[:, 1]).reshape(heads, PAGE, 32, size // 32).swapaxes(2, 3)
    rows = _rows(state, keys, values)
    if qtype.dense:
        return Matrix.dense(rows)
    key_scales = scales[:, 0].reshape(heads, -1, PAGE).swapaxes(1, 2)
    integers = (rows - np.uint8(_zero(qtype))).view(np.int8)
    return Matrix.pack(qtype, integers, _rows(state, key_scales, scales[:, 1]).view(np.float16))


def _zero(qtype: QuantType) -> int:
    """The code that stands for zero."""
    return 1 << qtype.bits - 1


def _keys_and_values(state: StateLayout, rows: NDArray[Any]) -> list[NDArray[Any]]:
    """Split a page's rows into keys and values, each [layer and KV head, position, ...]."""
    both = rows.reshape(state.kv_layers, 2, state.kv_heads, PAGE, rows.shape[1])
    return [np.concatenate(both[:, n]) for n in range(2)]


def _rows(state: StateLayout, keys: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """The inverse of `_keys_and_values`."""
    both = np.hstack([each.reshape(state.kv_layers, -1) for each in (keys, values)])
    return both.reshape(state.kv_layers * 2 * state.kv_heads * PAGE, -1)


def _packed(qtype: QuantType, codes: NDArray[Any]) -> Words:
    flat = codes.reshape(len(codes), -1)
    pairs = flat[:, 0::2] | flat[:, 1::2] << 4 if qtype is QuantType.INT4 else flat
    return np.ascontiguousarray(pairs).view(np.uint16)


def _unpacked(qtype: QuantType, words: Words) -> NDArray[Any]:
    flat: NDArray[Any] = np.ascontiguousarray(words).view(np.float16 if qtype.dense else np.uint8)
    return unpack_codes(flat, 4).view(np.uint8) if qtype is QuantType.INT4 else flat
