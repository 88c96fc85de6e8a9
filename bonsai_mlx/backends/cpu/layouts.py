"""Converts pages and slots between the kernels' layouts and those that all backends share.

See attention/cache.h and deltanet/delta.h in csrc/kernels for the kernels' layouts.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.cpu import _native
from bonsai_mlx.backends.cpu.memory import Buffer
from bonsai_mlx.backends.state import (
    DELTA_HEAD,
    PAGE,
    PageContents,
    Precision,
    Recurrence,
    StateLayout,
)
from bonsai_mlx.base.arrays import Floats

# Pairs of views of the same values: in the kernels' layout, and in the shared layout.
Views = Iterator[tuple[NDArray[Any], NDArray[Any]]]


def read_page(state: StateLayout, precision: Precision, page: Buffer) -> PageContents:
    contents = state.empty_page(precision)
    for ours, shared in _page_views(precision, page, contents):
        shared[...] = ours
    return contents


def write_page(precision: Precision, page: Buffer, contents: PageContents) -> None:
    for ours, shared in _page_views(precision, page, contents):
        ours[...] = shared


def read_slot(recurrence: Recurrence, slot: Buffer) -> Floats:
    parts = np.empty((recurrence.layers, recurrence.part_floats), np.float32)
    for ours, shared in _slot_views(recurrence, slot, parts):
        shared[...] = ours
    return parts


def write_slot(recurrence: Recurrence, slot: Buffer, parts: Floats) -> None:
    for ours, shared in _slot_views(recurrence, slot, parts):
        ours[...] = shared


def _page_views(precision: Precision, page: Buffer, contents: PageContents) -> Views:
    codes, scales = (array.swapaxes(1, 2) for array in contents)  # The kernels go head by head.
    *heads, halves, _, size = codes.shape
    own_codes, own_scales = np.split(page.reshape(*heads, -1), [codes[0, 0].nbytes], axis=-1)
    own_codes = own_codes.view(codes.dtype).reshape(*heads, halves, -1)
    terms = 4 if precision.quantized else 1  # The terms of a sum that lie side by side.

    keys = own_codes[:, :, 0].reshape(*heads, -1, PAGE, terms).swapaxes(2, 3)
    yield keys, codes[:, :, 0].reshape(keys.shape)
    if halves == 2:
        values = own_codes[:, :, 1].reshape(*heads, -1, size, terms).swapaxes(3, 4)
        yield values, codes[:, :, 1].reshape(values.shape)
    if precision.quantized:
        yield own_scales.view(np.float32).reshape(scales.shape), scales


def _slot_views(recurrence: Recurrence, slot: Buffer, parts: Floats) -> Views:
    ours = slot.view(np.float32).reshape(parts.shape)
    heads, split = (recurrence.layers, recurrence.value_heads), recurrence.state_floats
    tiles = ours[:, :split].reshape(*heads, -1, DELTA_HEAD, _native.DELTA_TILE).swapaxes(2, 3)
    yield tiles, parts[:, :split].reshape(tiles.shape)
    yield ours[:, split:], parts[:, split:]
