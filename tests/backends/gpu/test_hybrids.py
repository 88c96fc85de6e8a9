"""The hybrids give the reference's bits on each GPU, and come near them on the mlx backend."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from bonsai_mlx import registry
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.gpu.geometry import HadamardMode
from bonsai_mlx.backends.gpu.tuning.kernel_trace import TracedAttention, TracedHadamard
from bonsai_mlx.backends.gpu.tuning.report import hybrid_check
from bonsai_mlx.backends.gpu.tuning.selfcheck import SelfCheck
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec, DeltaWeights
from bonsai_mlx.backends.reference import ReferenceBackend
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.backends.step import Span, Step
from bonsai_mlx.engine.speculative.drafter import StepCosts
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.synthetic import random_checkpoint
from bonsai_mlx.models.network import Network
from bonsai_mlx.models.published_shapes import HADAMARD_BLOCKS, HYBRID_SHAPES
from tests import scenarios
from tests.emulator.compiler import FUSING
from tests.gpus import DEFAULT, EMULATED, gpu_backend, make_device, needs_emulator, needs_gpu
from tests.helpers import (
    assert_same_bits,
    create_backend,
    engine_of,
    in_memory,
    relative_errors,
    token_ids,
)
from tests.random_hybrid import random_hybrid, use_small_shortlist

pytestmark = needs_gpu
ROTATED = scenarios.HYBRIDS["rotated hybrid"]


@pytest.fixture(params=["metal", "cuda"])
def gpu(request, monkeypatch, tmp_path):
    """The name of a backend that is in the registry, emulated if need be."""
    name = request.param
    monkeypatch.setenv("BONSAI_CACHE", str(tmp_path))
    if name == "metal":
        monkeypatch.setitem(registry.BACKENDS, name, registry.GpuEntry(name, make_device))
    elif not registry.BACKENDS[name].expected():
        if not EMULATED:
            pytest.skip("needs a card, or x86-64 Linux")
        from tests.emulator.driver import EmulatedCard

        monkeypatch.setitem(registry.BACKENDS, name, registry.GpuEntry(name, EmulatedCard))
    return name


def on(gpu, model):
    device = registry.usable(gpu).device
    return gpu_backend(model.config, device, DEFAULT if gpu == "metal" else device.default)


@pytest.mark.parametrize(
    ("gpu", "name", "precision"),
    [
        ("metal", "rotated hybrid", Precision.F16),
        ("cuda", "rotated hybrid", Precision.F16),
        pytest.param("cuda", "hybrid", Precision.Q8, marks=pytest.mark.slow),
        pytest.param("metal", "cyclic hybrid", Precision.Q4, marks=pytest.mark.slow),
    ],
    indirect=["gpu"],
)
def test_a_gpu_matches_the_reference(gpu, name, precision, root):
    model = scenarios.checkpoint(name, root)
    found = scenarios.play(model, on(gpu, model), precision=precision)
    assert_same_bits(found, scenarios.expected(name, root, precision))


def test_a_batch_of_any_size_is_joined_in_order(gpu):
    model = random_hybrid(**ROTATED)
    pair = [Network(model, backend) for backend in (on(gpu, model), create_backend("cpu", model))]
    for count in (4, 5, 7):
        spans = [Span(0, 1 + n % 2, 1, (n,), slot=9 - n) for n in range(count)]
        ids = token_ids(sum(span.stop for span in spans))
        assert_same_bits(*(network.run(spans, ids) for network in pair))


def test_a_recurrent_state_decays_to_nothing_with_the_reference_s_bits(gpu):
    model, rng = random_hybrid(**ROTATED), np.random.default_rng(0)
    layout, spec = model.config.state.recurrence, DeltaSpec(2, 4, 0, model.config.norm_epsilon)
    parts = rng.standard_normal((layout.layers, layout.part_floats), np.float32)
    rates = np.float32([-1, -1.5, -3, -70])
    weights = np.ones(4 * layout.channels), rates, np.zeros(4), np.ones(128)
    qkvz = rng.standard_normal((72, layout.channels + 512), np.float32)
    qkvz[:, 256 : layout.channels] *= np.float32(1e-39)  # Nothing more is written.

    def results(backend, finish):
        def forward(rows, ops):
            return finish(ops.delta_net(*rows, spec, own))

        own = DeltaWeights(*(backend.vector(np.float32(w)) for w in weights))
        backend.write_slot(0, parts)
        for start in range(1, 72, 24):
            step = Step.of([Span(start, start + 24, 24, (0, 1))], lambda _: np.zeros((24, 0)))
            rows = [backend.vector(x) for x in (qkvz[start - 1 :][:24], np.zeros((24, 8), "f"))]
            readouts = backend.prepare(step, partial(forward, rows))(np.zeros(24, np.int32))()
            yield from (readouts.reshape(24, -1), backend.read_slot(0))

    found = list(results(on(gpu, model), lambda x: x.make(ActivationFormat.FLOATS)))
    expected = list(results(ReferenceBackend(model.config.state), lambda x: x))
    assert_same_bits(*(np.concatenate(each, axis=None) for each in (found, expected)))
    assert found[1][0, : layout.state_floats].any()
    assert not found[-1][0, : layout.state_floats].any()


def hand_over(model, backends, precision):
    """Each backend takes a step from the pages and the slot of the one before."""
    networks, rows = [Network(model, backend) for backend in backends], []
    for n, (start, stop) in enumerate(pairwise([0, 66, 69, 70][: len(backends) + 1])):
        if n:
            backends[n].write_slot(n, backends[n - 1].read_slot(n - 1))
            for page in range(2):
                stored = backends[n - 1].read_page(precision, n - 1 + 5 * page)
                backends[n].write_page(precision, n + 5 * page, stored)
        span = Span(start, stop, 1, (n, n + 5), precision, n, replayed=min(n, 1), pending=1)
        rows.append(networks[n].run([span], token_ids(70)[start:stop]))
    return np.concatenate(rows)


@pytest.mark.parametrize("precision", Precision)
def test_pages_and_slots_pass_between_backends(gpu, precision):
    model = random_hybrid(**ROTATED)
    first, last, *plain = (create_backend("cpu", model) for _ in range(5))
    found = hand_over(model, [first, on(gpu, model), last], precision)
    assert_same_bits(found, hand_over(model, plain, precision))


@pytest.mark.slow
def test_generate_gives_one_hash_with_snapshots_and_drafts(gpu, monkeypatch):
    def best_length(costs, load, drafter, limit):
        lengths.append(max(0, min(2, limit)))
        return lengths[-1]

    lengths = []
    checkpoint = random_hybrid(**ROTATED, draft_layer=True)
    options = {"temperature": 0, "fingerprint": True, "max_tokens": 6, "ignore_eos": True}
    first = token_ids(70)
    prompts = [first, first, first[:66] + token_ids(5, seed=1)]
    expected = [in_memory(checkpoint, backend="cpu").generate(p, **options) for p in prompts]
    monkeypatch.setattr(StepCosts, "best_length", best_length)
    model = in_memory(checkpoint, backend=gpu, draft="mtp")
    replies = [model.generate(prompt, **options) for prompt in prompts]
    assert [r.logits_sha256 for r in replies] == [r.logits_sha256 for r in expected]
    assert all(r.cached_tokens > 60 for r in replies[1:]) and 2 in lengths


@pytest.mark.slow
def test_a_draft_from_the_shortlist_has_the_cpu_s_logits(gpu, monkeypatch):
    use_small_shortlist(monkeypatch)
    checkpoint = random_hybrid(**ROTATED, draft_layer=True)
    state = np.random.default_rng(0).normal(size=(1, checkpoint.config.hidden)).astype(np.float32)
    found, expected = (
        engine_of(in_memory(checkpoint, backend=name))._draft.logits(state, [5])
        for name in (gpu, "cpu")
    )
    assert np.isfinite(found).sum() == 107
    np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_the_27b_s_widths_match_the_cpu():
    size = "2-27b"
    config = replace(HYBRID_SHAPES[size], layers=2, recurrent=(True, False), vocabulary=333)
    model = random_checkpoint(size, config, QuantType.TERNARY, HADAMARD_BLOCKS[size])
    steps = [[(0, 1, 1, 1, 0)], [(0, 1, 1, 0, 0)]]
    expected = scenarios.play(model, create_backend("cpu", model), steps)
    assert_same_bits(scenarios.play(model, gpu_backend(config), steps), expected)


@pytest.mark.slow
def test_small_blocks_and_other_rope_dims_pass_the_self_check():
    ops = [
        TracedHadamard(192, 32, HadamardMode.NORMED, 1e-6),
        TracedHadamard(4096, 2048, HadamardMode.FORWARD),
    ]
    ops.append(
        TracedAttention(AttentionSpec(2, 2, 64, 0, 1e-6, 48, gated=True), True, QuantType.F32)
    )
    assert SelfCheck(make_device(), ops, [Precision.F16]).first_fault(DEFAULT) is None


@needs_emulator
@pytest.mark.slow
def test_a_compiler_that_fuses_anyway_changes_nothing():
    check = hybrid_check(make_device(flags=FUSING), [Precision.F16])
    assert check.first_fault(DEFAULT) is None


@needs_emulator
@pytest.mark.parametrize(
    ("old", "new", "kernel"),
    [
        ("x = floored(x);", "", "rotate"),
        ("16 >> n / 4", "4 << n / 4", "delta_net"),
        ("row < inputs.blank ? 0.0f : value", "value", "delta_net"),
        ("n + 1 == committed", "n + 1 == tokens", "delta_net"),
    ],
)
@pytest.mark.slow
def test_the_self_check_names_a_kernel_that_is_subtly_wrong(old, new, kernel):
    device = make_device(edit=lambda text: text.replace(old, new), thorough=False)
    assert hybrid_check(device).first_fault(DEFAULT).kernel == kernel


@pytest.mark.parametrize("name", scenarios.HYBRIDS)
def test_the_mlx_backend_is_near_the_cpu_where_no_activations_are_rounded(name):
    changes = {"qtype": QuantType.F32, "gates": None, "value_heads": 6}  # Not key heads squared.
    model = random_hybrid(**scenarios.HYBRIDS[name] | changes)
    pair = (scenarios.play(model, create_backend(each, model, 1)) for each in ("mlx", "cpu"))
    assert relative_errors(*pair).max() < 0.003


def test_the_mlx_backend_takes_and_gives_pages_and_slots():
    model = random_hybrid(qtype=QuantType.F32, block=256)
    routes = (["cpu", "mlx", "cpu"], ["cpu"] * 3)
    pair = (hand_over(model, [create_backend(n, model) for n in r], Precision.F16) for r in routes)
    assert relative_errors(*pair).max() < 0.003
