"""The Metal kernels give the CPU's bits."""

import json
from dataclasses import replace

import pytest

import bonsai_mlx
from bonsai_mlx.backends.gpu.tuning import probes
from bonsai_mlx.backends.gpu.tuning.choices import choices
from bonsai_mlx.backends.gpu.tuning.report import small_check
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.backends.step import Span
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.opening import open_checkpoint
from bonsai_mlx.models.loading.synthetic import random_checkpoint
from bonsai_mlx.models.network import Network
from bonsai_mlx.models.published_shapes import SHAPES
from tests import checkpoints, scenarios
from tests.emulator.compiler import FUSING
from tests.gpus import (
    DEFAULT,
    REAL,
    VARIANTS,
    emulated_command,
    gpu_backend,
    make_device,
    needs_emulator,
    needs_gpu,
)
from tests.helpers import assert_same_bits, create_backend, relative_errors, run, token_ids

pytestmark = needs_gpu
LOW_BIT = pytest.mark.parametrize(
    "qtype", [QuantType.BINARY, QuantType.TERNARY], ids=lambda qtype: qtype.label
)
EACH_VARIANT = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
SMALL = replace(SHAPES["1.7b"], layers=1, hidden=128, feed_forward=128, vocabulary=333)


def metal(model, variant=DEFAULT, **settings):
    return gpu_backend(model.config, make_device(**settings), variant)


def assert_like_cpu(model, steps=scenarios.STEPS, precision=Precision.F16, **settings):
    expected = scenarios.play(model, create_backend("cpu", model), steps, precision)
    assert_same_bits(scenarios.play(model, metal(model, **settings), steps, precision), expected)


def test_the_gpu_rounds_as_the_cpu_does():
    results = probes.run_probes(make_device())
    assert {name for name, ok in results.items() if not ok} <= (probes.ADVISORY if REAL else set())


@pytest.mark.parametrize("name", [*scenarios.LOW_BIT, "q8_0", "q4_0"])
def test_metal_matches_the_reference(name, root, ran):
    model = scenarios.checkpoint(name, root)
    assert_same_bits(scenarios.play(model, metal(model)), scenarios.expected(name, root))
    ran("metal" if REAL else "metal (emulated)")


@pytest.mark.parametrize(
    "qtype", [k for k in QuantType if not k.low_bit], ids=lambda qtype: qtype.label
)
@pytest.mark.slow
def test_other_weights_match_the_cpu_at_widths_that_only_32_divides(qtype):
    config = replace(
        SMALL, layers=2, hidden=288, feed_forward=544, heads=3, kv_heads=1, head_dim=64
    )
    assert_like_cpu(random_checkpoint("odd", config, qtype))


def test_a_file_that_mixes_every_qtype_matches_the_cpu():
    config = replace(SMALL, layers=3, heads=2, kv_heads=1, tied=False)
    models = [random_checkpoint("mixed", config, qtype) for qtype in QuantType]
    names = enumerate(models[0].tensors)
    tensors = {name: models[n * n % 11 % len(models)].tensors[name] for n, name in names}
    assert_like_cpu(replace(models[0], tensors=tensors), thorough=False)


@needs_emulator
@pytest.mark.parametrize("name", ["1-bit", "ternary", "q8_0"])
@pytest.mark.slow
def test_a_compiler_that_fuses_anyway_changes_nothing(name, root):
    model = scenarios.checkpoint(name, root)
    found = scenarios.play(model, metal(model, flags=FUSING, thorough=False))
    assert_same_bits(found, scenarios.expected(name, root))


def test_the_variants_that_are_tested_make_every_choice():
    made = {pair for variant in VARIANTS.values() for pair in vars(variant).items()}
    assert {choice[:2] for choice in choices(Variant())} <= made


@LOW_BIT
@pytest.mark.slow
def test_each_choice_passes_the_self_check(qtype):
    check = small_check(make_device(), qtype)
    assert {check.first_fault(choice.applied(DEFAULT)) for choice in choices(Variant())} == {None}


@LOW_BIT
@EACH_VARIANT
@pytest.mark.parametrize("size", SHAPES)
@pytest.mark.slow
def test_a_layer_of_the_published_widths_matches_the_cpu(qtype, size, variant):
    model = random_checkpoint(size, replace(SHAPES[size], layers=1, vocabulary=333), qtype)
    # A prompt takes the prefill kernels, and the widest tiles once; then sequences go together.
    prompt = 50 if (size, variant.gemm_tokens) == ("1.7b", 64) else 9
    steps = [[(0, prompt, prompt)], [(0, 1, 1), (1, 2, 2)], [(1, 1, 1)]]
    assert_like_cpu(model, steps, variant=variant, thorough=False, flush_to_zero=qtype.bits == 1)


@pytest.mark.parametrize(
    "qtype", [QuantType.INT4, QuantType.INT8, QuantType.BF16], ids=lambda qtype: qtype.label
)
@pytest.mark.slow
def test_other_weights_match_the_cpu_at_the_published_widths(qtype):
    model = random_checkpoint("1.7b", replace(SHAPES["1.7b"], layers=1, vocabulary=333), qtype)
    assert_like_cpu(model, [[(0, 9, 9)], [(0, 1, 1)]], thorough=False)


@LOW_BIT
def test_the_odd_vocabulary_matches_the_cpu_to_its_last_row(qtype):
    model = random_checkpoint("odd", replace(SMALL, vocabulary=151_669, heads=2, kv_heads=1), qtype)
    ours, cpu = (Network(model, b) for b in (metal(model), create_backend("cpu", model)))
    for span in (Span(0, 9, 9, (0,)), Span(9, 10, 1, (0,))):
        ids = [151_668] * span.outputs
        assert_same_bits(ours.run([span], ids), cpu.run([span], ids))


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize(("heads", "size"), [(1, 64), (5, 192), (2, 256)])
@pytest.mark.slow
def test_any_head_size_that_64_divides_matches_the_cpu(heads, size, precision):
    config = replace(SMALL, heads=2 * heads, kv_heads=2, head_dim=size)
    model = random_checkpoint("heads", config, QuantType.TERNARY)
    assert_like_cpu(model, [[(0, 70, 70), (1, 1, 1)], [(0, 2, 2)]], precision)


def test_decode_merges_any_number_of_pages():
    config = replace(SMALL, heads=2, kv_heads=1, head_dim=64)
    model = random_checkpoint("long", config, QuantType.TERNARY)
    pair = [Network(model, b) for b in (metal(model, thorough=False), create_backend("cpu", model))]
    for network in pair:
        for page in range(5):
            network.run([Span(0, 64, 0, (page,))], token_ids(64, seed=page))
    for pages in (31, 32, 33, 64, 71):
        span = Span(64 * pages - 7, 64 * pages - 6, 1, tuple(n * n % 5 for n in range(pages)))
        assert_same_bits(*(network.run([span], [pages]) for network in pair))


@EACH_VARIANT
@pytest.mark.parametrize("flush_to_zero", [False, True])
@pytest.mark.parametrize("gain", [1e-22, 1e-6, 1e6])
@pytest.mark.slow
def test_extreme_activations_do_not_depend_on_subnormals(tmp_path, gain, flush_to_zero, variant):
    model = open_checkpoint(checkpoints.write_extreme(tmp_path, gain))
    steps = [[(0, 66, 66), (1, 3, 3)], [(0, 1, 1), (1, 1, 1)]]
    for precision in Precision:
        settings = {"variant": variant, "thorough": False, "flush_to_zero": flush_to_zero}
        assert_like_cpu(model, steps, precision, **settings)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_a_dense_embedding_and_head_match_the_cpu(tmp_path, dtype):
    name = "model.embed_tokens.weight"
    weights = checkpoints.random_weights("ternary", checkpoints.CONFIG)
    weights[name] = checkpoints.random_weights("dense", checkpoints.CONFIG)[name]
    model = open_checkpoint(checkpoints.write_folder(tmp_path, weights=weights, dtype=dtype))
    assert_like_cpu(model, [[(0, 10, 10)], [(0, 1, 1)]])


def on_metal(*arguments):
    return run(*arguments).stdout if REAL else emulated_command(*arguments)


def test_auto_takes_metal_and_gives_the_cpu_s_hash(demo):
    reply = json.loads(on_metal("generate", "-m", "demo", "What is 2 + 2?", "--temp", 0, "--json"))
    expected = demo.generate("What is 2 + 2?", temperature=0, fingerprint=True)
    assert (reply["backend"], reply["logits_sha256"]) == ("metal", expected.logits_sha256)


@pytest.mark.parametrize(("family", "layout"), [("binary", "q1_0"), ("ternary", "pq2_0")])
@pytest.mark.slow
def test_verify_includes_metal_on_a_gguf(tmp_path, family, layout):
    weights = checkpoints.random_weights(family, checkpoints.CONFIG)
    path = checkpoints.write_gguf(tmp_path / "tiny.gguf", weights, layout)
    result = json.loads(on_metal("verify", "-m", path, "-n", 2, "--json"))
    assert result["identical"] and {"metal", "reference"} <= set(result["logits_sha256"])


@pytest.mark.slow
def test_doctor_checks_every_kernel():
    report = json.loads(on_metal("doctor", "--json"))
    passed = {check["name"] for check in report["checks"] if check["ok"]}
    subjects = ["hybrids", "vision towers", *(qtype.label for qtype in QuantType)]
    assert report["ok"] and {"fma", *(f"metal, {subject}" for subject in subjects)} <= passed


@needs_emulator
def test_without_metal_the_flag_says_what_to_use():
    done = run("generate", "-m", "demo", "Hi", "--backend", "metal")
    assert (
        done.returncode == 1 and "Apple Silicon" in done.stderr and "--backend cpu" in done.stderr
    )


@pytest.mark.parametrize("name", scenarios.MODELS)
def test_the_mlx_backend_agrees_within_the_rounding_of_the_activations(name, root):
    model, expected = scenarios.checkpoint(name, root), scenarios.expected(name, root)
    found = scenarios.play(model, create_backend("mlx", model, 1))
    errors = relative_errors(found, expected)
    assert errors.max() < 0.05


def test_the_mlx_backend_generates_with_the_next_step_built_ahead(demo):
    model = bonsai_mlx.load("demo", backend="mlx")
    assert (
        model.generate("Tell me a story.", temperature=0).text
        == demo.generate("Tell me a story.", temperature=0).text
    )


@EACH_VARIANT
@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("name", ["1-bit", "llama"])
@pytest.mark.slow
def test_each_variant_matches_the_reference_at_each_precision(name, precision, variant, root):
    model = scenarios.checkpoint(name, root)
    found = scenarios.play(model, metal(model, variant), precision=precision)
    assert_same_bits(found, scenarios.expected(name, root, precision))
