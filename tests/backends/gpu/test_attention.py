"""Attention on each unit of a GPU gives the reference's bits, and keeps the reference's pages."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from bonsai_mlx import registry
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.gpu.backend import GpuBackend
from bonsai_mlx.backends.protocol import AttentionSpec
from bonsai_mlx.backends.reference import ReferenceBackend
from bonsai_mlx.backends.state import Precision, StateLayout, pages_for
from bonsai_mlx.backends.step import Span, Step
from tests.emulator.compiler import FUSING
from tests.gpus import DEFAULT, EMULATED, make_device, needs_gpu, needs_tensor_unit
from tests.helpers import assert_same_bits

pytestmark = [needs_gpu, pytest.mark.slow]

QUANTIZED = pytest.mark.parametrize(
    "precision", [Precision.Q8, Precision.Q4], ids=lambda precision: precision.label
)
SPECS = {
    64: AttentionSpec(2, 2, 64, 0, 1e-6),
    128: AttentionSpec(4, 1, 128, 0, 1e-6),
    192: AttentionSpec(3, 1, 192, 0, 1e-6, 64, gated=True),
    256: AttentionSpec(2, 1, 256, 0, 1e-6, 192, gated=True),
}
LENGTH = 80
# Each step is a list of (sequence, new tokens). Both sequences have the same tokens, and so one
# expected result: tiles cross a page, spans share a step, and decode meets a page's first key.
STEPS = [[(0, 50)], [(0, 27), (1, 63)], [(1, 1)], [(1, 1), (0, 3)], [(1, 15)]]


@pytest.fixture(params=["plain", "matrix", pytest.param("tensor", marks=needs_tensor_unit), "cuda"])
def unit(request, monkeypatch):
    """A device, and the variant that sends attention to this unit."""
    if request.param != "cuda":
        changes = {"attention_units": request.param != "plain", "tensor": request.param == "tensor"}
        return make_device(), replace(DEFAULT, **changes)
    if registry.BACKENDS["cuda"].expected():
        card = registry.usable("cuda").device
    elif EMULATED:
        from tests.emulator.driver import EmulatedCard, install

        request.addfinalizer(install().reset)
        card = EmulatedCard()
    else:
        pytest.skip("needs a card, or x86-64 Linux")
    return card, replace(card.default, heads_together=4)


def state_of(spec):
    return StateLayout(1, spec.kv_heads, spec.size)


def backend_on(spec, device, variant):
    backend = GpuBackend("test", state_of(spec), device, 2**30)
    backend.variant = replace(variant, replay=False)
    return backend


@cache
def inputs(spec, extreme):
    """Return qkv and RoPE's table. Extreme heads are zero, tiny, huge, or a single spike."""
    rng, heads = np.random.default_rng(0), spec.heads * (1 + spec.gated) + 2 * spec.kv_heads
    qkv = rng.standard_normal((LENGTH, heads, spec.size), np.float32)
    if extreme:
        qkv[rng.random((LENGTH, heads)) < 0.2, 1:] = 0
        sizes = np.float32([0, 1e-42, 1e-30, 2.0**-41, 2.0**-39, 1e-6, 1, 1, 1, 30, 1e6, 1e30])
        qkv *= rng.choice(sizes, (LENGTH, heads, 1))
    angles = 7 * rng.random((LENGTH, spec.rope_dims // 2), np.float32)
    return qkv.reshape(LENGTH, -1), np.hstack([np.cos(angles), np.sin(angles)])


def attend(backend, spec, precision, steps, extreme=False, start=0):
    """Run the steps, with each sequence from `start` on. Return their positions and results."""
    (qkv, table), lengths, positions, results = inputs(spec, extreme), [start, start], [], []
    for counts in steps:
        spans = []
        for n, count in counts:
            pages = (2 + n, n)[: pages_for(lengths[n] + count)]
            spans.append(Span(lengths[n], lengths[n] + count, count, pages, precision))
            lengths[n] += count
        step = Step.of(spans, table.__getitem__)

        def forward(ops, rows=qkv[step.positions]):
            if isinstance(backend, ReferenceBackend):
                return ops.attend(rows, spec, None)
            return ops.attend(backend.device.upload(rows), spec, None).make(ActivationFormat.FLOATS)

        result = backend.prepare(step, forward)(np.zeros_like(step.positions))()
        positions.append(step.positions)
        results.append(result.reshape(len(result), -1))
    return np.concatenate(positions), np.concatenate(results)


@cache
def expected(spec, precision, extreme=False):
    reference = ReferenceBackend(state_of(spec))
    return attend(reference, spec, precision, [[(0, LENGTH)]], extreme)[1], reference


def assert_like_the_reference(backend, spec, precision, extreme=False):
    """Every page starts full of another sequence's codes, with scales as large as any can be."""
    rng, stale = np.random.default_rng(1), state_of(spec).empty_page(precision)
    stale.codes[...] = rng.integers(-127, 128, stale.codes.shape)
    stale.scales[...] = 65504 * 16 / 127
    for page in range(4):
        backend.write_page(precision, page, stale)
    positions, found = attend(backend, spec, precision, STEPS, extreme)
    assert_same_bits(found, expected(spec, precision, extreme)[0][positions])


@pytest.mark.parametrize(
    ("size", "precision"),
    [(64, Precision.Q4), (128, Precision.Q8), (192, Precision.Q8), (256, Precision.Q4)],
)
def test_each_unit_matches_the_reference_however_the_tokens_are_split(unit, size, precision):
    for extreme in (False, True):
        assert_like_the_reference(backend_on(SPECS[size], *unit), SPECS[size], precision, extreme)


@QUANTIZED
def test_a_compiler_that_fuses_anyway_changes_nothing(precision):
    backend = backend_on(SPECS[128], make_device(flags=FUSING, thorough=False), DEFAULT)
    assert_like_the_reference(backend, SPECS[128], precision)


@pytest.mark.parametrize("precision", Precision, ids=lambda precision: precision.label)
@pytest.mark.parametrize("size", [64, 192])
def test_pages_move_between_a_gpu_and_the_reference(size, precision):
    spec = SPECS[size]
    results, reference = expected(spec, precision)
    backend = backend_on(spec, make_device(thorough=False), DEFAULT)
    backend.write_page(precision, 2, reference.read_page(precision, 2))
    positions, found = attend(backend, spec, precision, [[(0, 14)], [(0, 2)]], start=64)
    assert_same_bits(found, results[positions])
    for page in (2, 0):
        pair = backend.read_page(precision, page), reference.read_page(precision, page)
        for ours, theirs in zip(*pair, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert ours.tobytes() == theirs.tobytes()
