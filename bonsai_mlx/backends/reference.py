"""The reference backend, which calls arithmetic.py directly. Slow, but plain."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.encoder import Activation, EncoderOps
from bonsai_mlx.backends.protocol import (
    AttentionSpec,
    DeltaSpec,
    DeltaWeights,
    Forward,
    Launch,
    StepLimits,
)
from bonsai_mlx.backends.state import (
    DELTA_HEAD,
    PAGE,
    TAPS,
    WINDOW,
    PageContents,
    Precision,
    Recurrence,
    StateLayout,
)
from bonsai_mlx.backends.step import Indexes, Span, Step
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, stack


class Pages(dict[tuple[Precision, int], PageContents]):
    """KV pages by their precision and number, each empty when it is first used."""

    def __init__(self, state: StateLayout) -> None:
        self._state = state

    def __missing__(self, key: tuple[Precision, int]) -> PageContents:
        return self.setdefault(key, self._state.empty_page(key[0]))


class ReferenceWeights(NamedTuple):
    """A matrix as it was stored, and its Hadamard rotation if it has one."""

    matrix: Matrix
    rotation: Hadamard | None = None


def product(x: Floats, weight: Matrix) -> Floats:
    """Return x @ weight.T."""
    if weight.qtype.dense:
        return arithmetic.dense_product(x, weight.floats())
    integers = weight.integers().reshape(weight.rows, -1, arithmetic.GROUP)
    scales = weight.scales.repeat(weight.qtype.group // arithmetic.GROUP, axis=1)
    return arithmetic.packed_product(x, integers, scales.astype(np.float32))


def split_heads(qkv: Floats, spec: AttentionSpec) -> tuple[Floats, Floats, Floats, Floats]:
    """Split into queries, gates (empty if none), keys and values, each [tokens, heads, size]."""
    heads = qkv.reshape(len(qkv), -1, spec.size)
    q, k, v = np.split(heads, [-2 * spec.kv_heads, -spec.kv_heads], axis=1)
    return (q[:, 0::2], q[:, 1::2], k, v) if spec.gated else (q, q[:, :0], k, v)


class ReferenceBackend:
    """The `Backend` in NumPy that every other is tested against."""

    name = "reference"
    step_limits = StepLimits(256)
    asynchronous = False

    def __init__(self, state: StateLayout) -> None:
        self.pages = Pages(state)
        r = state.recurrence or Recurrence(0, 0, 0)
        self.slots: dict[int, Floats] = defaultdict(
            lambda: np.zeros((r.layers, r.part_floats), np.float32)
        )

    def matrix(self, parts: Sequence[Matrix], rotation: Hadamard | None = None) -> ReferenceWeights:
        return ReferenceWeights(stack(parts).copy(), rotation)

    def vector(self, values: Floats) -> Floats:
        return values

    def prepare(self, step: Step, forward: Forward[Floats, Floats, ReferenceWeights]) -> Launch:
        def launch(ids: Indexes) -> Callable[[], Floats]:
            with np.errstate(all="ignore"):  # The engine reports logits that are not finite.
                logits = forward(ReferenceOps(self.pages, step, ids, self.slots))
            return lambda: logits

        return launch

    def encoder_ops(self) -> EncoderOps:
        return ReferenceEncoderOps()

    def copy_page(self, precision: Precision, source: int, target: int) -> None:
        self.pages[precision, target] = self.read_page(precision, source)

    def free_page(self, precision: Precision, page: int) -> None:
        self.pages.pop((precision, page), None)

    def read_page(self, precision: Precision, page: int) -> PageContents:
        return deepcopy(self.pages[precision, page])

    def write_page(self, precision: Precision, page: int, contents: PageContents) -> None:
        self.pages[precision, page] = deepcopy(contents)

    def copy_slot(self, source: int, target: int) -> None:
        self.slots[target] = self.read_slot(source)

    def free_slot(self, slot: int) -> None:
        self.slots.pop(slot, None)

    def read_slot(self, slot: int) -> Floats:
        return self.slots[slot].copy()

    def write_slot(self, slot: int, parts: Floats) -> None:
        self.slots[slot][:] = parts

    def free_all(self) -> None:
        self.pages.clear()
        self.slots.clear()


@dataclass
class ReferenceOps:
    """The `Ops` of one step, each computed at once."""

    pages: Pages
    step: Step
    ids: Indexes
    slots: dict[int, Floats] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.precision = self.step.precision

    def embed(self, table: ReferenceWeights) -> Floats:
        rows = table.matrix[self.ids].floats()
        return arithmetic.out_of_basis(rows, table.rotation) if table.rotation else rows

    def given(self, width: int) -> Floats:
        assert self.step.given is not None and self.step.given.shape[1] == width
        return self.step.given

    def rms_norm(self, x: Floats, gain: Floats, epsilon: float) -> Floats:
        return arithmetic.rms_norm(x, gain, epsilon)

    def linear(self, x: Floats, weight: ReferenceWeights, *, add: Floats | None = None) -> Floats:
        x = arithmetic.into_basis(x, weight.rotation) if weight.rotation else x
        result = product(x, weight.matrix)
        return result if add is None else result + add

    def store(
        self, qkv: Floats, spec: AttentionSpec, gains: tuple[Floats, Floats] | None
    ) -> Floats:
        """The first half of `attend`: write keys and values to their pages, and return queries."""
        step = self.step
        q, _, k, v = split_heads(qkv, spec)
        if gains:
            q = self.rms_norm(q, gains[0], spec.epsilon)
            k = self.rms_norm(k, gains[1], spec.epsilon)
        q, k = arithmetic.apply_rope(q, step.rope_table), arithmetic.apply_rope(k, step.rope_table)

        codes, scales = arithmetic.encode_kv(np.stack([k, v]), self.precision)
        for token, number in enumerate(step.written_pages):
            page, kv_index = self.pages[self.precision, number], step.positions[token] % PAGE
            page.codes[spec.cache, :, :, kv_index] = codes[:, token]
            page.scales[spec.cache, :, :, kv_index] = scales[:, token]
        return q

    def attend(
        self, qkv: Floats, spec: AttentionSpec, gains: tuple[Floats, Floats] | None
    ) -> Floats:
        step, q = self.step, self.store(qkv, spec, gains)
        results = []
        for span in step.spans:
            count, group = span.stop - span.start, spec.heads // spec.kv_heads
            span_q, q = np.split(q, [count])
            span_q = span_q.reshape(count, spec.kv_heads, group, -1).swapaxes(0, 1)
            positions = np.arange(span.start, span.stop, dtype=np.int32).repeat(group)
            queries = span_q.reshape(spec.kv_heads, count * group, -1)
            result = self._attention(queries, positions, span.pages, spec.cache)
            results.append(result.reshape(span_q.shape).swapaxes(0, 1).reshape(count, -1))
        attended = np.concatenate(results)
        if spec.gated:
            gates = split_heads(qkv, spec)[1].reshape(attended.shape)
            return arithmetic.times_sigmoid(attended, gates)
        return attended

    def _attention(
        self, queries: Floats, positions: Indexes, numbers: Sequence[int], layer: int
    ) -> Floats:
        pages = [self.pages[self.precision, number] for number in numbers]
        codes = np.concatenate([page.codes[layer] for page in pages], axis=2)
        keys, values = arithmetic.decode_kv(codes, self.precision)
        if not self.precision.quantized:
            return arithmetic.attention(queries, positions, keys, values)
        scales = np.concatenate([page.scales[layer] for page in pages], axis=2)
        return arithmetic.integer_attention(queries, positions, keys, values, scales)

    def delta_net(
        self, qkvz: Floats, gates: Floats, spec: DeltaSpec, weights: DeltaWeights[Floats]
    ) -> Floats:
        qkv, z = np.split(qkvz, [-spec.value_heads * DELTA_HEAD], axis=1)
        rows, results = np.hstack([qkv, gates]), []
        for span in self.step.spans:
            inputs, rows = np.split(rows, [span.stop - span.start])
            results += _delta_rule(self.slots[span.slot][spec.part], span, inputs, spec, weights)
        normalized = arithmetic.rms_norm(np.array(results), weights.gain, spec.epsilon)
        return arithmetic.swiglu(z, normalized.reshape(z.shape))

    def swiglu(self, x: Floats, gate_up: ReferenceWeights) -> Floats:
        return arithmetic.swiglu(*np.split(self.linear(x, gate_up), 2, axis=1))

    def select_outputs(self, x: Floats) -> Floats:
        return x[self.step.outputs]


def _delta_rule(
    part: Floats, span: Span, inputs: Floats, spec: DeltaSpec, weights: DeltaWeights[Floats]
) -> list[Floats]:
    """Return each new token's readout, and bring this layer's part of the slot up to date."""
    heads = spec.value_heads
    stored, window = np.split(part, [heads * DELTA_HEAD**2])
    stored, window = stored.reshape(heads, DELTA_HEAD, DELTA_HEAD), window.reshape(WINDOW, -1)
    if span.fresh:
        stored[:] = window[: TAPS - 1] = 0
    # The convolution's history and the replayed rows come first. The pending rows are saved.
    rows = np.concatenate([window[: TAPS - 1 + span.replayed], inputs])
    window[: TAPS - 1 + span.pending] = rows[-(TAPS - 1 + span.pending) :]

    channels, alpha, beta_logits = np.split(rows, [-2 * heads, -heads], axis=1)
    mixed = arithmetic.convolve(channels, weights.taps.reshape(TAPS, -1))
    q, k, v = np.split(mixed.reshape(len(mixed), -1, DELTA_HEAD), [spec.key_heads, -heads], axis=1)
    key_of = [spec.key_head(head) for head in range(heads)]
    q, k = arithmetic.l2_norm(q, DELTA_HEAD**-0.5)[:, key_of], arithmetic.l2_norm(k, 1)[:, key_of]
    decay = arithmetic.decay_gate(alpha[TAPS - 1 :], weights.rates, weights.biases)
    beta = arithmetic.sigmoid(beta_logits[TAPS - 1 :])

    state, readouts = stored, []
    for t in range(len(mixed)):
        state = arithmetic.delta_update(state, k[t], v[t], decay[t], beta[t])
        readouts.append(arithmetic.readout(state, q[t]))
        if t + 1 == len(mixed) - span.pending:  # The last token that is committed.
            stored[:] = state
    return readouts[span.replayed :]


class ReferenceEncoderOps:
    """The `EncoderOps` in NumPy. `Heads` are an array [q, k and v; heads; rows; size]."""

    rows = 256

    def upload(self, values: Floats) -> Floats:
        return values

    def download(self, x: Floats) -> Floats:
        return x

    def wait(self, x: Floats) -> None:
        pass

    def weight(self, matrix: Matrix, bias: Floats) -> tuple[Matrix, Floats]:
        return matrix.copy(), bias

    def layer_norm(self, x: Floats, gain: Floats, bias: Floats, epsilon: float) -> Floats:
        return arithmetic.layer_norm(x, gain, bias, epsilon)

    def linear(
        self,
        x: Floats,
        weight: tuple[Matrix, Floats],
        activation: Activation | None = None,
        *,
        add: Floats | None = None,
    ) -> Floats:
        matrix, bias = weight
        result = product(x, matrix) + bias
        if activation is Activation.GELU_TANH:
            result = arithmetic.gelu_tanh(result)
        elif activation is Activation.GELU_ERF:
            result = arithmetic.gelu_erf(result)
        return result if add is None else result + add

    def split_heads(self, qkv: Floats, heads: int, rope_table: Floats) -> Floats:
        q, k, v = np.split(qkv.reshape(len(qkv), 3 * heads, -1), 3, axis=1)
        q, k = arithmetic.apply_rope(q, rope_table), arithmetic.apply_rope(k, rope_table)
        return np.stack([q, k, v]).swapaxes(1, 2)

    def join_keys(self, pieces: Sequence[Floats]) -> Floats:
        return np.concatenate([piece[1:] for piece in pieces], axis=2)

    def attend(self, piece: Floats, keys: Floats) -> Floats:
        attended = arithmetic.full_attention(piece[0], *keys)
        return attended.swapaxes(0, 1).reshape(piece.shape[2], -1)
