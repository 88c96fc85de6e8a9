"""Converts a KV page between `PageContents` and the words of a pool, as [layers, words].

kv_cache.metal describes the pool's layout in f16, and integer_cache.metal in q8 and q4.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.gpu.kv_pools import Words
from bonsai_mlx.backends.state import PageContents, Precision, StateLayout


def to_words(precision: Precision, page: PageContents) -> Words:
    parts = _parts(precision, PageContents(*map(np.ascontiguousarray, page)))
    layers, heads = parts[0].shape[:2]
    words = np.concatenate([part.reshape(layers, heads, -1) for part in parts], axis=2)
    return words.reshape(layers, -1).view(np.uint16)


def to_contents(state: StateLayout, precision: Precision, words: Words) -> PageContents:
    page = state.empty_page(precision)
    parts = _parts(precision, page)
    rest = words.view(parts[0].dtype).reshape(state.kv_layers, state.kv_heads, -1)
    for part in parts:
        own, rest = np.split(rest, [part[0, 0].size], axis=2)
        part[...] = own.reshape(part.shape)
    return page


def _parts(precision: Precision, page: PageContents) -> list[NDArray[Any]]:
    """Return views of a page, each [layer, KV head, ...], in the order that a pool has them."""
    if precision.quantized:
        codes, scales = (array.view(np.uint32) for array in page)
        return [codes.transpose(0, 2, 1, 4, 3), scales.swapaxes(1, 2)]
    keys, values = page.codes.view(np.uint16).swapaxes(0, 1)
    return [
        keys.reshape(*keys.shape[:3], -1, 8).swapaxes(2, 3),
        values.reshape(*values.shape[:3], -1, 32).swapaxes(3, 4),
    ]
