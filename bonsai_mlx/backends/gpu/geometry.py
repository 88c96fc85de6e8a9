"""Which kernel serves an operation, with which constants and on what grid.

Each kernel's header explains its grid. Calls are cached, since a step makes hundreds.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bonsai_mlx.backends.gpu.device import KernelInstance, KernelCall, Shape
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec
from bonsai_mlx.backends.state import DELTA_HEAD, Precision, Recurrence
from bonsai_mlx.formats.matrix import QuantType

QTYPE_IDS = {qtype: number for number, qtype in enumerate(QuantType)}  # As in codes.metal.

_BYTES = {
    1: ActivationFormat.BYTES_FOR_BITS,
    2: ActivationFormat.BYTES_FOR_BITS,
    4: ActivationFormat.BYTES_FOR_NIBBLES,
    8: ActivationFormat.BYTES,
}
_TILE_COST = 8  # Tokens that take as long to multiply as a gemm tile does to decode. Untuned.
_cached = lru_cache(maxsize=1024)


class Epilogue(IntEnum):
    PLAIN = 0
    RESIDUAL = 1
    SWIGLU = 2


class HadamardMode(IntEnum):
    """Of a rotation."""

    FORWARD = 0
    NORMED = 1
    INVERSE = 2


class Tiling(NamedTuple):
    """How a product is cut up: a threadgroup takes `rows` rows of `tokens` tokens."""

    kernel: str
    form: ActivationFormat
    tokens: int
    rows: int
    paired: bool = False


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    precision: Precision
    rotary: int
    gated: bool

    @classmethod
    def of(cls, spec: AttentionSpec, precision: Precision) -> "Heads":
        return cls(spec.heads, spec.kv_heads, spec.size, precision, spec.rope_dims, spec.gated)

    @property
    def shared(self) -> int:
        return self.queries // self.keys


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def make_call(
    kernel: str, grid: Shape, threads: int, outputs: Sequence[tuple[Shape, str]], **constants: int
) -> KernelCall:
    return KernelCall(KernelInstance(kernel, tuple(constants.items()), threads), grid, tuple(outputs))


@_cached
def tiling(variant: Variant, qtype: QuantType, tokens: int) -> Tiling:
    """No tiling computes more than twice its tokens, except in the tensor unit's smallest tile."""
    if variant.tensor and not qtype.dense and tokens >= variant.tensor_min_tokens:
        width = _tile_width(tokens, 16, variant.tensor_tile_tokens)
        return Tiling("tensor_gemm", _BYTES[qtype.bits], width, 64)
    if qtype.dense or not variant.gemm or tokens <= variant.gemv_tokens:
        together = min(1 << (tokens - 1).bit_length(), 8)
        if qtype.dense:
            return Tiling("gemv", ActivationFormat.FLOATS, together, variant.gemv_rows)
        if variant.int8:
            return Tiling("dp4a", _BYTES[qtype.bits], together, variant.gemv_rows)
        form = (
            ActivationFormat.PLANES
            if qtype.low_bit and variant.popcount
            else ActivationFormat.HALVES
        )
        return Tiling("gemv", form, together, variant.gemv_rows)
    width = _tile_width(tokens, 8, variant.gemm_tokens)
    if variant.int8:
        return Tiling("mma", _BYTES[qtype.bits], width, 64)
    return Tiling(
        "gemm", ActivationFormat.HALVES, width, 64, variant.paired and qtype.low_bit and width > 8
    )


def _tile_width(tokens: int, least: int, most: int) -> int:
    """The tokens in a tile, such that all the tiles together cost the least."""
    widths = (width for width in (64, 32, 16, 8) if least <= width <= most)
    return min(widths, key=lambda width: -(-tokens // width) * (width + _TILE_COST))


@_cached
def product(
    tiling: Tiling,
    qtype: QuantType,
    rows: int,
    columns: int,
    tokens: int,
    epilogue: Epilogue,
    form: ActivationFormat,
) -> KernelCall:
    """`form` is that of the result, if the epilogue is SwiGLU."""
    height = 64 if epilogue is Epilogue.SWIGLU else tiling.rows
    output = _groups(tokens, rows // 2, form) if epilogue is Epilogue.SWIGLU else _floats(tokens, rows)
    if tiling.kernel == "gemm":
        threads, own = 128, {"PAIRED": int(tiling.paired)}
    elif tiling.kernel == "mma":
        threads, own = 128, {"FORMAT": int(tiling.input_format)}
    elif tiling.kernel == "tensor_gemm":
        threads = min(4 * tiling.tokens, 128)
        own = {"FORMAT": int(tiling.input_format), "THREADS": threads}
    else:
        threads = _gemv_threads(columns, height, tiling.tokens)
        own = {"FORMAT": int(tiling.input_format), "HEIGHT": height, "THREADS": threads}
    return make_call(
        tiling.kernel,
        (threads * -(-tokens // tiling.tokens), -(-rows // height)),
        threads,
        [output],
        QTYPE=QTYPE_IDS[qtype],
        COLUMNS=columns,
        TOKENS=tiling.tokens,
        EPILOGUE=int(epilogue),
        OUT_FORMAT=int(form),
        **own,
    )


def _gemv_threads(columns: int, height: int, tokens: int) -> int:
    """Share the runs evenly among as few rounds as 16 kB of threadgroup memory allows."""
    runs, quads = -(-columns // 256), height // 4
    rounds = -(-runs * quads // min(256, 1024 // tokens))
    return round_up(-(-runs // rounds) * quads, 32)


@_cached
def embed(qtype: QuantType, columns: int, tokens: int) -> KernelCall:
    outputs = [_floats(tokens, columns)]
    return make_call("embed", (columns, tokens), 32, outputs, QTYPE=QTYPE_IDS[qtype], COLUMNS=columns)


@_cached
def norm(columns: int, epsilon: float, tokens: int, form: ActivationFormat) -> KernelCall:
    grid, outputs = (round_up(columns, 128), tokens), [_groups(tokens, columns, form)]
    return make_call(
        "norm", grid, 128, outputs, COLUMNS=columns, EPSILON=_bits(epsilon), FORMAT=int(form)
    )


@_cached
def rotate(
    columns: int, block: int, way: HadamardMode, epsilon: float, tokens: int, form: ActivationFormat
) -> KernelCall:
    threads = min(block, 256)
    return make_call(
        "rotate",
        (columns // block * threads, tokens),
        threads,
        [_floats(tokens, columns) if way is HadamardMode.INVERSE else _groups(tokens, columns, form)],
        COLUMNS=columns,
        BLOCK=block,
        THREADS=threads,
        MODE=int(way),
        EPSILON=_bits(epsilon),
        FORMAT=int(form),
    )


@_cached
def delta_net(spec: DeltaSpec, tokens: int, form: ActivationFormat) -> KernelCall:
    heads, layout = spec.value_heads, Recurrence(1, spec.key_heads, spec.value_heads)
    return make_call(
        "delta_net",
        (256 * heads + round_up(layout.row_floats, 256),),
        256,
        [_groups(tokens, heads * DELTA_HEAD, form), _floats(layout.part_floats)],
        KEY_HEADS=spec.key_heads,
        HEADS=heads,
        CYCLIC=int(spec.cyclic),
        EPSILON=_bits(spec.epsilon),
        FORMAT=int(form),
    )


@_cached
def join(tokens: int, groups: int, words: int) -> KernelCall:
    grid, outputs = (round_up(groups * words, 128), tokens), [_floats(tokens, groups, words)]
    return make_call("join", grid, 128, outputs, WORDS=groups * words)


@_cached
def rope(heads: Heads, tokens: int, epsilon: float | None) -> KernelCall:
    """`epsilon` is None if q and k have no norms."""
    norms = {"NORMS": int(epsilon is not None), "EPSILON": _bits(epsilon or 0)}
    words = (tokens * heads.keys * 2 * heads.precision.words(heads.size),)
    outputs = [_floats(tokens, heads.queries, heads.size), (words, "uint16"), (words, "uint32")]
    grid = (32 * (heads.queries + 2 * heads.keys), tokens)
    return make_call("rope", grid, 32, outputs, ROPE_DIMS=heads.rotary, **norms, **_of_heads(heads))


@_cached
def attend_pages(variant: Variant, heads: Heads, tokens: int, pages: int) -> KernelCall:
    count = max(n for n in range(1, variant.heads_together + 1) if heads.shared % n == 0)
    grid = (32 * heads.queries // count, tokens, pages)
    outputs = [_floats(tokens, heads.queries, pages, heads.size + 2)]
    return make_call("attend_pages", grid, 32, outputs, COUNT=count, **_of_heads(heads))


@_cached
def attend_merge(heads: Heads, tokens: int, form: ActivationFormat) -> KernelCall:
    width = heads.queries * heads.size
    outputs, constants = [_groups(tokens, width, form)], _shape_of(heads)
    return make_call("attend_merge", (width, tokens), 32, outputs, FORMAT=int(form), **constants)


def prefill_queries(variant: Variant, heads: Heads) -> int:
    """For each SIMD group, which has registers for twice 1,024 dimensions."""
    return min(variant.prefill_queries, 1024 // heads.size)


@_cached
def attend_prefill(
    variant: Variant, heads: Heads, tokens: int, tiles: int, form: ActivationFormat
) -> KernelCall:
    return make_call(
        "attend_prefill",
        (128 * heads.keys, tiles),
        128,
        [_groups(tokens, heads.queries * heads.size, form)],
        COUNT=prefill_queries(variant, heads),
        FORMAT=int(form),
        **_of_heads(heads),
    )


def _of_heads(heads: Heads) -> dict[str, int]:
    return _shape_of(heads) | {"QTYPE": QTYPE_IDS[heads.precision.qtype]}


def _shape_of(heads: Heads) -> dict[str, int]:
    gated = int(heads.gated)
    return {"HEADS": heads.queries, "KV_HEADS": heads.keys, "SIZE": heads.size, "GATED": gated}


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _floats(*shape: int) -> tuple[Shape, str]:
    return shape, "float32"


def _groups(tokens: int, columns: int, form: ActivationFormat) -> tuple[Shape, str]:
    return _floats(tokens, columns // 32, form.words)
