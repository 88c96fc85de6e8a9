"""The arithmetic that every same-bits backend must reproduce, in plain NumPy.

Floats are float32. Every sum starts at +0 and has one fixed order, which depends on no batch size,
thread count or vector width. docs/internals.md gives the reasons.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bonsai_mlx.backends.state import PAGE, TAPS
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, QuantType

GROUP = 32  # Activations that share a scale.
RUN = 256  # Columns that are summed before they join a row's total.
FLOOR = 2.0**-40  # See `floored`.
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


def sum_of_squares(x: Floats) -> Floats:
    """Sum the squares along the last axis, in 128 accumulators that a tree then adds up."""
    size = x.shape[-1]
    squares = np.zeros((*x.shape[:-1], 128), f32)
    for start in range(0, size, 128):
        part = x[..., start : start + 128]
        squares[..., : part.shape[-1]] = fma(part, part, squares[..., : part.shape[-1]])
    return tree_sum(squares)


def rms_norm(x: Floats, gain: Floats, epsilon: float) -> Floats:
    return x * inverse(np.sqrt(sum_of_squares(x) / f32(x.shape[-1]) + f32(epsilon))) * gain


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


def quantize_kv(x: Floats, qtype: QuantType) -> Matrix:
    """Round rows of keys or values to the KV cache's type: float16, Q8_0 or Q4_0."""
    x = np.clip(x, -65504, 65504)
    if qtype.dense:
        return Matrix.dense(x.astype(np.float16))
    groups = x.reshape(len(x), -1, GROUP)
    high, low = groups.max(axis=-1), groups.min(axis=-1)
    # Q8_0 maps the largest magnitude to 127. Q4_0 maps the extreme, with its sign, to -8.
    peak = np.where(high > -low, high, -low if qtype is QuantType.INT8 else low)
    level, top = (127, 127) if qtype is QuantType.INT8 else (-8, 7)
    peak[np.abs(peak) < 2.0**-60] = 0
    factor = np.divide(level, peak, out=np.zeros_like(peak), where=peak != 0)
    codes = np.minimum(np.rint(groups * factor[..., None]), top).astype(np.int8)
    return Matrix.pack(qtype, codes, (peak / level).astype(np.float16))


def attention(
    queries: Floats, positions: NDArray[np.int32], keys: Floats, values: Floats
) -> Floats:
    """Causal attention of queries [KV heads, n, head_dim], at positions [n].

    Keys and values are [KV heads, length, head_dim]. This is an online softmax: each page of keys
    gets a softmax of its own, and the pages are merged in order.
    """
    queries = queries * (1 / np.sqrt(f32(queries.shape[-1])))
    result = np.zeros_like(queries)
    peak = np.full((*queries.shape[:-1], 1), -np.inf, f32)
    total = np.zeros_like(peak)
    for start in range(0, keys.shape[1], PAGE):
        rows = positions >= start
        visible = np.arange(start, start + PAGE) <= positions[rows, None]
        scores = chain(queries[:, rows], keys[:, start : start + PAGE].swapaxes(1, 2))
        scores = np.where(visible, scores, f32(-np.inf))
        page_peak = scores.max(axis=-1, keepdims=True)
        weights = exp(scores - page_peak)
        page_result = chain(weights, values[:, start : start + PAGE])

        new_peak = np.maximum(peak[:, rows], page_peak)
        old, new = exp(peak[:, rows] - new_peak), exp(page_peak - new_peak)
        total[:, rows] = fma(tree_sum(weights), new, total[:, rows] * old)
        result[:, rows] = fma(page_result, new, result[:, rows] * old)
        peak[:, rows] = new_peak
    attended: Floats = result * inverse(total)
    return attended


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
