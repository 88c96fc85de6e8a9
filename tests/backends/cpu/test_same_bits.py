"""Every tier gives the reference's logits, however the work is cut up."""

import hashlib
import json
import platform
import subprocess
import sys
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx.backends.arithmetic import into_basis
from bonsai_mlx.backends.cpu import backend as cpu
from bonsai_mlx.backends.cpu import encoder, recorder
from bonsai_mlx.backends.protocol import AttentionSpec, StepLimits
from bonsai_mlx.backends.reference import ReferenceBackend, product
from bonsai_mlx.backends.state import Precision, StateLayout
from bonsai_mlx.backends.step import Span, Step
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, QuantType
from bonsai_mlx.formats.synthetic import random_matrix
from bonsai_mlx.models.network import Network
from tests import checkpoints, native, scenarios
from tests.backends.cpu.test_encoder import check_encoder_ops
from tests.helpers import TIERS, assert_same_bits, create_backend, logits, need, token_ids
from tests.random_hybrid import random_hybrid

MODELS = [*scenarios.MODELS, *scenarios.HYBRIDS]

on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"
)


def check(name, root, backend, precision=Precision.F16):
    model = scenarios.checkpoint(name, root)
    found = scenarios.play(model, backend(model), precision=precision)
    assert_same_bits(found, scenarios.expected(name, root, precision))


@cache
def long_context(precision):
    """Five pages, then decode, a draft across a page's edge, and a batch of unequal sequences."""
    model, ids = random_hybrid(layers=2, recurrent=(False, False), heads=3), token_ids(324)
    pages, steps = (0, 1, 2, 3, 4, 5), []
    for start, stop in pairwise([0, 100, 200, 300, 317, 318, 322]):
        steps.append(([Span(start, stop, 1, pages, precision)], ids[start:stop]))
    steps.append(([Span(0, 1, 1, (6,), precision), Span(322, 323, 1, pages, precision)], ids[322:]))
    reference = Network(model, create_backend("reference", model, 1))
    return model, [(*step, reference.run(*step)) for step in steps]


def check_long(backend, precision):
    model, steps = long_context(precision)
    network = Network(model, backend(model))
    for spans, ids, expected in steps:
        assert_same_bits(network.run(spans, ids), expected)


HEADS = [  # Sizes that leave partial vectors, rotate in several blocks, or fill AMX's tiles.
    AttentionSpec(heads=1, kv_heads=1, size=32, cache=0, epsilon=0),
    AttentionSpec(heads=6, kv_heads=2, size=96, cache=0, epsilon=0, gated=True),
    AttentionSpec(heads=2, kv_heads=1, size=192, cache=0, epsilon=0),
    AttentionSpec(heads=2, kv_heads=1, size=256, cache=0, epsilon=0),
]


def extreme_attention(make_backend, spec, precision):
    """Attend with heads from zero to huge, in pages that an earlier sequence left full."""
    rng, count = np.random.default_rng(0), (1 + spec.gated) * spec.heads + 2 * spec.kv_heads
    qkv = rng.standard_normal((128, count, spec.size))
    qkv[20:] *= rng.choice([0, 1e-20, 1e-12, 1e-6, 1, 1, 1, 1e9], (108, count, 1))
    qkv[:4], qkv[:4, :, 0] = 0, [[1], [1], [-1], [-1]]  # Every code is +-127: the largest sums.
    backend = make_backend(StateLayout(1, spec.kv_heads, spec.size))
    unrotated = np.float32([1, 0]).repeat(spec.size // 2)

    def forward(ops):
        return ops.attend(ops.given(count * spec.size), spec, None)

    def attend(start, stop):
        step = Step.of(
            [Span(start, stop, stop - start, (1, 0), precision)],
            lambda positions: np.tile(unrotated, (len(positions), 1)),
            np.float32(qkv[start:stop]).reshape(stop - start, -1),
        )
        return backend.prepare(step, forward)(np.zeros(stop - start, np.int32))()

    return np.concatenate([attend(*each) for each in [(0, 128), (3, 10), (59, 70), (70, 71)]])


@cache
def expected_extremes(spec, precision):
    return extreme_attention(ReferenceBackend, spec, precision)


def check_extremes(tier, precision):
    for spec in HEADS:
        found = extreme_attention(lambda state: cpu.CpuBackend(state, tier, 3), spec, precision)
        assert_same_bits(found, expected_extremes(spec, precision))


def check_remote(monkeypatch, root, remote, tier):
    monkeypatch.setattr(cpu, "_native", remote)
    monkeypatch.setattr(encoder, "_native", remote)
    check_encoder_ops(tier)
    monkeypatch.setattr(recorder, "PARTIALS", 30)
    check_long(lambda model: cpu.CpuBackend(model.config.state, tier, 3), Precision.Q4)
    check_extremes(tier, Precision.Q8)
    check_extremes(tier, Precision.Q4)
    for name, precision in [
        *((name, Precision.F16) for name in MODELS),
        ("1-bit", Precision.Q8),
        ("llama", Precision.Q4),
        ("hybrid", Precision.Q8),
    ]:
        check(name, root, lambda model: cpu.CpuBackend(model.config.state, tier, 3), precision)


@cache
def large_product(qtype):
    """Eleven panels and two and a half runs. One row and one token make the largest sums."""
    rng = np.random.default_rng(0)
    matrix, x = random_matrix(qtype, 700, 640, rng), rng.standard_normal((70, 640), np.float32)
    integers = matrix.integers()
    integers[:2], x[1] = [[integers.max()], [integers.min()]], 1
    matrix = Matrix.pack(qtype, integers, matrix.scales)
    return matrix, x, product(x, matrix)


def multiply(backend, weight, x):
    launch = backend.prepare(Step.of_rows(x), lambda ops: ops.linear(ops.given(x.shape[1]), weight))
    return launch(np.zeros(len(x), np.int32))()


def test_the_kernels_were_compiled():
    assert "cpu:scalar" in TIERS


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_tier_matches_the_reference(tier, name, threads, root, ran):
    check(name, root, lambda model: create_backend(tier, model, threads))
    ran(tier)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("costs", native.COSTS)
@pytest.mark.parametrize("qtype", [QuantType.BINARY, QuantType.TERNARY])
def test_every_kernel_that_costs_may_choose_gives_the_same_bits(monkeypatch, tier, costs, qtype):
    device, given = cpu._native.device, native.COSTS[costs].tobytes()
    monkeypatch.setattr(cpu._native, "device", lambda *arguments: device(*arguments, given))
    matrix, x, expected = large_product(qtype)
    for threads in (1, 3):
        backend = create_backend(tier, random_hybrid(), threads)
        weight = backend.matrix([matrix])
        for count in (1, 2, 3, 4, 7, 8, 16, 19, 32, 33, 51, 70):
            assert_same_bits(multiply(backend, weight, x[:count]), expected[:count])


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("qtype", [QuantType.INT4, QuantType.INT8])
def test_wider_codes_give_the_same_bits_for_any_count_of_tokens(tier, qtype):
    matrix, x, expected = large_product(qtype)
    backend = create_backend(tier, random_hybrid(), 3)
    weight = backend.matrix([matrix])
    for count in (1, 2, 7, 9, 16, 17, 33, 70):
        assert_same_bits(multiply(backend, weight, x[:count]), expected[:count])


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(
    ("precision", "room"), [(Precision.F16, 999), (Precision.Q8, 30), (Precision.Q4, 12)]
)
def test_threads_may_share_out_a_sequences_pages(monkeypatch, tier, precision, room):
    monkeypatch.setattr(recorder, "PARTIALS", room)
    check_long(lambda model: create_backend(tier, model, 3), precision)


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("names", [("cpu", "reference"), ("reference", "cpu")], ids=" to ".join)
def test_pages_and_slots_move_between_backends(root, names, precision):
    model, ids = random_hybrid(layers=2, heads=4, kv_heads=2), token_ids(70)
    source, target = (Network(model, create_backend(name, model, 2)) for name in names)
    source.run([Span(0, 68, 0, (0, 1), precision, 5, pending=3)], ids[:68])
    for page in (0, 1):
        target.backend.write_page(precision, page, source.backend.read_page(precision, page))
    target.backend.write_slot(1, source.backend.read_slot(5))
    target.backend.copy_slot(1, 5)
    then = [Span(67, 70, 3, (0, 1), precision, 5, replayed=2)]
    assert_same_bits(target.run(then, ids[67:]), source.run(then, ids[67:]))


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(
    ("qtype", "block"),
    [
        *((QuantType.BINARY, b) for b in (1, 2, 8, 32, 1024, 4096, 8192)),
        (QuantType.INT4, 64),
        (QuantType.F16, 4),
    ],
)
def test_given_rows_are_rotated_in_blocks_of_any_size(root, tier, qtype, block):
    rng, model = np.random.default_rng(0), scenarios.checkpoint("hybrid", root)
    width = max(2 * block, 640)
    matrix, x = random_matrix(qtype, 70, width, rng), rng.standard_normal((33, width), np.float32)
    rotation = Hadamard(rng.choice(np.float32([-1, 1]), width), block)
    backend, count = create_backend(tier, model, 2), 2 if qtype.dense else 33
    found = multiply(backend, backend.matrix([matrix], rotation), x[:count])
    assert_same_bits(found[:2], product(into_basis(x[:2], rotation), matrix))


@pytest.mark.parametrize("tier", TIERS)
def test_a_narrow_dense_matrix_is_shared_out_by_its_columns(tier):
    rng, backend = np.random.default_rng(0), create_backend(tier, random_hybrid(), 3)
    matrix, x = (
        random_matrix(QuantType.BF16, 96, 656, rng),
        rng.standard_normal((5, 656), np.float32),
    )
    weight = backend.matrix([matrix])

    def twice(ops):
        return ops.linear(ops.given(656), weight, add=ops.linear(ops.given(656), weight))

    found = backend.prepare(Step.of_rows(x), twice)(np.zeros(5, np.int32))()
    assert_same_bits(found, 2 * product(x, matrix))


@pytest.mark.parametrize("chunk", [1, 5, 16, 47, 64, 100])
def test_prefill_chunks_do_not_matter(folder, monkeypatch, chunk):
    expected = logits(folder(), 200, backend="reference")
    monkeypatch.setattr(cpu.CpuBackend, "step_limits", StepLimits(chunk))
    assert_same_bits(logits(folder(), 200, backend="cpu"), expected)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("gain", [0, 1e-22, 1e-6, 1e6])
def test_extreme_activations_match_the_reference(tmp_path, tier, gain):
    model = checkpoints.write_extreme(tmp_path, gain)
    assert_same_bits(logits(model, 70, backend=tier), logits(model, 70, backend="reference"))


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("family", ["binary", "ternary"])
def test_the_largest_integer_sums_do_not_overflow(tmp_path, tier, family):
    weights = checkpoints.random_weights(family, checkpoints.CONFIG)
    weights["model.embed_tokens.weight"][:] = np.resize([1, -1], (333, 1))
    weights["model.layers.0.input_layernorm.weight"][:] = 1  # Every activation is now +-127.
    weights["model.layers.0.self_attn.v_proj.weight"][:64] = np.resize([0.25, -0.25], (64, 1))
    model = checkpoints.write_folder(tmp_path, weights=weights)
    assert_same_bits(logits(model, backend=tier), logits(model, backend="reference"))


def test_generation_sees_the_logits_that_scoring_does(folder):
    model, prompt = bonsai_mlx.load(folder()), token_ids(60)
    reply = model.generate(prompt, max_tokens=10, seed=0, ignore_eos=True, fingerprint=True)
    rows = bonsai_mlx.load(folder(), backend="reference").logits(prompt + reply.token_ids)[59:-1]
    assert reply.logits_sha256 == hashlib.sha256(rows.astype("<f4").tobytes()).hexdigest()


@on_x86_linux
@pytest.mark.parametrize(("processor", "tier"), [("cortex-a53", "neon"), ("cortex-a76", "dotprod")])
@pytest.mark.slow
def test_an_arm_tier_matches_the_reference_under_qemu(processor, tier, root, monkeypatch, ran):
    need("qemu-aarch64")
    driver = native.build([*native.ZIG, "-target", "aarch64-linux-musl", "-O2"])
    remote = native.Remote("qemu-aarch64", "-cpu", processor, driver)
    assert remote.tiers()[0] == tier
    check_remote(monkeypatch, root, remote, tier)
    ran(f"cpu:{tier} (qemu)")


@on_x86_linux
@pytest.mark.slow
def test_the_kernels_build_for_apple_silicon():
    driver = native.build([*native.ZIG, "-target", "aarch64-macos", "-O1"])
    assert driver.read_bytes()[:8] == bytes.fromhex("cffaedfe0c000001")  # Mach-O, arm64


@on_x86_linux
@pytest.mark.slow
def test_the_intel_half_of_a_universal_build_calls_nothing_too_new():
    driver = native.build([*native.ZIG, "-target", "x86_64-macos.10.13", "-O1"])
    assert driver.read_bytes()[:8] == bytes.fromhex("cffaedfe07000001")  # Mach-O, x86-64


@on_x86_linux
@pytest.mark.parametrize(("processor", "tier"), [("Nehalem", "scalar"), ("Haswell", "avx2")])
@pytest.mark.slow
def test_an_older_processor_gets_a_tier_that_it_can_run(processor, tier, demo, monkeypatch):
    need("qemu-x86_64")
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # It would hold NumPy to this processor.
    arguments = ["generate", "-m", "demo", "Hi", "--temp", "0", "-n", "3", "--json"]
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-m", "bonsai_mlx", *arguments]
    reply = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    here = demo.generate("Hi", temperature=0, max_tokens=3, fingerprint=True)
    assert (reply["backend"], reply["logits_sha256"]) == (f"cpu:{tier}", here.logits_sha256)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("name", ["1-bit", "llama", "hybrid"])
@pytest.mark.parametrize("precision", [Precision.Q8, Precision.Q4])
def test_a_quantized_cache_matches_the_reference(tier, name, precision, root):
    check(name, root, lambda model: create_backend(tier, model, 2), precision)
    exact, rounded = scenarios.expected(name, root), scenarios.expected(name, root, precision)
    error = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
    # Random values have no common part for an average to find, so q4's three bits show in full.
    assert 0 < error < {"q8": 0.04, "q4": 0.4}[precision.label]


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("precision", [Precision.Q8, Precision.Q4])
def test_integer_attention_matches_the_reference_on_extreme_heads_of_any_size(tier, precision):
    check_extremes(tier.removeprefix("cpu:"), precision)


@on_x86_linux
@pytest.mark.parametrize("tier", ["avx512", "vnni", "amx"])
@pytest.mark.slow
def test_an_avx512_tier_matches_the_reference_on_stand_in_instructions(
    tier, root, monkeypatch, ran
):
    shims = [f"-include{native.HERE / name}" for name in ("avx512_as_avx2.h", "tiles_in_c.h")]
    flags = ["-Og", "-D_GNU_SOURCE", "-w", "-Wno-psabi", "-mavx2", "-mfma", "-mf16c"]
    driver = native.build(["cc", *flags, *shims])
    check_remote(monkeypatch, root, native.Remote(driver), tier)
    ran(f"cpu:{tier} (stand-in instructions)")


@on_x86_linux
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
@pytest.mark.slow
def test_the_kernels_and_the_pool_are_clean_under_sanitizers(sanitizers, root, monkeypatch):
    plain = "-Dalways_inline=unused"  # Instrumenting every inlined copy takes minutes.
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", plain]
    driver = native.build(["cc", "-Og", "-w", *flags])
    remote = native.Remote("setarch", "-R", driver)  # Sanitizers dislike wide randomization.
    check_remote(monkeypatch, root, remote, remote.tiers()[0])
