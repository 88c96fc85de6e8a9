"""Which kernel serves an operation, with which constants and on what grid.

Each kernel's header explains its grid. Calls are cached, since a step makes hundreds.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bonsai_mlx.backends.arithmetic import head_rotation
from bonsai_mlx.backends.encoder import Activation
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.gpu.device import KernelCall, KernelInstance, Shape
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec
from bonsai_mlx.backends.state import DELTA_HEAD, Precision, Recurrence
from bonsai_mlx.formats.matrix import QuantType

QTYPE_IDS = {qtype: number for number, qtype in enumerate(QuantType)}  # As in codes.metal.

# The activations' format for int8 dot products, by the bits in a weight.
_BYTE_FORMATS = {
    1: ActivationFormat.BYTES_FOR_BITS,
    2: ActivationFormat.BYTES_FOR_BITS,
    4: ActivationFormat.BYTES_FOR_NIBBLES,
    8: ActivationFormat.BYTES,
}
_ACTIVATION_IDS = {None: 0, Activation.GELU_TANH: 1, Activation.GELU_ERF: 2}  # See activate.metal.
_DENSE_TILE = 64  # The tokens and the rows in a tile of dense_gemm.
_TILE_COST = 8  # Tokens that take as long to multiply as a gemm tile does to decode. Untuned.
_INTEGER_QUERIES = 8  # For each SIMD group, as fixed in integer_prefill.metal. Untuned.
_cached = lru_cache(maxsize=1024)


class Epilogue(IntEnum):
    """What a matrix product does with its sums. The numbers are those of matrix.metal."""

    PLAIN = 0
    RESIDUAL = 1
    SWIGLU = 2


class HadamardMode(IntEnum):
    """The direction of a Hadamard rotation. NORMED is FORWARD, after an RMSNorm."""

    FORWARD = 0
    NORMED = 1
    INVERSE = 2


class Tiling(NamedTuple):
    """How a product is cut up: a threadgroup takes `rows` rows of `tokens` tokens."""

    kernel: str
    input_format: ActivationFormat
    tokens: int
    rows: int
    paired: bool = False  # Two tokens in each element. See gemm.metal.


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def make_call(
    kernel: str, grid: Shape, threads: int, outputs: Sequence[tuple[Shape, str]], **constants: int
) -> KernelCall:
    plain = tuple((name, int(value)) for name, value in constants.items())  # No enums or bools.
    return KernelCall(KernelInstance(kernel, plain, threads), grid, tuple(outputs))


def is_flat(qtype: QuantType, rows: int) -> bool:
    """Whether a dense matrix has too few rows for dense_gemm's tiles to fill a GPU. Untuned.

    A DeltaNet's gates are flat, and stay with gemv, which shares out the columns too.
    """
    return qtype.dense and rows < 4 * _DENSE_TILE


@_cached
def tiling(variant: Variant, qtype: QuantType, tokens: int, flat: bool = False) -> Tiling:
    """Choose the kernel and the tile for a matrix product of this many tokens.

    No tiling computes more than twice its tokens, except in the tensor unit's smallest tile.
    """
    if variant.tensor and not qtype.dense and tokens >= variant.tensor_min_tokens:
        width = _tile_width(tokens, 16, variant.tensor_tile_tokens)
        return Tiling("tensor_gemm", _BYTE_FORMATS[qtype.bits], width, 64)
    if variant.dense_gemm and qtype.dense and not flat and 2 * tokens >= _DENSE_TILE:
        return Tiling("dense_gemm", ActivationFormat.FLOATS, _DENSE_TILE, _DENSE_TILE)
    if qtype.dense or not variant.gemm or tokens <= variant.gemv_tokens:
        together = min(1 << (tokens - 1).bit_length(), 8)
        if qtype.dense:
            return Tiling("gemv", ActivationFormat.FLOATS, together, variant.gemv_rows)
        if variant.int8:
            return Tiling("dp4a", _BYTE_FORMATS[qtype.bits], together, variant.gemv_rows)
        if qtype.low_bit and variant.popcount:
            return Tiling("gemv", ActivationFormat.PLANES, together, variant.gemv_rows)
        return Tiling("gemv", ActivationFormat.HALVES, together, variant.gemv_rows)
    width = _tile_width(tokens, 8, variant.gemm_tokens)
    if variant.int8:
        return Tiling("mma" if variant.mma else "dp4a_gemm", _BYTE_FORMATS[qtype.bits], width, 64)
    paired = variant.paired and qtype.low_bit and width > 8
    return Tiling("gemm", ActivationFormat.HALVES, width, 64, paired)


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
    fmt: ActivationFormat,
) -> KernelCall:
    """A matrix product. `fmt` is the format of the result, if the epilogue is SwiGLU."""
    height, output = tiling.rows, _floats(tokens, rows)
    if epilogue is Epilogue.SWIGLU:
        height, output = 64, _groups(tokens, rows // 2, fmt)
    threads = 128
    own: dict[str, int] = {"FORMAT": tiling.input_format}
    if tiling.kernel == "gemm":
        own = {"PAIRED": tiling.paired}
    elif tiling.kernel == "dense_gemm":
        own = {}
    elif tiling.kernel == "tensor_gemm":
        own["THREADS"] = threads = min(4 * tiling.tokens, 128)
    elif tiling.kernel in ("gemv", "dp4a"):
        threads = _gemv_threads(columns, height, tiling.tokens)
        own |= {"HEIGHT": height, "THREADS": threads}
    grid = threads * -(-tokens // tiling.tokens), -(-rows // height)
    own |= {"QTYPE": QTYPE_IDS[qtype], "COLUMNS": columns, "TOKENS": tiling.tokens}
    own |= {"EPILOGUE": epilogue, "OUT_FORMAT": fmt}
    return make_call(tiling.kernel, grid, threads, [output], **own)


def _gemv_threads(columns: int, height: int, tokens: int) -> int:
    """Share a row's runs of 256 columns evenly among as few rounds as fit 16 kB of memory."""
    runs, quads = -(-columns // 256), height // 4
    rounds = -(-runs * quads // min(256, 1024 // tokens))
    return round_up(-(-runs // rounds) * quads, 32)


@_cached
def embed(qtype: QuantType, columns: int, tokens: int) -> KernelCall:
    grid, outputs = (columns, tokens), [_floats(tokens, columns)]
    return make_call("embed", grid, 32, outputs, QTYPE=QTYPE_IDS[qtype], COLUMNS=columns)


@_cached
def norm(columns: int, epsilon: float, tokens: int, fmt: ActivationFormat) -> KernelCall:
    grid, out = (round_up(columns, 128), tokens), _groups(tokens, columns, fmt)
    return make_call("norm", grid, 128, [out], COLUMNS=columns, EPSILON=_bits(epsilon), FORMAT=fmt)


@_cached
def rotate(
    columns: int, block: int, mode: HadamardMode, epsilon: float, tokens: int, fmt: ActivationFormat
) -> KernelCall:
    threads, inverse = min(block, 256), mode is HadamardMode.INVERSE
    return make_call(
        "rotate",
        (columns // block * threads, tokens),
        threads,
        [_floats(tokens, columns) if inverse else _groups(tokens, columns, fmt)],
        COLUMNS=columns,
        BLOCK=block,
        THREADS=threads,
        MODE=mode,
        EPSILON=_bits(epsilon),
        FORMAT=fmt,
    )


@_cached
def delta_net(spec: DeltaSpec, tokens: int, fmt: ActivationFormat) -> KernelCall:
    heads, layout = spec.value_heads, Recurrence(1, spec.key_heads, spec.value_heads)
    return make_call(
        "delta_net",
        (256 * heads + round_up(layout.row_floats, 256),),
        256,
        [_groups(tokens, heads * DELTA_HEAD, fmt), _floats(layout.part_floats)],
        KEY_HEADS=spec.key_heads,
        HEADS=heads,
        CYCLIC=spec.cyclic,
        EPSILON=_bits(spec.epsilon),
        FORMAT=fmt,
    )


@_cached
def join(tokens: int, groups: int, words: int) -> KernelCall:
    grid, outputs = (round_up(groups * words, 128), tokens), [_floats(tokens, groups, words)]
    return make_call("join", grid, 128, outputs, WORDS=groups * words)


@_cached
def rope(spec: AttentionSpec, precision: Precision, tokens: int, norms: bool) -> KernelCall:
    """The head norms, if q and k have them, then RoPE and the encoding of k and v."""
    words = (tokens * spec.kv_heads * precision.entry_bytes(spec.size) // 2,)
    if precision.quantized:
        query_floats, heads = spec.size // 4 + 1, spec.heads + spec.kv_heads
    else:
        query_floats, heads = spec.size, spec.heads + 2 * spec.kv_heads
    outputs = [_floats(tokens, spec.heads, query_floats), (words, "uint16"), (words, "uint32")]
    own = {"NORMS": norms, "EPSILON": _bits(spec.epsilon if norms else 0)}
    own |= {"ROPE_DIMS": spec.rope_dims, "BITS": precision.bits}
    return make_call("rope", (32 * heads, tokens), 32, outputs, **own, **_head_constants(spec))


@_cached
def attend_pages(
    variant: Variant, spec: AttentionSpec, precision: Precision, tokens: int, pages: int
) -> KernelCall:
    shared = spec.heads // spec.kv_heads
    count = max(n for n in range(1, variant.heads_together + 1) if shared % n == 0)
    grid = (32 * spec.heads // count, tokens, pages)
    outputs = [_floats(tokens, spec.heads, pages, spec.size + 2)]
    kernel, own = "attend_pages", {"COUNT": count}
    if precision.quantized:
        unit = "dp4a" if variant.int8 and variant.attention_units else "plain"
        kernel, own["BITS"] = f"integer_pages_{unit}", precision.bits
    return make_call(kernel, grid, 32, outputs, **own, **_head_constants(spec))


@_cached
def attend_merge(
    spec: AttentionSpec, precision: Precision, tokens: int, fmt: ActivationFormat
) -> KernelCall:
    width = spec.heads * spec.size
    grid, outputs = (width, tokens), [_groups(tokens, width, fmt)]
    threads = head_rotation(spec.size).block if precision.quantized else 32
    own = {"FORMAT": fmt, "ROTATED": precision.quantized}
    return make_call("attend_merge", grid, threads, outputs, **own, **_head_constants(spec))


def prefill_queries(variant: Variant, spec: AttentionSpec, precision: Precision) -> int:
    """The queries that a SIMD group takes. In f16 its registers hold twice 1,024 dimensions."""
    if precision.quantized:
        return _INTEGER_QUERIES
    return min(variant.prefill_queries, 1024 // spec.size)


@_cached
def attend_prefill(
    variant: Variant,
    spec: AttentionSpec,
    precision: Precision,
    tokens: int,
    tiles: int,
    fmt: ActivationFormat,
) -> KernelCall:
    """Attention for long spans."""
    grid, outputs = (128 * spec.kv_heads, tiles), [_groups(tokens, spec.heads * spec.size, fmt)]
    if precision.quantized:
        kernel, own = f"integer_prefill_{_prefill_unit(variant)}", {"BITS": precision.bits}
    else:
        kernel, own = "attend_prefill", {"COUNT": prefill_queries(variant, spec, precision)}
    return make_call(kernel, grid, 128, outputs, FORMAT=fmt, **own, **_head_constants(spec))


def _prefill_unit(variant: Variant) -> str:
    """The unit for integer attention in long spans: the same as for their matrix products."""
    if variant.attention_units and not variant.matrix_unit:
        return "dp4a"
    if not (variant.attention_units and (variant.tensor or variant.gemm)):
        return "plain"
    return "tensor" if variant.tensor else "mma" if variant.mma else "matrix"


@_cached
def layer_norm(columns: int, epsilon: float, rows: int, fmt: ActivationFormat) -> KernelCall:
    own = {"COLUMNS": columns, "EPSILON": _bits(epsilon), "FORMAT": fmt}
    return make_call("layer_norm", (128, rows), 128, [_rows(rows, columns, fmt)], **own)


@_cached
def activate(
    biased: bool,
    activation: Activation | None,
    adds: bool,
    fmt: ActivationFormat,
    rows: int,
    columns: int,
) -> KernelCall:
    grid, outputs = (round_up(columns, 128), rows), [_rows(rows, columns, fmt)]
    own = {"BIASED": biased, "ACTIVATION": _ACTIVATION_IDS[activation], "ADDS": adds}
    return make_call("activate", grid, 128, outputs, **own, FORMAT=fmt)


@_cached
def split_heads(heads: int, size: int, rows: int) -> KernelCall:
    outputs = [_floats(rows, heads, size), _floats(rows, 2 * heads, size)]
    return make_call("split_heads", (heads * size, rows), 32, outputs, HEADS=heads, SIZE=size)


@_cached
def attend_full(variant: Variant, heads: int, size: int, rows: int) -> KernelCall:
    """An encoder's attention. Larger heads leave a thread the registers for fewer queries."""
    count = min(variant.prefill_queries // 2, 4 if size <= 80 else 2)
    grid, outputs = (128 * -(-rows // (16 * count)), heads), [_floats(rows, heads * size)]
    return make_call("attend_full", grid, 128, outputs, HEADS=heads, SIZE=size, COUNT=count)


def _head_constants(spec: AttentionSpec) -> dict[str, int]:
    return {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "SIZE": spec.size, "GATED": spec.gated}


def _bits(value: float) -> int:
    """A float's bits, since a kernel's constants must be integers."""
    return int(np.float32(value).view(np.int32))


def _floats(*shape: int) -> tuple[Shape, str]:
    return shape, "float32"


def _groups(tokens: int, columns: int, fmt: ActivationFormat) -> tuple[Shape, str]:
    return _floats(tokens, columns // 32, fmt.words)


def _rows(rows: int, columns: int, fmt: ActivationFormat) -> tuple[Shape, str]:
    """As `_groups`, but floats keep the shape of an encoder's rows."""
    return _floats(rows, columns) if fmt is ActivationFormat.FLOATS else _groups(rows, columns, fmt)
