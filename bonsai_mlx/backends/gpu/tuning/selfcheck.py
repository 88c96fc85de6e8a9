"""Compares each kernel instance that a model will use with the reference, bit for bit.

Every set of constants is compiled apart, so a check at other widths would prove nothing. A matrix's
height is not a constant, which keeps the check small.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.encoder import Activation, EncoderOps
from bonsai_mlx.backends.gpu import geometry
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.gpu.backend import GpuBackend
from bonsai_mlx.backends.gpu.device import Buffer, Device, KernelCall, KernelInstance
from bonsai_mlx.backends.gpu.encoder import GpuEncoderOps
from bonsai_mlx.backends.gpu.geometry import Epilogue, HadamardMode, Tiling
from bonsai_mlx.backends.gpu.ops import multiply, rotate
from bonsai_mlx.backends.gpu.tuning.kernel_trace import (
    TracedActivation,
    TracedAttention,
    TracedDeltaNet,
    TracedEmbedding,
    TracedFullAttention,
    TracedHadamard,
    TracedLayerNorm,
    TracedLinear,
    TracedNorm,
    TracedOp,
    TracedProduct,
)
from bonsai_mlx.backends.gpu.tuning.progress import with_progress
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.gpu.weights import GpuHadamard, upload
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaWeights
from bonsai_mlx.backends.reference import (
    ReferenceBackend,
    ReferenceEncoderOps,
    ReferenceOps,
    product,
)
from bonsai_mlx.backends.state import DELTA_HEAD, TAPS, Precision, Recurrence, StateLayout
from bonsai_mlx.backends.step import SHORT_SPAN, Span, Step
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, QuantType, stack
from bonsai_mlx.formats.synthetic import random_matrix

_ACTIVATIONS = {
    Activation.GELU_TANH: arithmetic.gelu_tanh,
    Activation.GELU_ERF: arithmetic.gelu_erf,
}
_COUNTS = range(1, 129)  # Larger steps repeat the tilings of these.
_LONG = _COUNTS[SHORT_SPAN:]
_ROWS = 77  # Past one threadgroup, and into the middle of a tile.
_FILL = Span(0, 61, 61, (1,))  # Nearly fills a page.
_PREFILL = Span(61, 72, 11, (1, 0))  # A tile crosses into the next page.
_DECODE = Span(2120, 2121, 1, (1, 0) * 17)  # A token merges more than 32 pages.
_PIECES = (70, 3, 66, 8)  # Of an encoder. The first is past one tile, and the last page is short.
# Tokens are all pending, and then replayed. One slot is fresh, and a chunk overflows.
_DELTA_NET_STEPS = (
    [Span(0, 2, 2, (0,), slot=0, pending=2), Span(9, 10, 1, (0,), slot=1)],
    [Span(1, 11, 10, (0,), slot=0, replayed=1, pending=3)],
)


class Fault(NamedTuple):
    """A kernel that failed the self-check."""

    kernel: str
    reason: str
    calls: tuple[KernelCall, ...] = ()  # The launches that failed.


class _Case(NamedTuple):
    """Some kernel calls, and the function that checks them against the reference."""

    kernel: str
    calls: tuple[KernelCall, ...]
    agrees: Callable[[], bool]


class SelfCheck:
    """Checks the kernels for some traced operations. A case that has passed is not run again."""

    def __init__(
        self, device: Device, ops: Iterable[TracedOp], precisions: Iterable[Precision]
    ) -> None:
        self._device = device
        self._ops, self.precisions = list(ops), list(precisions)
        self._passed: set[tuple[KernelCall, ...]] = set()
        self._rng = np.random.default_rng(0)

    def instances(self, variant: Variant) -> list[KernelInstance]:
        """Return every kernel instance that the operations may launch in this variant."""
        calls = (call for case in self._cases(variant) for call in case.calls)
        return list(dict.fromkeys(call.instance for call in calls))

    def repeats(self, fault: Fault, variant: Variant) -> bool:
        """Whether a variant would repeat the launches that failed. Nothing is run."""
        return any(case.calls == fault.calls for case in self._cases(variant))

    def first_fault(self, variant: Variant) -> Fault | None:
        """Run the variant's cases until one fails."""
        self._device.preload(self.instances(variant))
        new = {case.calls: case for case in self._cases(variant) if case.calls not in self._passed}
        for kernel, calls, agrees in with_progress("Checked %d of %d kernels.", list(new.values())):
            self._rng = np.random.default_rng(0)  # So that a second try meets the same numbers.
            try:
                with self._device.lock, self._device.session():
                    if not agrees():
                        return Fault(kernel, f"{kernel} differs from the reference", calls)
            except BackendError as error:
                return Fault(kernel, f"{kernel} cannot run. {error}", calls)
            self._passed.add(calls)
        return None

    def _cases(self, variant: Variant) -> Iterator[_Case]:
        """Yield a variant's cases. Their calls stand for any size with the same constants."""
        for op in self._ops:
            match op:
                case TracedEmbedding():
                    yield _Case("embed", (geometry.embed(*op, 1),), partial(self._embed, op))
                case TracedNorm(columns, epsilon, feeds):
                    for fmt in _formats(variant, feeds):
                        call = geometry.norm(columns, epsilon, 1, fmt)
                        yield _Case("norm", (call,), partial(self._norm, op, fmt))
                case TracedHadamard(columns, block, mode, epsilon, feeds):
                    for fmt in _formats(variant, feeds):
                        call = geometry.rotate(columns, block, mode, epsilon, 1, fmt)
                        yield _Case("rotate", (call,), partial(self._rotate, op, fmt))
                case TracedDeltaNet():
                    calls = tuple(_delta_net_calls(variant, op))
                    yield _Case("delta_net", calls, partial(self._delta_net, variant, op))
                case TracedAttention():
                    for precision in self.precisions:
                        calls = tuple(_attention_calls(variant, op, precision))
                        agrees = partial(self._attention, variant, op, precision)
                        yield _Case("attention", calls, agrees)
                case TracedProduct():
                    for tiling, fmt in _tilings(variant, op):
                        yield self._product_case(op, tiling, fmt)
                case TracedLinear(qtype, columns, rows):
                    plain = TracedProduct(qtype, columns, Epilogue.PLAIN)
                    tiling = geometry.tiling(variant, qtype, rows)
                    yield self._product_case(plain, tiling, ActivationFormat.FLOATS)
                case TracedLayerNorm(columns, epsilon, fmt):
                    call = geometry.layer_norm(columns, epsilon, 1, fmt)
                    yield _Case("layer_norm", (call,), partial(self._layer_norm, variant, op))
                case TracedActivation():
                    call = geometry.activate(*op, 1, 32)
                    yield _Case("activate", (call,), partial(self._activate, variant, op))
                case TracedFullAttention(heads, size):
                    split, join = geometry.split_heads(*op, 1), geometry.join(1, 2 * heads, size)
                    calls = split, join, geometry.attend_full(variant, *op, 1)
                    yield _Case("attend_full", calls, partial(self._attend_full, variant, op))

    def _product_case(self, op: TracedProduct, tiling: Tiling, fmt: ActivationFormat) -> _Case:
        call = geometry.product(tiling, op.qtype, 64, op.columns, 1, op.epilogue, fmt)
        return _Case(tiling.kernel, (call,), partial(self._product, op, tiling, fmt))

    def _embed(self, op: TracedEmbedding) -> bool:
        matrix, ids = random_matrix(op.qtype, _ROWS, op.columns, self._rng), np.arange(3, 77, 9)
        table, call = upload(self._device, matrix), geometry.embed(*op, len(ids))
        inputs = [self._device.upload(ids.astype(np.int32)), table.words, table.scales]
        return self._same(self._device.launch(call, inputs)[0], matrix[ids].floats())

    def _norm(self, op: TracedNorm, fmt: ActivationFormat) -> bool:
        # A wrong order of summation shows in only some rows, and more often among unequal values.
        x, gain = self._normal(48, op.columns) ** 3, self._normal(op.columns)
        x[0] *= op.epsilon**0.5  # So that the epsilon matters.
        call = geometry.norm(op.columns, op.epsilon, len(x), fmt)
        (found,) = self._device.launch(call, [self._device.upload(x), self._device.upload(gain)])
        return self._same(found, fmt.encode(arithmetic.rms_norm(x, gain, op.epsilon)))

    def _rotate(self, op: TracedHadamard, fmt: ActivationFormat) -> bool:
        device, gain = self._device, self._normal(op.columns)
        rotation = Hadamard(np.copysign(np.float32(1), self._normal(op.columns)), op.block)
        x = self._normal(24, op.columns) ** 3
        x[0] *= op.epsilon**0.5 or arithmetic.FLOOR  # So that the epsilon or the floor matters.
        norm = (device.upload(gain), op.epsilon) if op.mode is HadamardMode.NORMED else None
        on_device = GpuHadamard(device.upload(rotation.signs), op.block)
        found = rotate(device, device.upload(x), on_device, op.mode, fmt, norm)
        x = arithmetic.rms_norm(x, gain, op.epsilon) if norm else x
        inverse = op.mode is HadamardMode.INVERSE
        apply = arithmetic.out_of_basis if inverse else arithmetic.into_basis
        return self._same(found, fmt.encode(apply(x, rotation)))

    def _delta_net(self, variant: Variant, op: TracedDeltaNet) -> bool:
        device, spec, heads = self._device, op.spec, op.spec.value_heads
        layout = Recurrence(1, spec.key_heads, heads)
        state = StateLayout(0, 0, 0, layout)
        reference, formats = ReferenceBackend(state), _formats(variant, op.feeds)
        backends = [self._backend(state, variant) for _ in formats]
        for slot in range(2):
            parts = self._normal(1, layout.part_floats)
            reference.write_slot(slot, parts)
            for backend in backends:
                backend.write_slot(slot, parts)
        rates = -np.geomspace(0.01, 30, heads, dtype=np.float32)  # The last decays to nothing.
        taps, biases, gain = map(self._normal, (TAPS * layout.channels, heads, DELTA_HEAD))
        weights = DeltaWeights(taps, rates, biases, gain)
        on_device = DeltaWeights(*map(device.upload, weights))

        def delta_net(qkvz: Floats, gates: Floats, fmt: ActivationFormat, ops: Any) -> Buffer:
            inputs = device.upload(qkvz), device.upload(gates)
            return ops.delta_net(*inputs, spec, on_device).make(fmt)

        for spans in _DELTA_NET_STEPS:
            step = Step.of(spans, lambda at: self._normal(len(at), 0))
            ids = np.zeros_like(step.positions)
            qkvz = self._normal(len(ids), layout.channels + heads * DELTA_HEAD)
            gates = 3 * self._normal(len(ids), 2 * heads)
            reference_ops = ReferenceOps(reference.pages, step, ids, reference.slots)
            expected = reference_ops.delta_net(qkvz, gates, spec, weights)
            for backend, fmt in zip(backends, formats, strict=True):
                found = backend.prepare(step, partial(delta_net, qkvz, gates, fmt))(ids)()
                slots = ((backend.read_slot(n), reference.read_slot(n)) for n in range(2))
                if not all(_same_bits(*pair) for pair in [(found, fmt.encode(expected)), *slots]):
                    return False
        return True

    def _product(self, op: TracedProduct, tiling: Tiling, fmt: ActivationFormat) -> bool:
        device, is_swiglu = self._device, op.epilogue is Epilogue.SWIGLU
        matrix = self._extreme_matrix(op.qtype, 128 if is_swiglu else _ROWS, op.columns)
        x, add = self._extreme_tokens(tiling.tokens + 2, op.columns), None
        expected = product(x, matrix)
        if is_swiglu:
            expected = fmt.encode(arithmetic.swiglu(*np.split(expected, 2, axis=1)))
        elif op.epilogue is Epilogue.RESIDUAL:
            residual = self._normal(*expected.shape)
            expected, add = expected + residual, device.upload(residual)
        given, weights = device.upload(tiling.input_format.encode(x)), upload(device, matrix)
        return self._same(multiply(device, tiling, given, weights, op.epilogue, add, fmt), expected)

    def _attention(self, variant: Variant, op: TracedAttention, precision: Precision) -> bool:
        device, spec = self._device, op.spec
        prefill, decode = _formats(variant, op.feeds, _LONG), _formats(variant, op.feeds)
        state = StateLayout(1, spec.kv_heads, spec.size)
        backend, pages = self._backend(state, variant), ReferenceBackend(state).pages
        gains = (self._normal(spec.size), self._normal(spec.size)) if op.norms else None
        if gains:
            gains[0][0] = gains[1][0] = 1  # So that `_saturate`'s keys get most of the weight.
        on_device = (device.upload(gains[0]), device.upload(gains[1])) if gains else None

        def attend(qkv: Floats, fmt: ActivationFormat, ops: Any) -> Buffer:
            return ops.attend(device.upload(qkv), spec, on_device).make(fmt)

        for span, formats in ((_FILL, prefill[:1]), (_PREFILL, prefill), (_DECODE, decode)):
            ids = np.zeros(span.outputs, np.int32)
            spans = [span._replace(precision=precision)]
            step = Step.of(spans, lambda at: self._normal(len(at), spec.rope_dims))
            heads = spec.heads * (2 if spec.gated else 1) + 2 * spec.kv_heads
            qkv = self._normal(len(ids), heads * spec.size)
            if precision.quantized and span is _PREFILL:
                _saturate(qkv[1::2], step.rope_table[1::2], spec)
            found = [backend.prepare(step, partial(attend, qkv, fmt))(ids)() for fmt in formats]
            reference = ReferenceOps(pages, step, ids)
            if span is _FILL:  # The reference would take seconds over this span.
                reference.store(qkv, spec, gains)
                continue
            expected = reference.attend(qkv, spec, gains)
            if not all(map(_same_bits, found, (fmt.encode(expected) for fmt in formats))):
                return False
        return True

    def _layer_norm(self, variant: Variant, op: TracedLayerNorm) -> bool:
        ops, x = self._encoder_ops(variant), self._normal(48, op.columns) ** 3
        x[0] *= op.epsilon**0.5  # So that the epsilon matters.
        gain, bias = self._normal(2, op.columns)
        found = ops.layer_norm(ops.upload(x), ops.upload(gain), ops.upload(bias), op.epsilon)
        expected = arithmetic.layer_norm(x, gain, bias, op.epsilon)
        return self._same(found.make(op.fmt), op.fmt.encode(expected))

    def _activate(self, variant: Variant, op: TracedActivation) -> bool:
        ops, (x, add) = self._encoder_ops(variant), self._normal(2, 24, 160) ** 3
        x[0] *= arithmetic.HALF_MAX
        bias = self._normal(160)
        # Of a quantized group, only the peak keeps its last bits. These peaks lie in GELU's curve.
        x[1::2] = -np.abs(self._normal(12, 160)) - bias
        found = ops.activate(
            ops.upload(x),
            op.fmt,
            ops.upload(bias) if op.biased else None,
            op.activation,
            ops.upload(add) if op.adds else None,
        )
        x = x + bias if op.biased else x
        x = _ACTIVATIONS[op.activation](x) if op.activation else x
        return self._same(found, op.fmt.encode(x + add if op.adds else x))

    def _attend_full(self, variant: Variant, op: TracedFullAttention) -> bool:
        width = 3 * op.heads * op.size
        inputs = [(self._normal(rows, width), self._normal(rows, op.size)) for rows in _PIECES]

        def split(ops: EncoderOps) -> tuple[Any, Any]:
            """Return the first piece's heads, and all the keys."""
            pieces = [ops.split_heads(ops.upload(x), op.heads, ops.upload(t)) for x, t in inputs]
            return pieces[0], ops.join_keys(pieces)

        ops, reference = self._encoder_ops(variant), ReferenceEncoderOps()
        found, (first, keys) = ops.download(ops.attend(*split(ops))), split(reference)
        # The reference would take seconds over all the queries.
        return _same_bits(found[::3], reference.attend(first[:, :, ::3], keys))

    def _encoder_ops(self, variant: Variant) -> GpuEncoderOps:
        return GpuEncoderOps(self._device, lambda _: variant)

    def _backend(self, state: StateLayout, variant: Variant) -> GpuBackend:
        backend = GpuBackend("check", state, self._device, 2**30)
        backend.variant = replace(variant, replay=False)
        return backend

    def _extreme_matrix(self, qtype: QuantType, rows: int, columns: int) -> Matrix:
        """Return a random matrix whose last two rows are all the highest and the lowest weight."""
        matrix = random_matrix(qtype, rows, columns, self._rng)
        if qtype.dense:
            return matrix
        top = 1 if qtype.low_bit else 2 ** (qtype.bits - 1) - 1
        ends = np.array([[top], [-1 if qtype.low_bit else -1 - top]], np.int8).repeat(columns, 1)
        return stack([matrix[:-2], Matrix.pack(qtype, ends, matrix.scales[-2:])])

    def _extreme_tokens(self, count: int, columns: int) -> Floats:
        """Return tokens of which half saturate int8, where an inexact matrix unit shows first."""
        x = self._normal(count, columns)
        signs = np.where(np.arange(1, count, 2) % 3, 1, -1)[:, None]
        x[1::2] = signs * np.where(x[1::2] < 2, 127, 126) / 128
        return x

    def _normal(self, *shape: int) -> Floats:
        return self._rng.standard_normal(shape, np.float32)

    def _same(self, found: Buffer, expected: Floats) -> bool:
        return _same_bits(self._device.read(found), expected)


def _saturate(qkv: Floats, rope_table: Floats, spec: AttentionSpec) -> None:
    """Make these tokens' queries and keys saturate int8, where an inexact matrix unit shows first.

    Each head becomes nearly one spike, which RoPE keeps and the rotation spreads evenly.
    """
    queries_and_keys = qkv[:, : -spec.kv_heads * spec.size]
    queries_and_keys /= 2048
    queries_and_keys[:, :: spec.size] = 3
    rope_table[:, 0], rope_table[:, spec.rope_dims // 2] = 1, 0


def _formats(variant: Variant, feeds: QuantType, counts: range = _COUNTS) -> list[ActivationFormat]:
    """Return the formats in which a product with such weights may want its input."""
    return sorted({geometry.tiling(variant, feeds, n).input_format for n in counts})


def _tilings(variant: Variant, op: TracedProduct) -> Iterable[tuple[Tiling, ActivationFormat]]:
    """Return each tiling that a product may take, with the format that the next product wants."""
    tiling = partial(geometry.tiling, variant)
    pairs = ((tiling(op.qtype, n, op.flat), tiling(op.feeds, n).input_format) for n in _COUNTS)
    return dict.fromkeys(pairs)


def _delta_net_calls(variant: Variant, op: TracedDeltaNet) -> Iterator[KernelCall]:
    groups = op.spec.value_heads * DELTA_HEAD // arithmetic.GROUP
    for fmt in _formats(variant, op.feeds):
        yield geometry.delta_net(op.spec, 1, fmt)
        yield geometry.join(1, groups, fmt.words)


def _attention_calls(
    variant: Variant, op: TracedAttention, precision: Precision
) -> Iterator[KernelCall]:
    yield geometry.rope(op.spec, precision, 1, op.norms)
    yield geometry.attend_pages(variant, op.spec, precision, 1, 1)
    for fmt in _formats(variant, op.feeds):
        yield geometry.attend_merge(op.spec, precision, 1, fmt)
    for fmt in _formats(variant, op.feeds, _LONG):
        yield geometry.attend_prefill(variant, op.spec, precision, 1, 1, fmt)


def _same_bits(found: Floats, expected: Floats) -> bool:
    return found.tobytes() == expected.tobytes()
