"""The arithmetic that every same-bits backend must reproduce, in plain NumPy.

Floats are float32. Every sum starts at +0 and has one fixed order, which depends on no batch size,
thread count or vector width. docs/internals.md gives the reasons.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bonsai_mlx.backends.state import PAGE, TAPS, Precision
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.hadamard import Hadamard

GROUP = 32  # Activations that share a scale.
RUN = 256  # Columns that are summed before they join a row's total.
FLOOR = 2.0**-40  # See `floored`.
HALF_MAX = 65504  # The largest float16.
STRANDS = 8  # Partial sums in a DeltaNet's `readout`.
KEY_EPSILON = 1e-6  # For the L2 norm on a DeltaNet's queries and keys.

f32 = np.float32


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Floats:
    """a * b + c, rounded once.

    The product is exact in float64, but the sum would round there and again to float32. Moving
    an inexact sum to its odd neighbour makes the second rounding the right one.
    """
    product, addend = np.multiply(a, b, dtype=np.float64), np.asarray(c, np.float64)
    total = product + addend
    part = total - product
    error = (product - (total - part)) + (addend - part)
    bits = total.view(np.int64)
    odd = (bits - (error * total < 0)) | (error != 0)
    result: Floats = odd.view(np.float64).astype(f32)
    return result


def inverse(x: Floats) -> Floats:
    return np.ones_like(x) / x


def chain(a: Floats, b: Floats) -> Floats:
    """a @ b, each sum being one chain of fma in ascending order."""
    total = np.zeros((*a.shape[:-1], b.shape[-1]), f32)
    for i in range(a.shape[-1]):
        total = fma(a[..., i, None], b[..., i, None, :], total)
    return total


def tree_sum(x: Floats) -> Floats:
    """Sum the last axis by adding its upper half to its lower half until one value is left."""
    while (half := x.shape[-1] // 2) > 0:
        x = x[..., :half] + x[..., half:]
    return x


def exp(x: Floats) -> Floats:
    """e^x for x <= 0, within 3e-7. The result is 0 below -40, so that no subnormal arises."""
    live = x >= -40
    x = np.where(live, x, f32(0))
    n = np.rint(x * f32(1.44269504))
    r = fma(n, f32(2.12194440e-4), fma(n, f32(-0.693359375), x))
    series = np.full_like(x, f32(1 / 720))
    for factorial in (120, 24, 6, 2, 1, 1):
        series = fma(series, r, f32(1 / factorial))
    return np.where(live, np.ldexp(series, n.astype(np.int32)), f32(0))


def floored(x: Floats) -> Floats:
    """Flush values smaller than FLOOR to zero.

    Products of what remains, and their sums, are multiples of 2^-126. So however far a recurrent
    state decays, nothing is subnormal, and a GPU that flushes subnormals gives the same bits.
    """
    return np.where(np.abs(x) < FLOOR, f32(0), x)


def sum_of_products(a: Floats, b: Floats) -> Floats:
    """Sum a * b along the last axis, in 128 accumulators that a tree then adds up."""
    sums = np.zeros((*a.shape[:-1], 128), f32)
    for start in range(0, a.shape[-1], 128):
        left, right = a[..., start : start + 128], b[..., start : start + 128]
        sums[..., : left.shape[-1]] = fma(left, right, sums[..., : left.shape[-1]])
    return tree_sum(sums)


def sum_of_squares(x: Floats) -> Floats:
    return sum_of_products(x, x)


def over_rms(x: Floats, epsilon: float) -> Floats:
    """Divide the last axis by its root mean square."""
    return x * inverse(np.sqrt(sum_of_squares(x) / f32(x.shape[-1]) + f32(epsilon)))


def rms_norm(x: Floats, gain: Floats, epsilon: float) -> Floats:
    return over_rms(x, epsilon) * gain


def layer_norm(x: Floats, gain: Floats, bias: Floats, epsilon: float) -> Floats:
    mean = sum_of_products(x, np.ones_like(x)) / f32(x.shape[-1])
    return fma(over_rms(x - mean, epsilon), gain, bias)


def hadamard(x: Floats, block: int) -> Floats:
    """The normalized Walsh-Hadamard transform of each `block` values.

    Butterflies go between neighbours first, then at twice the distance, and so on.
    """
    y, distance = floored(x), 1
    while distance < block:
        a, b = np.moveaxis(y.reshape(-1, 2, distance), 1, 0)
        y, distance = np.stack([a + b, a - b], axis=1), 2 * distance
    result: Floats = y.reshape(x.shape) * (1 / np.sqrt(f32(block)))
    return result


def into_basis(x: Floats, rotation: Hadamard) -> Floats:
    """Rotate activations into the basis in which a Hadamard-rotated matrix is stored."""
    return hadamard(x * rotation.signs, rotation.block)


def out_of_basis(x: Floats, rotation: Hadamard) -> Floats:
    """The inverse of `into_basis`, for the rows of a rotated embedding table."""
    return hadamard(x, rotation.block) * rotation.signs


def quantize(x: Floats) -> tuple[Floats, Floats]:
    """Return whole numbers within +-127 [tokens, groups, 32], and their scales [tokens, groups]."""
    groups = x.reshape(len(x), x.shape[1] // GROUP, GROUP)
    peak = np.abs(groups).max(axis=-1)
    peak[peak < 2.0**-60] = 0
    factor = np.divide(127, peak, out=np.zeros_like(peak), where=peak != 0)
    return np.rint(groups * factor[..., None]), peak / 127


def packed_product(x: Floats, integers: NDArray[np.int8], scales: Floats) -> Floats:
    """x @ weights.T, for weights [rows, groups, 32] with scales [rows, groups]."""
    values, value_scales = quantize(x)
    total = np.zeros((len(x), len(integers)), f32)
    groups = range(values.shape[1])
    for first in groups[:: RUN // GROUP]:
        run = np.zeros_like(total)
        for g in groups[first : first + RUN // GROUP]:
            dot = values[:, g] @ integers[:, g].T.astype(f32)  # Small integers: exact in any order.
            run = fma(scales[:, g] * dot, value_scales[:, g, None], run)
        total += run
    return total


def dense_product(x: Floats, weights: Floats) -> Floats:
    """x @ weights.T, for float weights. Each run of columns is a chain, and runs add in order."""
    total = np.zeros((len(x), len(weights)), f32)
    for start in range(0, x.shape[1], RUN):
        total += chain(x[:, start : start + RUN], weights[:, start : start + RUN].T)
    return total


def times_sigmoid(value: Floats, gate: Floats) -> Floats:
    """value * sigmoid(gate), taking `exp` only of numbers that are at most 0."""
    e = exp(-np.abs(gate))
    result: Floats = np.where(gate >= 0, value, value * e) / (e + f32(1))
    return result


def silu(x: Floats) -> Floats:
    return times_sigmoid(x, x)


def swiglu(gate: Floats, up: Floats) -> Floats:
    return silu(gate) * up


def gelu_tanh(x: Floats) -> Floats:
    """GELU in its tanh approximation, which is x times a sigmoid."""
    return times_sigmoid(x, x * fma(x * x, f32(0.0713548163), f32(1.5957691216)))


def gelu_erf(x: Floats) -> Floats:
    """GELU: x times the normal distribution's mass below x.

    The mass beyond |x| is Abramowitz and Stegun's formula 26.2.17, which errs by under 1e-7. Its
    coefficients here include the density's factor of 1 / sqrt(2 pi).
    """
    size = np.abs(x)
    t = inverse(fma(size, f32(0.2316419), f32(1)))
    series = np.full_like(x, f32(0.530702714))
    for coefficient in (-0.726576013, 0.710706870, -0.142248368, 0.127414796):
        series = fma(series, t, f32(coefficient))
    tail = series * t * exp(x * f32(-0.5) * x)
    return fma(-size, tail, np.where(x > 0, x, f32(0)))


def stretched(table: Floats, count: int) -> Floats:
    """Resample the first axis to `count` entries, linearly and with both ends kept in place.

    Stretching a vision tower's table of positions along its rows, and then along its columns, is
    bilinear interpolation. The host does this for every backend.
    """
    below, remainder = np.divmod(np.arange(count) * (len(table) - 1), max(count - 1, 1))
    above = np.minimum(below + 1, len(table) - 1)
    share = (remainder / max(count - 1, 1)).astype(f32).reshape(-1, *[1] * (table.ndim - 1))
    result: Floats = table[below] + share * (table[above] - table[below])
    return result


def softplus(x: Floats) -> Floats:
    """ln(1 + e^x). With e = e^-|x|, ln(1 + e) is twice the inverse tanh of e / (e + 2)."""
    e = exp(-np.abs(x))
    z = e / (e + f32(2))
    series = np.full_like(x, f32(2 / 15))
    for odd in (13, 11, 9, 7, 5, 3, 1):
        series = fma(series, z * z, f32(2 / odd))
    return fma(series, z, np.maximum(x, f32(0)))


def apply_rope(x: Floats, table: Floats) -> Floats:
    """Apply RoPE to the first n values of each head of x [tokens, heads, size].

    `table` [tokens, n] has the cosines, then the sines. Value i is paired with value i + n / 2.
    """
    width = table.shape[-1]
    a, b, rest = np.split(x, [width // 2, width], axis=-1)
    cosine, sine = np.split(table[:, None], 2, axis=-1)
    return np.concatenate([fma(a, cosine, -(b * sine)), fma(a, sine, b * cosine), rest], axis=-1)


def head_rotation(size: int) -> Hadamard:
    """The rotation of queries, keys and values in a quantized KV cache.

    Rotating spreads an outlier over the whole head, and changes no dot product. The block is the
    largest power of two that divides `size`. The signs are the Rudin-Shapiro sequence, which
    spreads a constant head too.
    """
    signs = [(-1) ** (i & i >> 1).bit_count() for i in range(size)]
    return Hadamard(np.array(signs, f32), block=size & -size)


def rotate_heads(x: Floats) -> Floats:
    """Rotate the last axis. Clipping keeps scales finite, so that a weight of 0 always gives 0."""
    return into_basis(np.clip(x, -HALF_MAX, HALF_MAX), head_rotation(x.shape[-1]))


def peak_scaling(x: Floats, level: int) -> tuple[Floats, Floats]:
    """Return the factor that takes the last axis' peak to `level`, and the scale that undoes it."""
    peak = floored(np.abs(x).max(axis=-1, keepdims=True))
    return np.divide(level, peak, out=np.zeros_like(peak), where=peak != 0), peak / f32(level)


def round_by_peak(x: Floats, level: int) -> tuple[Floats, Floats]:
    """Return whole numbers within +-`level`, and their scale [..., 1]."""
    factor, scale = peak_scaling(x, level)
    return np.rint(x * factor), scale


def encode_kv(pairs: Floats, precision: Precision) -> tuple[NDArray[Any], Floats]:
    """Round keys and values [2, ..., size] to the codes and scales of `PageContents`.

    q8 rounds each rotated head to +-127. q4 cuts the range from -peak to peak into 32 equal cells
    for a key and 8 for a value, and puts both cells' numbers in one byte. Keys get more bits
    because their errors pass through an exponential, while values' errors average out.
    """
    if precision is Precision.F16:
        return np.clip(pairs, -HALF_MAX, HALF_MAX).astype(np.float16), pairs[:0, ..., 0]
    rotated = rotate_heads(pairs)
    if precision is Precision.Q8:
        codes, scales = round_by_peak(rotated, 127)
        return codes.astype(np.int8), scales[..., 0]
    factor, scales = peak_scaling(rotated, 128)
    key, value = np.clip(fma(rotated, factor, 128), 0, 255).astype(np.uint8)
    return (key & 0xF8 | value >> 5)[None], scales[..., 0]


def decode_kv(codes: NDArray[Any], precision: Precision) -> Floats:
    """Return keys and values [2, ..., size], before any scales. In q4 each is its cell's middle."""
    if precision is Precision.Q4:
        return np.concatenate([(codes & 0xF8) - f32(124), (codes & 7) * f32(32) - f32(112)])
    return codes.astype(f32)


def online_softmax(
    queries: Floats,
    positions: NDArray[np.int32],
    score: Callable[[NDArray[np.bool_], slice], Floats],
    gather: Callable[[Floats, slice], Floats],
) -> Floats:
    """Causal attention, in which each page gets a softmax of its own and pages merge in order.

    `score` multiplies some rows of the queries by a page's keys, and `gather` multiplies weights by
    a page's values.
    """
    result = np.zeros_like(queries)
    peak = np.full((*queries.shape[:-1], 1), -np.inf, f32)
    total = np.zeros_like(peak)
    for start in range(0, positions.max() + 1, PAGE):
        rows, page = positions >= start, slice(start, start + PAGE)
        visible = np.arange(start, start + PAGE) <= positions[rows, None]
        scores = np.where(visible, score(rows, page), f32(-np.inf))
        page_peak = scores.max(axis=-1, keepdims=True)
        weights = exp(scores - page_peak)

        new_peak = np.maximum(peak[:, rows], page_peak)
        old, new = exp(peak[:, rows] - new_peak), exp(page_peak - new_peak)
        total[:, rows] = fma(tree_sum(weights), new, total[:, rows] * old)
        result[:, rows] = fma(gather(weights, page), new, result[:, rows] * old)
        peak[:, rows] = new_peak
    attended: Floats = result * inverse(total)
    return attended


def attention(
    queries: Floats, positions: NDArray[np.int32], keys: Floats, values: Floats
) -> Floats:
    """Causal attention of queries [KV heads, n, head_dim], at positions [n], in floats.

    Keys and values are [KV heads, length, head_dim].
    """
    queries = queries * (1 / np.sqrt(f32(queries.shape[-1])))

    def score(rows: NDArray[np.bool_], page: slice) -> Floats:
        return chain(queries[:, rows], keys[:, page].swapaxes(1, 2))

    def gather(weights: Floats, page: slice) -> Floats:
        return chain(weights, values[:, page])

    return online_softmax(queries, positions, score, gather)


def full_attention(queries: Floats, keys: Floats, values: Floats) -> Floats:
    """An encoder's `attention`, in which every query sees every key. Nothing is rounded."""
    length = keys.shape[1]
    to_whole_pages = (0, 0), (0, -length % PAGE), (0, 0)
    last = np.full(queries.shape[1], length - 1, np.int32)
    return attention(queries, last, np.pad(keys, to_whole_pages), np.pad(values, to_whole_pages))


def integer_attention(
    queries: Floats, positions: NDArray[np.int32], keys: Floats, values: Floats, scales: Floats
) -> Floats:
    """`attention` on a quantized KV cache, whose scales are [2, KV heads, length].

    Queries are rounded to +-127, and each query's weights for a page to 0-255. Both products are
    then sums of whole numbers below 2^24, which are exact in any order and on any matrix unit.
    """
    size = queries.shape[-1]
    codes, query_scales = round_by_peak(rotate_heads(queries * (1 / np.sqrt(f32(size)))), 127)
    key_scales, value_scales = scales[:, :, None]

    def score(rows: NDArray[np.bool_], page: slice) -> Floats:
        dots = codes[:, rows] @ keys[:, page].swapaxes(1, 2)
        scores: Floats = dots * key_scales[..., page] * query_scales[:, rows]
        return scores

    def gather(weights: Floats, page: slice) -> Floats:
        whole, scale = round_by_peak(weights * value_scales[..., page], 255)
        return (whole @ values[:, page]) * scale

    return out_of_basis(online_softmax(queries, positions, score, gather), head_rotation(size))


def convolve(inputs: Floats, taps: Floats) -> Floats:
    """A DeltaNet's causal convolution, followed by SiLU.

    Inputs [3 + tokens, channels] and taps [4, channels] give [tokens, channels].
    """
    count = len(inputs) - TAPS + 1
    total = np.zeros((count, inputs.shape[1]), f32)
    for tap in range(TAPS):
        total = fma(floored(inputs[tap : tap + count]), floored(taps[tap]), total)
    return floored(silu(total))


def l2_norm(x: Floats, length: float) -> Floats:
    """Scale the last axis to `length`: 1 for a DeltaNet's keys, 1 / sqrt(128) for its queries."""
    return floored(x * (f32(length) / np.sqrt(sum_of_squares(x) + f32(KEY_EPSILON))))


def decay_gate(alpha: Floats, rates: Floats, biases: Floats) -> Floats:
    """The share of its recurrent state that each head keeps at a token, from 0 to 1."""
    return floored(exp(rates * softplus(alpha + biases)))


def sigmoid(x: Floats) -> Floats:
    return times_sigmoid(np.ones_like(x), x)


def readout(state: Floats, key: Floats) -> Floats:
    """Read a recurrent state [heads, 128, 128] with a key or query [heads, 128]: key @ state.

    Strand s is a chain over rows s, s + 8, s + 16 and so on, and a tree sums the strands. So eight
    GPU threads can share a column, and a CPU has eight sums in flight.
    """
    strands = np.zeros((len(key), STRANDS, state.shape[-1]), f32)
    for first in range(0, key.shape[1], STRANDS):
        rows = slice(first, first + STRANDS)
        strands = fma(key[:, rows, None], state[:, rows], strands)
    return floored(tree_sum(strands.swapaxes(1, 2))[..., 0])


def delta_update(state: Floats, key: Floats, value: Floats, decay: Floats, beta: Floats) -> Floats:
    """Return the recurrent state after one token of the gated delta rule.

    The state decays, and what it holds for `key` then moves towards `value` by the share `beta`.
    Other engines prefill in chunks, whose rounding depends on where the chunks are cut. Only a
    token at a time gives the same bits however a prompt is split.
    """
    delta = floored(beta[:, None] * fma(-decay[:, None], readout(state, key), value))
    return floored(fma(key[:, :, None], delta[:, None], state * decay[:, None, None]))
