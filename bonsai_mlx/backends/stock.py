"""The `mlx` backend: MLX's stock operations, on any of its devices. Its bits are its own."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from bonsai_mlx.backends.arithmetic import KEY_EPSILON
from bonsai_mlx.backends.gpu.pooled import Bound, PooledBackend
from bonsai_mlx.backends.gpu.pools import Words
from bonsai_mlx.backends.gpu.weights import plain_words
from bonsai_mlx.backends.lazy import STEP_LIMITS, MlxMemory
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec, DeltaWeights, Forward
from bonsai_mlx.backends.state import DELTA_HEAD, PAGE, TAPS, WINDOW, Precision, StateLayout
from bonsai_mlx.backends.step import Span, Step
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.matrix import Kind, Matrix, stack
from bonsai_mlx.formats.rotation import Rotation


class Affine(NamedTuple):
    """weight = scale * code + bias. The fields are `mx.quantized_matmul`'s keywords."""

    codes: mx.array
    scales: mx.array
    biases: mx.array
    group_size: int
    bits: int


class Weights(NamedTuple):
    matrix: Affine | mx.array
    signs: mx.array | None = None  # If it is rotated.
    block: int = 0


@cache
def _one_bit_works() -> bool:
    """MLX may not take 1-bit weights on every device."""
    signs = np.full((32, 1, 16), 255, np.uint8)
    try:
        with MlxMemory.lock, MlxMemory().session():
            weights = Weights(_affine(Matrix(Kind.BINARY, signs, np.ones((32, 1), np.float16))))
            results = [_product(mx.ones((tokens, 128)), weights) for tokens in (1, 64)]
            results.append(_rows(weights, mx.array([0])) * 128)
            return all(mx.all(result == 128).item() for result in results)
    except BackendError:
        return False


def _affine(matrix: Matrix) -> Affine:
    kind, codes = matrix.kind, mx.array(plain_words(matrix))
    step, zero = {1: (2, 1), 2: (1, 1), 4: (1, 8), 8: (1, 128)}[kind.bits]
    d = matrix.scales.astype(np.float32)
    return Affine(codes, mx.array(step * d), mx.array(-zero * d), kind.group, kind.bits)


def _dense(matrix: Matrix) -> mx.array:
    weights = mx.array(np.ascontiguousarray(matrix.data))
    weights = weights.view(mx.bfloat16) if matrix.kind is Kind.BF16 else weights
    mx.eval(weights)
    return weights


def _hadamard(x: mx.array, block: int) -> mx.array:
    return mx.hadamard_transform(x.reshape(-1, block)).reshape(x.shape)


def _product(x: mx.array, weights: Weights) -> mx.array:
    w, signs, block = weights
    x = x if signs is None else _hadamard(x * signs, block)
    if not isinstance(w, Affine):
        return (x.astype(w.dtype) @ w.T).astype(mx.float32)
    return mx.quantized_matmul(x, w.codes, w.scales, w.biases, group_size=w.group_size, bits=w.bits)


def _rows(table: Weights, ids: mx.array) -> mx.array:
    w, signs, block = table
    if isinstance(w, Affine):
        rows = mx.dequantize(w.codes[ids], w.scales[ids], w.biases[ids], w.group_size, w.bits)
    else:
        rows = w[ids].astype(mx.float32)
    return rows if signs is None else _hadamard(rows, block) * signs


def _silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


class StockBackend(PooledBackend[mx.array, Weights]):
    name, step_limits = "mlx", STEP_LIMITS

    def __init__(self, state: StateLayout, kv_limit: int) -> None:
        super().__init__(state, MlxMemory(), kv_limit)

    def matrix(self, parts: Sequence[Matrix], rotation: Rotation | None = None) -> Weights:
        matrix = stack(parts)
        if matrix.kind is Kind.BINARY and not _one_bit_works():
            matrix = matrix.widened(Kind.TERNARY)
        with self.memory.lock, self.memory.session():
            w = _dense(matrix) if matrix.kind.dense else _affine(matrix)
            return Weights(w, mx.array(rotation.signs), rotation.block) if rotation else Weights(w)

    def _bind(self, step: Step, forward: Forward[mx.array, mx.array, Weights]) -> Bound:
        return lambda ids, state: (forward(StockOps(self.state, step, ids, state)), state)

    def _to_words(self, rows: Matrix) -> Words:
        caches, size = self.state.caches, self.state.head_size
        by_position = rows.data.reshape(caches, -1, PAGE, size).swapaxes(1, 2)
        return np.ascontiguousarray(by_position).view(np.uint16).reshape(caches, -1)

    def _to_rows(self, precision: Precision, words: Words) -> Matrix:
        caches, size = self.state.caches, self.state.head_size
        by_head = words.view(np.float16).reshape(caches, PAGE, -1, size).swapaxes(1, 2)
        return Matrix.dense(by_head.reshape(-1, size))


class StockOps:
    """A pool is [page][position][key, value][KV head][dimension], as float16."""

    def __init__(
        self, layout: StateLayout, step: Step, ids: mx.array, state: list[mx.array]
    ) -> None:
        self._layout, self._step, self._ids, self._state = layout, step, ids, state
        self._rotations = mx.array(step.rotations[:, None])
        self._tables = [mx.array(list(span.pages)) for span in step.spans]

    @cached_property
    def _places(self) -> mx.array:
        step, width = self._step, 2 * self._layout.kv_heads * self._layout.head_size
        slots = step.written_pages * PAGE + step.positions % PAGE
        return mx.array((slots[:, None] * width + np.arange(width)).astype(np.uint32).ravel())

    def embed(self, table: Weights) -> mx.array:
        return _rows(table, self._ids[: len(self._step.positions)])

    def given(self, width: int) -> mx.array:
        assert self._step.given is not None and self._step.given.shape[1] == width
        return mx.array(self._step.given)

    def rms_norm(self, x: mx.array, gain: mx.array, epsilon: float) -> mx.array:
        return mx.fast.rms_norm(x, gain, epsilon)

    def linear(self, x: mx.array, weight: Weights, *, add: mx.array | None = None) -> mx.array:
        return _product(x, weight) if add is None else _product(x, weight) + add

    def attend(
        self, qkv: mx.array, spec: AttentionSpec, gains: tuple[mx.array, mx.array] | None
    ) -> mx.array:
        heads = qkv.reshape(qkv.shape[0], -1, spec.size)
        q, k, v = mx.split(heads, [-2 * spec.kv_heads, -spec.kv_heads], axis=1)
        q, gates = (q[:, 0::2], q[:, 1::2]) if spec.gated else (q, None)
        if gains:
            q = self.rms_norm(q, gains[0], spec.epsilon)
            k = self.rms_norm(k, gains[1], spec.epsilon)
        q, entries = self._rotated(q, spec), mx.stack([self._rotated(k, spec), v], axis=1)
        words = mx.clip(entries, -65504, 65504).astype(mx.float16).flatten().view(mx.uint16)
        self._state[spec.cache] = mx.put_along_axis(
            self._state[spec.cache], self._places, words, axis=0
        )
        pages = self._state[spec.cache].reshape(-1, PAGE, 2, spec.kv_heads, spec.size)

        results = []
        for span, table in zip(self._step.spans, self._tables, strict=True):
            count = span.stop - span.start
            own, q = q[None, :count].swapaxes(1, 2), q[count:]
            cached = pages[table].view(mx.float16).flatten(0, 1)[: span.stop].transpose(1, 2, 0, 3)
            result = mx.fast.scaled_dot_product_attention(
                own.astype(mx.float16),
                cached[:1],
                cached[1:],
                scale=spec.size**-0.5,
                mask="causal",
            )
            results.append(result[0].swapaxes(0, 1).reshape(count, -1))
        attended = mx.concatenate(results).astype(mx.float32)
        return attended if gates is None else attended * mx.sigmoid(gates.flatten(1))

    def delta_net(
        self, qkvz: mx.array, gates: mx.array, spec: DeltaSpec, weights: DeltaWeights[mx.array]
    ) -> mx.array:
        qkv, z = mx.split(qkvz, [-spec.value_heads * DELTA_HEAD], axis=1)
        rows, results = mx.concatenate([qkv, gates], axis=1), []
        assert self._layout.recurrence
        for n, span in enumerate(self._step.spans):
            at = self._layout.caches + n * self._layout.recurrence.layers + spec.part
            own, rows = rows[: span.stop - span.start], rows[span.stop - span.start :]
            readings, self._state[at] = _recur(self._state[at], span, own, spec, weights)
            results.append(readings)
        normalized = self.rms_norm(mx.concatenate(results), weights.gain, spec.epsilon)
        return _silu(z) * normalized.flatten(1)

    def swiglu(self, x: mx.array, gate_up: Weights) -> mx.array:
        gate, up = mx.split(_product(x, gate_up), 2, axis=1)
        return _silu(gate) * up

    def select_outputs(self, x: mx.array) -> mx.array:
        return x[mx.array(self._step.outputs.tolist() or [0])]

    def _rotated(self, x: mx.array, spec: AttentionSpec) -> mx.array:
        cuts = [spec.rotary // 2, spec.rotary]
        (a, b, rest), (cosine, sine, _) = (mx.split(y, cuts, axis=-1) for y in (x, self._rotations))
        return mx.concatenate([a * cosine - b * sine, a * sine + b * cosine, rest], axis=-1)


def _recur(
    part: mx.array, span: Span, inputs: mx.array, spec: DeltaSpec, weights: DeltaWeights[mx.array]
) -> tuple[mx.array, mx.array]:
    """Return each token's reading of the memories, and the successor of this part of the slot."""
    heads, old = spec.value_heads, TAPS - 1
    memory, window = mx.split(part, [heads * DELTA_HEAD**2])
    memory = memory.reshape(1, heads, DELTA_HEAD, DELTA_HEAD).swapaxes(2, 3)  # As MLX holds it.
    window = window.reshape(WINDOW, -1)
    if span.fresh:
        memory, window = mx.zeros_like(memory), mx.pad(window[old:], [(old, 0), (0, 0)])
    rows = mx.concatenate([window[: old + span.replayed], inputs])
    window = mx.concatenate([rows[-(old + span.pending) :], window[old + span.pending :]])

    channels, alpha, beta = mx.split(rows[None], [-2 * heads, -heads], axis=2)
    taps = weights.taps.reshape(TAPS, -1).T[..., None]
    mixed = _silu(mx.conv1d(channels, taps, groups=len(taps)))
    q, k, v = mx.split(mx.unflatten(mixed, 2, (-1, DELTA_HEAD)), [spec.key_heads, -heads], axis=2)
    q, k = (mx.fast.rms_norm(x, None, KEY_EPSILON / DELTA_HEAD) for x in (q, k))
    kept = mx.exp(weights.rates * mx.logaddexp(alpha[:, old:] + weights.biases, 0))
    q, k, written = q / DELTA_HEAD, k * DELTA_HEAD**-0.5, mx.sigmoid(beta[:, old:])
    if spec.cyclic:  # MLX has no kernel for the 27B's heads with q and k repeated instead.
        v, kept, written = (_regrouped(x, 2, spec.key_heads) for x in (v, kept, written))
        memory = _regrouped(memory, 1, spec.key_heads)

    def advance(some: slice) -> list[mx.array]:
        gates = kept[:, some], written[:, some]
        return mx.fast.gated_delta_update(q[:, some], k[:, some], v[:, some], *gates, memory)

    readings, settled = [], len(rows) - old - span.pending
    if settled:
        reading, memory = advance(slice(settled))
        readings.append(reading[0])
    if span.pending:
        reading, _ = advance(slice(settled, None))
        readings.append(reading[0])
    result = mx.concatenate(readings)[span.replayed :]
    if spec.cyclic:
        result, memory = (_regrouped(x, 1, heads // spec.key_heads) for x in (result, memory))
    return result, mx.concatenate([memory.swapaxes(2, 3).flatten(), window.flatten()])


def _regrouped(x: mx.array, axis: int, period: int) -> mx.array:
    """Bring together the heads that lie `period` apart."""
    return mx.unflatten(x, axis, (-1, period)).swapaxes(axis, axis + 1).reshape(x.shape)
