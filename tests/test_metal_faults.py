"""Planted faults: the emulator must catch each, and the self-check must fall back."""

import pytest

import bonsai_mlx
from bonsai_mlx import BackendError, machine
from bonsai_mlx.formats.matrix import Kind
from bonsai_mlx.metal import first_use, gpu, source
from bonsai_mlx.metal.ops import Variant
from scripts.compile_metal import generated_sources
from tests.gpus import make_gpu, needs_emulator

pytestmark = needs_emulator

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
REORDERED = ("(a[0] + a[2]) + (a[1] + a[3])", "(a[0] + a[1]) + (a[2] + a[3])")


def planted(old, new, **settings):
    return make_gpu(edit=lambda text: text.replace(old, new), **settings)


@pytest.mark.parametrize(
    ("old", "new", "caught"),
    [
        (BARRIER, "", "race"),
        (BARRIER, f"if (me < 32) {BARRIER}", "divergent barrier"),
        (
            "int sum = simd_sum(whole);",
            "int sum = lane < 31 ? simd_sum(whole) : 0;",
            "divergent SIMD",
        ),
        ("gain[column]", "gain[column + 1]", "overran"),
        ("gain[column]", "gain[int(column) - 1]", "overran"),
        ("} else if (row < ROWS) {", "} else {", "overran"),
        ("y[row + column] = value;", "if (column != 7) y[row + column] = value;", "unwritten"),
        ("(const device uint4 *)signs +", "(const device uint4 *)(signs + 1) +", "alignment"),
        ("const threadgroup float *mine", "const device float *mine", "address spaces"),
        ("thread Softmax<EACH> *s", "Softmax<EACH> *s", "no address space"),
        ("fma(value, value, a[i])", "a[i] + 1.0 * value * value", "double"),
        ("float4(halves[4 * block])", "(float4)halves[4 * block]", "vector cast"),
        ("precise::sqrt(", "rsqrt(", "rsqrt"),
        ("float4 sums[RUNS * QUADS]", "float4 sums[4096]", "threadgroup memory"),
    ],
)
def test_the_emulator_catches_a_planted_fault(old, new, caught):
    with pytest.raises(AssertionError, match=caught):
        first_use.check(planted(old, new), Kind.TERNARY, Variant(gemm_down=0, gemv_tiles=4))


def test_a_reordered_sum_is_caught_and_named():
    fault = first_use.check(planted(*REORDERED), Kind.TERNARY, Variant())
    assert fault == "the norm or the matrix product in prefill differs from the reference"


@pytest.fixture
def install(monkeypatch, tmp_path):
    monkeypatch.setenv("BONSAI_CACHE", str(tmp_path))
    return lambda device: monkeypatch.setattr(gpu, "current", device)


def refuse_to_compile(text):
    raise RuntimeError("[metal::Device] Unable to build metal library from source")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda text: text.replace(*REORDERED), "differs"),
        (refuse_to_compile, "Unable to build"),
    ],
)
def test_a_wrong_kernel_makes_auto_fall_back_and_metal_an_error(install, caplog, edit, reason):
    install(make_gpu(edit=edit, thorough=False))
    assert bonsai_mlx.load("demo").backend.startswith("cpu")
    assert "Using cpu instead of metal" in caplog.text and reason in caplog.text
    with pytest.raises(BackendError, match=reason):
        bonsai_mlx.load("demo", backend="metal")


def test_a_failed_matrix_unit_sends_prefill_through_gemv_and_is_remembered(
    install, caplog, demo, monkeypatch
):
    install(planted("lane / 2 % 4,", "(lane / 2 + 1) % 4,", thorough=False))
    model = bonsai_mlx.load("demo")
    assert model.backend == "metal" and "matrix unit" in caplog.text
    options = {"temperature": 0, "max_tokens": 2, "fingerprint": True}
    assert (
        model.generate("Hi", **options).logits_sha256
        == demo.generate("Hi", **options).logits_sha256
    )

    examined = []
    monkeypatch.setattr(first_use, "examine", lambda *_: examined.append(1) or Variant())
    bonsai_mlx.load("demo")
    assert not examined
    monkeypatch.setattr(gpu.current, "name", lambda: "Another chip")
    bonsai_mlx.load("demo")
    assert examined


def test_rosetta_is_noticed(monkeypatch, caplog):
    monkeypatch.setattr(machine, "sysctl", {"hw.optional.arm64": "1"}.get)
    bonsai_mlx.load("demo")
    assert "Rosetta" in caplog.text and "arm64 Python" in caplog.text


def test_the_script_for_apple_s_compiler_reaches_every_kernel():
    kernels = {path.stem for path in source.FOLDER.iterdir() if "[[kernel]]" in path.read_text()}
    assert set(generated_sources().values()) == {f"bonsai_{name}" for name in kernels}
