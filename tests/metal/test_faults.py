"""Planted faults: the emulator must catch each, and a first run must end well whatever fails."""

import json
import re
import sys
from itertools import count
from types import SimpleNamespace

import mlx.core as mx
import pytest

import bonsai_mlx
from bonsai_mlx import BackendError, registry
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.gpu.tuning import progress
from bonsai_mlx.backends.gpu.tuning.fallback import safe_variant
from bonsai_mlx.backends.gpu.tuning.kernel_trace import TracedAttention
from bonsai_mlx.backends.gpu.tuning.report import hybrid_check, small_check
from bonsai_mlx.backends.gpu.tuning.selfcheck import SelfCheck
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.selfcheck import ATTENTION
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.backends.step import Span
from bonsai_mlx.base import machine
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.metal import KERNELS
from scripts.compile_metal import generated_sources
from tests.gpus import make_device, needs_emulator
from tests.helpers import assert_same_bits, backend_of, load_engine, token_ids

pytestmark = needs_emulator

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
REORDERED = ("(a[0] + a[2]) + (a[1] + a[3])", "(a[0] + a[1]) + (a[2] + a[3])")


def planted(old, new, **settings):
    return make_device(edit=lambda text: text.replace(old, new), **settings)


@pytest.mark.parametrize(
    ("old", "new", "caught"),
    [
        (f"{BARRIER}\nuint count", "uint count", "race"),
        (f"if (done > 0) {BARRIER}", "", "race"),
        (f"{BARRIER}\nadd_products<true>", "add_products<true>", "race"),
        (f"{BARRIER}\nuint count", f"if (tid < 32) {BARRIER} uint count", "divergent barrier"),
        ("= simd_sum(value);", "= lane < 31 ? simd_sum(value) : 0;", "divergent SIMD"),
        ("gain[mine]", "gain[mine + 1]", "overran"),
        ("gain[mine]", "gain[int(mine) - 1]", "overran"),
        ("if (row < patch.rows)\ny[at]", "y[at]", "overran"),
        ("if (lane < 8) group->planes", "if (lane < 7) group->planes", "unwritten"),
        ("(const device uint4 *)words +", "(const device uint4 *)(words + 1) +", "alignment"),
        ("simd_broadcast(running, ushort(31))", "simd_broadcast(running, ushort(lane))", "trapped"),
        ("const threadgroup float *mine", "const device float *mine", "address spaces"),
        ("thread Softmax *softmax", "Softmax *softmax", "no address space"),
        ("fma(loaded[i], loaded[i], sum)", "sum + 1.0 * loaded[i] * loaded[i]", "double"),
        ("dots = float4(0.0f)", "dots = (float4)0.0f", "vector cast"),
        ("precise::sqrt(", "rsqrt(", "rsqrt"),
        ("float4 stage[1024]", "float4 stage[4096]", "threadgroup memory"),
        ("if (QTYPE == BINARY) return", "if constexpr (QTYPE == BINARY) return", r"C\+\+17"),
        ("constexpr uint fields", "static constexpr uint fields", "static"),
        ("float peak, total;", "float peak, total; void clear() {}", "method"),
        ("Softmax", "Limits", "MLX uses too"),
        ("exponential", "ceildiv", "MLX uses too"),
    ],
)
def test_the_emulator_catches_a_planted_fault(old, new, caught):
    with pytest.raises(AssertionError, match=caught):
        small_check(planted(old, new), QuantType.TERNARY).first_fault(Variant())


@pytest.mark.parametrize(
    ("old", "new", "kernel"),
    [
        (*REORDERED, "norm"),
        ("mine[run * TOKENS", "mine[(AT_ONCE - 1 - run) * TOKENS", "gemv"),
        ("g % 8 == 7", "g % 4 == 3", "gemm"),
        ("lane == 0 ? all.peak : before", "lane == 0 ? -INFINITY : before", "attention"),
        ("^ 0x84848484u", "^ 0x80808080u", "attention"),
        ("add_dot<true>(weights[16 * q", "add_dot<true>(weights[0 * q", "attention"),
    ],
)
def test_the_self_check_names_a_kernel_that_is_subtly_wrong(old, new, kernel):
    device = planted(old, new, thorough=False)
    assert small_check(device, QuantType.TERNARY).first_fault(Variant()).kernel == kernel


def assert_falls_back(caplog, reason):
    assert bonsai_mlx.load("demo").backend.startswith("cpu")
    (line,) = (r.getMessage() for r in caplog.records if r.levelname == "WARNING")
    assert line.startswith("Using cpu instead of metal.") and reason in line and "\n" not in line
    with pytest.raises(BackendError, match=reason):
        bonsai_mlx.load("demo", backend="metal")
    return line


def refuse_to_compile(text):
    if "bonsai_attend_merge" in text:
        raise RuntimeError(
            "[metal::Device] Unable to build metal library\n" + "a warning\n" * 99 + "x: error: no"
        )
    return text


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda text: text.replace(*REORDERED), "norm differs"),
        (lambda text: text.replace("rint(a[i])", "a[i]"), "differs from the CPU in rint"),
        (refuse_to_compile, "Unable to build metal library x: error: no"),
        (lambda text: text.replace("& 1)));", "& 0)));"), "lacks SIMD-group operations"),
    ],
)
def test_a_wrong_kernel_makes_auto_fall_back_and_metal_an_error(install, caplog, edit, reason):
    install(make_device(edit=edit, thorough=False))
    line = assert_falls_back(caplog, reason)
    assert ("--backend mlx" in line) == ("lacks" not in reason)  # MLX's own kernels need them too.


def test_a_rint_that_drops_the_sign_of_zero_costs_nothing():
    device = planted("rint(", "0.0f + rint(", thorough=False)
    assert small_check(device, QuantType.TERNARY).first_fault(Variant()) is None


def miscompiled(kernel, **constants):
    """A device on which the instances of one kernel with these constants are wrong."""
    device = make_device(thorough=False)
    launch = device.launch

    def spoiled(call, inputs):
        wrong = (
            call.instance.kernel == kernel
            and constants.items() <= dict(call.instance.constants).items()
        )
        return [y + 1 if wrong else y for y in launch(call, inputs)]

    device.launch = spoiled
    return device


@pytest.mark.parametrize(
    ("kernel", "constants", "changes"),
    [
        ("gemv", {"FORMAT": ActivationFormat.PLANES}, {"popcount": False}),
        ("gemv", {"HEIGHT": 32, "TOKENS": 2}, {"gemv_rows": 16}),
        ("gemv", {"HEIGHT": 64, "TOKENS": 1}, {"gemv_tokens": 0}),
        ("gemm", {"PAIRED": 1}, {"paired": False}),
        ("norm", {"FORMAT": ActivationFormat.PLANES}, {"popcount": False}),
        ("norm", {"FORMAT": ActivationFormat.HALVES}, {"gemm": False}),
        ("attend_pages", {"COUNT": 2}, {"heads_together": 1}),
        ("attend_merge", {"FORMAT": ActivationFormat.PLANES}, {"popcount": False}),
        ("attend_prefill", {"COUNT": 8}, {"prefill_queries": 4}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_fault_in_one_variant_ends_on_another(install, demo, kernel, constants, changes):
    install(miscompiled(kernel, **constants))
    for _ in ("checked", "cached"):
        model = bonsai_mlx.load("demo")
        assert model.backend == "metal"
        assert backend_of(model).variant == Variant(**changes)
    for ids in map(token_ids, (1, 2, 20)):
        assert_same_bits(model.logits(ids), demo.logits(ids))


@pytest.mark.parametrize(
    ("kernel", "constants", "changes"),
    [
        ("attend_prefill", {"COUNT": 4}, {"prefill_queries": 2}),
        ("delta_net", {"FORMAT": ActivationFormat.PLANES}, {"popcount": False}),
        ("rotate", {"FORMAT": ActivationFormat.HALVES}, {"gemm": False}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_fault_in_one_variant_of_a_hybrid_s_kernel_ends_on_another(kernel, constants, changes):
    check = hybrid_check(miscompiled(kernel, **constants), [Precision.F16])
    assert safe_variant(check, Variant()) == Variant(**changes)


def attention_check(device):
    return SelfCheck(device, [TracedAttention(ATTENTION, True, QuantType.F32)], [Precision.Q8])


@pytest.mark.parametrize(
    ("kernel", "default", "safe"),
    [
        ("integer_prefill_matrix", Variant(), Variant(attention_units=False)),
        ("integer_prefill_tensor", Variant(tensor=True), Variant()),
    ],
    ids=["matrix", "tensor"],
)
@pytest.mark.slow
def test_integer_attention_leaves_a_unit_on_which_it_is_wrong(kernel, default, safe):
    assert safe_variant(attention_check(miscompiled(kernel)), default) == safe


@pytest.mark.slow
def test_a_matrix_unit_that_is_wrong_only_in_attention_s_largest_sums_is_noticed():
    device = make_device(thorough=False, matrix_bits=20)  # A head of 128 needs 21.
    assert safe_variant(attention_check(device), Variant()) == Variant(attention_units=False)


def test_two_faults_are_both_avoided():
    device = miscompiled("attend_prefill", COUNT=8)
    device.units = device.units._replace(matrix_bits=22)
    found = safe_variant(small_check(device, QuantType.TERNARY), Variant())
    assert found == Variant(paired=False, prefill_queries=4)


def test_a_slow_first_run_reports_its_progress(install, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count(step=0.5).__next__))
    install(make_device(thorough=False))
    bonsai_mlx.load("demo")
    lines = re.findall(r"Checked (\d+) of (\d+) kernels", caplog.text)
    done, (total,) = [int(line[0]) for line in lines], {int(line[1]) for line in lines}
    assert done == list(range(4, total + 1, 4)) and total > 16


@pytest.fixture
def on_a_mac(monkeypatch):
    entry = registry.GpuEntry("metal", registry.BACKENDS["metal"].open)
    monkeypatch.setitem(registry.BACKENDS, "metal", entry)
    monkeypatch.setattr(registry.machine, "is_apple_silicon", lambda: True)


def test_a_mac_whose_gpu_is_out_of_reach_uses_the_cpu(on_a_mac, monkeypatch, caplog, folder):
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    assert_falls_back(caplog, "may use no GPU")
    assert bonsai_mlx.load(folder("dense")).backend.startswith("cpu")


def test_macos_13_uses_the_cpu(on_a_mac, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    monkeypatch.setattr("platform.mac_ver", lambda: ("13.6.1", ("", "", ""), "arm64"))
    assert_falls_back(caplog, "need macOS 14")


@pytest.mark.parametrize(
    "qtype", [QuantType.BINARY, QuantType.TERNARY], ids=lambda qtype: qtype.label
)
def test_a_matrix_unit_that_is_only_a_little_inexact_loses_the_pairs(qtype):
    bits = 23 if qtype is QuantType.BINARY else 22  # One fewer than the largest sums need.
    check = small_check(make_device(thorough=False, matrix_bits=bits), qtype)
    assert safe_variant(check, Variant()) == Variant(paired=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"matrix_bits": 11},
        {"edit": lambda text: text.replace("lane / 2 % 4;", "(lane / 2 + 1) % 4;")},
    ],
    ids=["sums in half", "another lane layout"],
)
def test_a_failed_matrix_unit_sends_prefill_through_gemv(install, caplog, demo, settings):
    install(make_device(thorough=False, **settings))
    model = bonsai_mlx.load("demo")
    assert model.backend == "metal" and "matrix unit" in caplog.text
    assert (model.logits(token_ids(20)) == demo.logits(token_ids(20))).all()


def test_one_bad_moment_costs_no_variant(install):
    failures = [RuntimeError("[METAL] Command buffer execution failed")]

    def fail_once(text):
        if "bonsai_gemm" in text and failures:
            raise failures.pop()
        return text

    install(make_device(edit=fail_once, thorough=False))
    assert load_engine("demo").network.backend.variant == Variant() and not failures


def test_the_outcome_is_cached_for_one_chip_and_one_model(install, caplog, folder, tmp_path):
    def examined(*source, **options):
        caplog.clear()
        assert bonsai_mlx.load(*source, **options).backend == "metal"
        return "Checking" in caplog.text

    caplog.set_level("INFO")
    device = install(make_device(thorough=False))
    assert examined("demo") and not examined("demo")
    (file,) = tmp_path.iterdir()
    for damage in ("{", "[]", json.dumps(json.loads(file.read_text()) | {"gemv_rows": 7})):
        file.write_text(damage)
        assert examined("demo")
    assert examined("demo", kv="q8") and examined(folder())
    device.name = "Another chip"
    assert examined("demo")


@pytest.mark.parametrize(
    ("family", "kv", "tensor"),
    [("ternary", "auto", False), ("dense", "q4", False), ("ternary", "auto", True)],
)
@pytest.mark.slow
def test_no_step_uses_a_kernel_that_the_self_check_has_not_seen(
    install, folder, family, kv, tensor
):
    seen = set()
    install(make_device(edit=lambda text: seen.add(text) or text, thorough=False, tensor=tensor))
    network = load_engine(folder(family), kv=kv).network
    checked = set(seen)
    for precision in LoadSettings(kv=kv).precisions:
        for size in (*range(1, 11), 16, 17, 33, 64):
            network.run([Span(0, size, size % 3 and size, (0,), precision)], token_ids(size))
        network.run([Span(0, 1, 1, (n,), precision) for n in range(12)], token_ids(12))
    assert seen == checked


def test_rosetta_is_noticed(monkeypatch, caplog):
    monkeypatch.setattr(machine, "sysctl", {"hw.optional.arm64": "1"}.get)
    bonsai_mlx.load("demo")
    assert "Rosetta" in caplog.text and "arm64 Python" in caplog.text


def test_the_script_for_apple_s_compiler_reaches_every_kernel():
    kernels = {path.stem for path in KERNELS.glob("*.metal")}
    assert set(generated_sources(tensor=True).values()) == {f"bonsai_{name}" for name in kernels}
