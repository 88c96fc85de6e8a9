"""Holds each kernel instance that a model will use to the reference.

Every set of constants is compiled apart, so a check at other widths would prove nothing. A matrix's
height is no constant, which keeps the check small.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.gpu import geometry
from bonsai_mlx.backends.gpu.backend import GpuBackend
from bonsai_mlx.backends.gpu.device import Buffer, Device, KernelInstance, KernelCall
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.gpu.geometry import Epilogue, Heads, Tiling, HadamardMode
from bonsai_mlx.backends.gpu.ops import multiply, rotate
from bonsai_mlx.backends.gpu.tuning.kernel_trace import (
    TracedAttention,
    TracedDeltaNet,
    TracedEmbedding,
    TracedHadamard,
    TracedNorm,
    TracedProduct,
    TracedOp,
)
from bonsai_mlx.backends.gpu.tuning.progress import with_progress
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.gpu.weights import GpuHadamard, upload
from bonsai_mlx.backends.protocol import DeltaWeights, Ops
from bonsai_mlx.backends.reference import ReferenceBackend, ReferenceOps, product
from bonsai_mlx.backends.state import DELTA_HEAD, TAPS, Precision, Recurrence, StateLayout
from bonsai_mlx.backends.step import SHORT_SPAN, Span, Step
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, QuantType, stack
from bonsai_mlx.formats.synthetic import random_matrix

_COUNTS = range(1, 129)  # Larger steps repeat the tilings of these.
_LONG = _COUNTS[SHORT_SPAN:]
_ROWS = 77  # Past one threadgroup, and into the middle of a tile.
# A page is filled, a tile crosses into the next, and a token merges more than 32 pages.
_FILL, _PREFILL, _DECODE = (
    Span(0, 61, 61, (1,)),
    Span(61, 72, 11, (1, 0)),
    Span(2120, 2121, 1, (1, 0) * 17),
)
# Tokens are all pending, and then replayed. One slot is fresh, and a chunk overflows.
_RECURRING = (
    [Span(0, 2, 2, (0,), slot=0, pending=2), Span(9, 10, 1, (0,), slot=1)],
    [Span(1, 11, 10, (0,), slot=0, replayed=1, pending=3)],
)


class Fault(NamedTuple):
    kernel: str
    reason: str
    calls: tuple[KernelCall, ...] = ()  # The launches that failed.


class _Case(NamedTuple):
    kernel: str
    calls: tuple[KernelCall, ...]
    agrees: Callable[[], bool]


class SelfCheck:
    """What has passed is not run again for another variant."""

    def __init__(
        self, device: Device, uses: Iterable[TracedOp], precisions: Iterable[Precision]
    ) -> None:
        self._device = device
        self._uses, self._precisions = list(uses), list(precisions)
        self._passed: set[tuple[KernelCall, ...]] = set()
        self._rng = np.random.default_rng(0)

    def instances(self, variant: Variant) -> list[KernelInstance]:
        calls = (call for case in self._cases(variant) for call in case.calls)
        return list(dict.fromkeys(call.instance for call in calls))

    def repeats(self, fault: Fault, variant: Variant) -> bool:
        """Whether a variant would repeat the launches that failed. Nothing is run."""
        return any(case.calls == fault.calls for case in self._cases(variant))

    def first_fault(self, variant: Variant) -> Fault | None:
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
        """A case's calls stand for those of any size with the same constants."""
        for use in self._uses:
            match use:
                case TracedEmbedding():
                    yield _Case("embed", (geometry.embed(*use, 1),), partial(self._embed, use))
                case TracedNorm(columns, epsilon, feeds):
                    for form in _forms(variant, feeds):
                        call = geometry.norm(columns, epsilon, 1, form)
                        yield _Case("norm", (call,), partial(self._norm, use, form))
                case TracedHadamard(columns, block, way, epsilon, feeds):
                    for form in _forms(variant, feeds):
                        call = geometry.rotate(columns, block, way, epsilon, 1, form)
                        yield _Case("rotate", (call,), partial(self._rotate, use, form))
                case TracedDeltaNet():
                    calls = tuple(_delta_net_calls(variant, use))
                    yield _Case("delta_net", calls, partial(self._delta_net, variant, use))
                case TracedAttention():
                    for precision in self._precisions:
                        calls = tuple(_attention_calls(variant, use, precision))
                        agrees = partial(self._attention, variant, use, precision)
                        yield _Case("attention", calls, agrees)
                case TracedProduct(qtype, columns, epilogue, _):
                    for tiling, form in _tilings(variant, use):
                        call = geometry.product(tiling, qtype, 64, columns, 1, epilogue, form)
                        agrees = partial(self._product, use, tiling, form)
                        yield _Case(tiling.kernel, (call,), agrees)

    def _embed(self, use: TracedEmbedding) -> bool:
        matrix, ids = random_matrix(use.qtype, _ROWS, use.columns, self._rng), np.arange(3, 77, 9)
        table, call = upload(self._device, matrix), geometry.embed(*use, len(ids))
        inputs = [self._device.upload(ids.astype(np.int32)), table.words, table.scales]
        return self._same(self._device.launch(call, inputs)[0], matrix[ids].floats())

    def _norm(self, use: TracedNorm, form: ActivationFormat) -> bool:
        # A wrong order of summation shows in only some rows, and more often among unequal values.
        x, gain = self._normal(48, use.columns) ** 3, self._normal(use.columns)
        x[0] *= use.epsilon**0.5  # So that the epsilon matters.
        call = geometry.norm(use.columns, use.epsilon, len(x), form)
        (found,) = self._device.launch(call, [self._device.upload(x), self._device.upload(gain)])
        return self._same(found, form.encode(arithmetic.rms_norm(x, gain, use.epsilon)))

    def _rotate(self, use: TracedHadamard, form: ActivationFormat) -> bool:
        device, gain = self._device, self._normal(use.columns)
        rotation = Hadamard(np.copysign(np.float32(1), self._normal(use.columns)), use.block)
        x = self._normal(24, use.columns) ** 3
        x[0] *= use.epsilon**0.5 or arithmetic.FLOOR  # So that the one or the other matters.
        norm = (device.upload(gain), use.epsilon) if use.way is HadamardMode.NORMED else None
        basis = GpuHadamard(device.upload(rotation.signs), use.block)
        found = rotate(device, device.upload(x), basis, use.way, form, norm)
        x = arithmetic.rms_norm(x, gain, use.epsilon) if norm else x
        turn = arithmetic.out_of_basis if use.way is HadamardMode.INVERSE else arithmetic.into_basis
        return self._same(found, form.encode(turn(x, rotation)))

    def _delta_net(self, variant: Variant, use: TracedDeltaNet) -> bool:
        device, spec, heads = self._device, use.spec, use.spec.value_heads
        layout = Recurrence(1, spec.key_heads, heads)
        state = StateLayout(0, 0, 0, layout)
        reference, forms = ReferenceBackend(state), _forms(variant, use.feeds)
        backends = [self._backend(state, variant) for _ in forms]
        for slot in range(2):
            parts = self._normal(1, layout.part_floats)
            reference.write_slot(slot, parts)
            for backend in backends:
                backend.write_slot(slot, parts)
        rates = -np.geomspace(0.01, 30, heads, dtype=np.float32)  # The last forgets to nothing.
        taps, biases, gain = map(self._normal, (TAPS * layout.channels, heads, DELTA_HEAD))
        weights = DeltaWeights(taps, rates, biases, gain)
        on_device = DeltaWeights(*map(device.upload, weights))

        def recur(
            qkvz: Floats, gates: Floats, form: ActivationFormat, ops: Ops[Buffer, Any, Any]
        ) -> Buffer:
            inputs = device.upload(qkvz), device.upload(gates)
            return ops.delta_net(*inputs, spec, on_device).make(form)

        for spans in _RECURRING:
            step = Step.of(spans, lambda at: self._normal(len(at), 0))
            ids = np.zeros_like(step.positions)
            qkvz = self._normal(len(ids), layout.channels + heads * DELTA_HEAD)
            gates = 3 * self._normal(len(ids), 2 * heads)
            reference_ops = ReferenceOps({}, step, ids, reference.slots)
            expected = reference_ops.delta_net(qkvz, gates, spec, weights)
            for backend, form in zip(backends, forms, strict=True):
                found = backend.prepare(step, partial(recur, qkvz, gates, form))(ids)()
                slots = ((backend.read_slot(n), reference.read_slot(n)) for n in range(2))
                if not all(_same_bits(*pair) for pair in [(found, form.encode(expected)), *slots]):
                    return False
        return True

    def _product(self, use: TracedProduct, tiling: Tiling, form: ActivationFormat) -> bool:
        device, is_swiglu = self._device, use.epilogue is Epilogue.SWIGLU
        matrix = self._extreme_matrix(use.qtype, 128 if is_swiglu else _ROWS, use.columns)
        x, add = self._extreme_tokens(tiling.tokens + 2, use.columns), None
        expected = product(x, matrix)
        if is_swiglu:
            expected = form.encode(arithmetic.swiglu(*np.split(expected, 2, axis=1)))
        elif use.epilogue is Epilogue.RESIDUAL:
            residual = self._normal(*expected.shape)
            expected, add = expected + residual, device.upload(residual)
        given, weights = device.upload(tiling.input_format.encode(x)), upload(device, matrix)
        return self._same(multiply(device, tiling, given, weights, use.epilogue, add, form), expected)

    def _attention(self, variant: Variant, use: TracedAttention, precision: Precision) -> bool:
        device, spec = self._device, use.spec
        prefill, decode = _forms(variant, use.feeds, _LONG), _forms(variant, use.feeds)
        state = StateLayout(1, spec.kv_heads, spec.size)
        backend, pages = self._backend(state, variant), ReferenceBackend(state).pages
        gains = (self._normal(spec.size), self._normal(spec.size)) if use.norms else None
        on_device = (device.upload(gains[0]), device.upload(gains[1])) if gains else None

        def attend(qkv: Floats, form: ActivationFormat, ops: Ops[Buffer, Any, Any]) -> Buffer:
            return ops.attend(device.upload(qkv), spec, on_device).make(form)

        for span, forms in ((_FILL, prefill[:1]), (_PREFILL, prefill), (_DECODE, decode)):
            ids = np.zeros(span.outputs, np.int32)
            step = Step.of(
                [span._replace(precision=precision)],
                lambda at: self._normal(len(at), spec.rope_dims),
            )
            heads = spec.heads * (1 + spec.gated) + 2 * spec.kv_heads
            qkv = self._normal(len(ids), heads * spec.size)
            found = [backend.prepare(step, partial(attend, qkv, form))(ids)() for form in forms]
            reference = ReferenceOps(pages, step, ids)
            if span is _FILL:  # The reference would take seconds over this one.
                reference.store(qkv, spec, gains)
                continue
            expected = reference.attend(qkv, spec, gains)
            if not all(map(_same_bits, found, (form.encode(expected) for form in forms))):
                return False
        return True

    def _backend(self, state: StateLayout, variant: Variant) -> GpuBackend:
        backend = GpuBackend("check", state, self._device, 2**30)
        backend.variant = replace(variant, replay=False)
        return backend

    def _extreme_matrix(self, qtype: QuantType, rows: int, columns: int) -> Matrix:
        """Its last rows hold the highest and the lowest weight, in every column."""
        matrix = random_matrix(qtype, rows, columns, self._rng)
        if qtype.dense:
            return matrix
        top = 1 if qtype.low_bit else 2 ** (qtype.bits - 1) - 1
        ends = np.array([[top], [-1 if qtype.low_bit else -1 - top]], np.int8).repeat(columns, 1)
        return stack([matrix[:-2], Matrix.pack(qtype, ends, matrix.scales[-2:])])

    def _extreme_tokens(self, count: int, columns: int) -> Floats:
        """Half of them quantize to 127 or nearly, where an inexact matrix unit shows first."""
        x = self._normal(count, columns)
        signs = np.where(np.arange(1, count, 2) % 3, 1, -1)[:, None]
        x[1::2] = signs * np.where(x[1::2] < 2, 127, 126) / 128
        return x

    def _normal(self, *shape: int) -> Floats:
        return self._rng.standard_normal(shape, np.float32)

    def _same(self, found: Buffer, expected: Floats) -> bool:
        return _same_bits(self._device.read(found), expected)


def _forms(variant: Variant, feeds: QuantType, counts: range = _COUNTS) -> list[ActivationFormat]:
    """Those in which a product with such weights may want its input."""
    return sorted({geometry.tiling(variant, feeds, n).form for n in counts})


def _tilings(variant: Variant, use: TracedProduct) -> Iterable[tuple[Tiling, ActivationFormat]]:
    """Each with the form of its result."""

    def form(tokens: int) -> ActivationFormat:
        return (
            geometry.tiling(variant, use.feeds, tokens).form
            if use.feeds
            else ActivationFormat.FLOATS
        )

    return dict.fromkeys((geometry.tiling(variant, use.qtype, n), form(n)) for n in _COUNTS)


def _delta_net_calls(variant: Variant, use: TracedDeltaNet) -> Iterator[KernelCall]:
    groups = use.spec.value_heads * DELTA_HEAD // arithmetic.GROUP
    for form in _forms(variant, use.feeds):
        yield geometry.delta_net(use.spec, 1, form)
        yield geometry.join(1, groups, form.words)


def _attention_calls(
    variant: Variant, use: TracedAttention, precision: Precision
) -> Iterator[KernelCall]:
    heads = Heads.of(use.spec, precision)
    yield geometry.rope(heads, 1, use.spec.epsilon if use.norms else None)
    yield geometry.attend_pages(variant, heads, 1, 1)
    for form in _forms(variant, use.feeds):
        yield geometry.attend_merge(heads, 1, form)
    for form in _forms(variant, use.feeds, _LONG):
        yield geometry.attend_prefill(variant, heads, 1, 1, form)


def _same_bits(found: Floats, expected: Floats) -> bool:
    return found.tobytes() == expected.tobytes()
