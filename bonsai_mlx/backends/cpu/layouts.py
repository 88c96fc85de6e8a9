"""Converts pages and slots between the kernels' layouts and those that all backends share.

See attention/cache.h and deltanet/delta.h in csrc/kernels for the kernels' layouts.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.cpu import _native
from bonsai_mlx.backends.cpu.memory import Buffer
from bonsai_mlx.backends.state import DELTA_HEAD, PAGE, Recurrence, StateLayout
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.matrix import Matrix, QuantType

# Pairs of views of the same values: in the kernels' layout, and in the shared layout.
Views = Iterator[tuple[NDArray[Any], NDArray[Any]]]

_EXCESS_8 = 0x88  # Turns two signed nibbles into Q4_0's, and back.


def read_page(state: StateLayout, qtype: QuantType, page: Buffer) -> Matrix:
    count, groups = state.kv_layers * 2 * state.kv_heads * PAGE, state.head_size // qtype.group
    if qtype.dense:
        rows = Matrix.dense(np.empty((count, groups), np.float16))
    else:
        codes = np.empty((count, groups, qtype.group * qtype.bits // 8), np.uint8)
        rows = Matrix(qtype, codes, np.empty((count, groups), np.float16))
    for ours, shared in _page_views(state, page, rows):
        shared[...] = ours
    if qtype is QuantType.INT4:
        rows.data[...] ^= _EXCESS_8
    return rows


def write_page(state: StateLayout, page: Buffer, rows: Matrix) -> None:
    if rows.qtype is QuantType.INT4:
        rows = Matrix(rows.qtype, rows.data ^ _EXCESS_8, rows.scales)
    for ours, shared in _page_views(state, page, rows):
        ours[...] = shared


def read_slot(recurrence: Recurrence, slot: Buffer) -> Floats:
    parts = np.empty((recurrence.layers, recurrence.part_floats), np.float32)
    for ours, shared in _slot_views(recurrence, slot, parts):
        shared[...] = ours
    return parts


def write_slot(recurrence: Recurrence, slot: Buffer, parts: Floats) -> None:
    for ours, shared in _slot_views(recurrence, slot, parts):
        ours[...] = shared


def _page_views(state: StateLayout, page: Buffer, rows: Matrix) -> Views:
    heads = (state.kv_layers, 2, state.kv_heads)
    ours = page.reshape(state.kv_layers, state.kv_heads, 2, -1).swapaxes(1, 2)
    codes = rows.data.reshape(*heads, PAGE, -1)
    own_codes, own_scales = np.split(ours, [codes[0, 0, 0].nbytes], axis=-1)
    own_codes = own_codes.view(codes.dtype)
    yield own_codes.reshape(*heads, -1, PAGE)[:, 0].swapaxes(-1, -2), codes[:, 0]
    yield own_codes.reshape(codes.shape)[:, 1], codes[:, 1]
    if not rows.qtype.dense:
        halves = own_scales.view(np.float16).reshape(*heads, -1, PAGE)
        yield halves.swapaxes(-1, -2), rows.scales.reshape(*heads, PAGE, -1)


def _slot_views(recurrence: Recurrence, slot: Buffer, parts: Floats) -> Views:
    ours = slot.view(np.float32).reshape(parts.shape)
    heads, split = (recurrence.layers, recurrence.value_heads), recurrence.state_floats
    tiles = ours[:, :split].reshape(*heads, -1, DELTA_HEAD, _native.DELTA_TILE).swapaxes(2, 3)
    yield tiles, parts[:, :split].reshape(tiles.shape)
    yield ours[:, split:], parts[:, split:]
