"""The Metal kernels give the CPU's bits."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx.backends.step import Span
from bonsai_mlx.formats.catalog import SHAPES
from bonsai_mlx.formats.matrix import Kind
from bonsai_mlx.formats.sources import open_checkpoint
from bonsai_mlx.formats.synthetic import random_checkpoint
from bonsai_mlx.metal import first_use, probes
from bonsai_mlx.metal.backend import MetalBackend
from bonsai_mlx.metal.ops import Variant
from bonsai_mlx.metal.tuning import CHOICES, varied
from bonsai_mlx.model.network import Network
from bonsai_mlx.selection import create_backend
from tests import checkpoints, scenarios
from tests.gpus import REAL, make_gpu, needs_emulator, needs_gpu
from tests.helpers import SHARED, assert_same_bits, needs_shared, run

pytestmark = needs_gpu
KINDS = pytest.mark.parametrize("kind", [Kind.BINARY, Kind.TERNARY], ids=lambda kind: kind.label)


def metal(model, **settings):
    return MetalBackend(model.config, make_gpu(**settings), Variant())


def assert_like_cpu(model, steps, **settings):
    expected = scenarios.play(model, create_backend("cpu", model, 2), steps)
    assert_same_bits(scenarios.play(model, metal(model, **settings), steps), expected)


def test_the_gpu_rounds_as_the_cpu_does():
    results = probes.run_probes(make_gpu())
    assert {name for name, ok in results.items() if not ok} <= (probes.ADVISORY if REAL else set())


@pytest.mark.parametrize("name", scenarios.LOW_BIT)
def test_metal_matches_the_reference(name, root, ran):
    model = scenarios.checkpoint(name, root)
    assert_same_bits(scenarios.play(model, metal(model)), scenarios.expected(name, root))
    ran("metal" if REAL else "metal (emulated)")


@needs_emulator
def test_a_compiler_that_fuses_anyway_changes_nothing(root):
    model = scenarios.checkpoint("ternary", root)
    found = scenarios.play(model, metal(model, fuse=True, thorough=False))
    assert_same_bits(found, scenarios.expected("ternary", root))


@KINDS
@pytest.mark.parametrize("choice", [c for choices in CHOICES.values() for c in choices], ids=str)
def test_every_variant_gives_the_same_bits(kind, choice):
    assert first_use.check(make_gpu(thorough=False), kind, varied(Variant(), choice)) is None


@KINDS
@pytest.mark.parametrize("size", SHAPES)
def test_a_layer_of_the_published_widths_matches_the_cpu(kind, size):
    model = random_checkpoint(size, replace(SHAPES[size], layers=1, vocabulary=333), kind)
    # Nine tokens of one sequence take the prefill kernels; two sequences then decode together.
    flush = kind is Kind.BINARY
    assert_like_cpu(
        model, [[(0, 9, 9)], [(0, 1, 1), (1, 1, 1)]], thorough=False, flush_to_zero=flush
    )


@KINDS
def test_the_odd_vocabulary_matches_the_cpu_to_its_last_row(kind):
    config = replace(SHAPES["1.7b"], layers=1, hidden=128, feed_forward=128, heads=2, kv_heads=1)
    model = random_checkpoint("odd", config, kind)
    ours, cpu = (Network(model, b) for b in (metal(model), create_backend("cpu", model, 2)))
    for span in (Span(0, 9, 9, (0,)), Span(9, 10, 1, (0,))):
        ids = [151_668] * span.outputs
        assert_same_bits(ours.run([span], ids), cpu.run([span], ids))


@pytest.mark.parametrize("flush_to_zero", [False, True])
@pytest.mark.parametrize("gain", [1e-22, 1e-6, 1e6])
def test_extreme_activations_do_not_depend_on_subnormals(tmp_path, gain, flush_to_zero):
    model = open_checkpoint(checkpoints.write_extreme(tmp_path, gain))
    assert_like_cpu(
        model, [[(0, 66, 66)], [(0, 1, 1)]], thorough=False, flush_to_zero=flush_to_zero
    )


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_a_dense_embedding_and_head_match_the_cpu(tmp_path, dtype):
    name = "model.embed_tokens.weight"
    weights = checkpoints.random_weights("ternary", checkpoints.CONFIG)
    weights[name] = checkpoints.random_weights("dense", checkpoints.CONFIG)[name]
    model = open_checkpoint(checkpoints.write_folder(tmp_path, weights=weights, dtype=dtype))
    assert_like_cpu(model, [[(0, 10, 10)], [(0, 1, 1)]])


def on_metal(*arguments):
    command = [
        sys.executable,
        "-m",
        "bonsai_mlx" if REAL else "tests.emulator",
        *map(str, arguments),
    ]
    done = subprocess.run(command, cwd=checkpoints.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_auto_takes_metal_and_gives_the_cpu_s_hash(demo):
    reply = json.loads(on_metal("generate", "-m", "demo", "What is 2 + 2?", "--temp", 0, "--json"))
    expected = demo.generate("What is 2 + 2?", temperature=0, fingerprint=True)
    assert (reply["backend"], reply["logits_sha256"]) == ("metal", expected.logits_sha256)


@needs_shared
@pytest.mark.parametrize("layout", ["q1_0", "pq2_0"])
def test_verify_includes_metal_on_a_file_shaped_like_the_published_ones(tmp_path, layout):
    path = tmp_path / "tiny.gguf"
    subprocess.check_call([sys.executable, SHARED / "tools/bonsai_shaped.py", "tiny", layout, path])
    result = json.loads(on_metal("verify", "-m", path, "-n", 2, "--json"))
    assert result["identical"] and {"metal", "reference"} <= set(result["logits_sha256"])


def test_doctor_checks_every_kernel():
    report = json.loads(on_metal("doctor", "--json"))
    assert report["ok"] and {"fma", "metal, 1-bit", "metal, ternary"} <= {
        c["name"] for c in report["checks"]
    }


@needs_emulator
def test_without_metal_the_flag_says_what_to_use():
    done = run("generate", "-m", "demo", "Hi", "--backend", "metal")
    assert (
        done.returncode == 1 and "Apple Silicon" in done.stderr and "--backend cpu" in done.stderr
    )


@pytest.mark.parametrize("name", scenarios.MODELS)
def test_stock_mlx_agrees_within_the_rounding_of_the_activations(name, root):
    model, expected = scenarios.checkpoint(name, root), scenarios.expected(name, root)
    found = scenarios.play(model, create_backend("mlx", model, 1))
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.05


def test_stock_mlx_generates_with_the_next_step_built_ahead(demo):
    model = bonsai_mlx.load("demo", backend="mlx")
    assert (
        model.generate("Tell me a story.", temperature=0).text
        == demo.generate("Tell me a story.", temperature=0).text
    )


@pytest.mark.parametrize(
    ("name", "kv_bits"), [("1-bit", 8), ("1-bit", 4), ("llama", 8), ("llama", 4)]
)
def test_a_quantized_cache_matches_the_reference(name, kv_bits, root):
    model = scenarios.checkpoint(name, root)
    found = scenarios.play(model, metal(model), kv_bits=kv_bits)
    assert_same_bits(found, scenarios.expected(name, root, kv_bits))
