"""CUDA gives the CPU's bits: on a card if there is one, and otherwise through a stand-in driver."""

import gc
import json
import sys
from dataclasses import replace

import pytest

import bonsai_mlx
from bonsai_mlx import BackendError, registry
from bonsai_mlx.backends.gpu.tuning.choices import variants_to_check
from bonsai_mlx.backends.gpu.tuning.fallback import safe_variant
from bonsai_mlx.backends.gpu.tuning.kernel_trace import TracedAttention
from bonsai_mlx.backends.gpu.tuning.report import small_check
from bonsai_mlx.backends.gpu.tuning.selfcheck import SelfCheck
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.selfcheck import ATTENTION
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.diagnostics.benchmark import Benchmark
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.opening import open_checkpoint
from bonsai_mlx.models.loading.synthetic import random_checkpoint
from bonsai_mlx.models.published_shapes import HYBRID_SHAPES, SHAPES
from scripts import check_card
from tests import checkpoints, scenarios
from tests.gpus import EMULATED, emulated_command, gpu_backend
from tests.helpers import (
    assert_same_bits,
    backend_of,
    create_backend,
    engine_of,
    run,
    token_ids,
)

REAL = registry.BACKENDS["cuda"].expected()
pytestmark = pytest.mark.skipif(not (REAL or EMULATED), reason="needs a card, or x86-64 Linux")
needs_stand_in = pytest.mark.skipif(REAL, reason="needs a machine without NVIDIA's driver")
LOW_BIT = pytest.mark.parametrize(
    "qtype", [QuantType.BINARY, QuantType.TERNARY], ids=lambda qtype: qtype.label
)
SMALL = replace(SHAPES["1.7b"], layers=2, hidden=288, feed_forward=544, vocabulary=333, heads=8)


@pytest.fixture(autouse=True)
def driver(monkeypatch, tmp_path):
    """Any call that breaks the driver's rules fails the test, even if the product let it pass."""
    if REAL:
        yield None
        return
    from tests.emulator.driver import EmulatedCard, install

    monkeypatch.setenv("BONSAI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(registry.BACKENDS, "cuda", registry.GpuEntry("cuda", EmulatedCard))
    yield install()
    gc.collect()
    complaints = install().complaints
    install().reset()
    assert complaints == []


def card():
    return registry.usable("cuda").device


def cuda(model, **changes):
    return gpu_backend(model.config, card(), replace(card().default, **changes))


def assert_like_cpu(model, steps=scenarios.STEPS, precision=Precision.F16, **changes):
    expected = scenarios.play(model, create_backend("cpu", model), steps, precision)
    assert_same_bits(scenarios.play(model, cuda(model, **changes), steps, precision), expected)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((name, Precision.F16) for name in ("1-bit", "ternary", "q8_0", "q4_0")),
        ("1-bit", Precision.Q4),
        ("llama", Precision.Q8),
    ],
)
@pytest.mark.parametrize("chip", [90, pytest.param(75, marks=pytest.mark.slow)])
def test_cuda_matches_the_reference(name, precision, chip, driver, root, ran):
    if driver:  # The older chip also runs its threads backwards, which would show a race.
        driver.chip, driver.backwards = chip, chip == 75
    model = scenarios.checkpoint(name, root)
    found = scenarios.play(model, cuda(model), precision=precision)
    assert_same_bits(found, scenarios.expected(name, root, precision))
    ran("cuda" if REAL else "cuda (emulated)")


@pytest.mark.parametrize(
    "qtype", [QuantType.F16, QuantType.BF16, QuantType.F32], ids=lambda qtype: qtype.label
)
@pytest.mark.slow
def test_dense_weights_match_the_cpu(qtype):
    assert_like_cpu(random_checkpoint("", SMALL, qtype), [[(0, 11, 11)], [(0, 1, 1), (1, 2, 1)]])


@LOW_BIT
@pytest.mark.parametrize("size", ["1.7b", "8b"])
@pytest.mark.slow
def test_a_layer_of_the_published_widths_matches_the_cpu(qtype, size):
    model = random_checkpoint(size, replace(SHAPES[size], layers=1, vocabulary=333), qtype)
    prompt = 50 if size == "1.7b" else 9
    assert_like_cpu(model, [[(0, prompt, prompt)], [(0, 1, 1), (1, 2, 2)], [(1, 1, 1)]])


@pytest.mark.parametrize("gain", [1e-22, 1e-6, 1e6])
def test_extreme_activations_match_the_cpu(tmp_path, gain):
    model = open_checkpoint(checkpoints.write_extreme(tmp_path, gain))
    assert_like_cpu(model, [[(0, 66, 66)], [(0, 1, 1)]])


@LOW_BIT
@pytest.mark.slow
def test_each_choice_and_the_other_gpus_matrix_kernels_pass_the_self_check(qtype):
    check, default = small_check(card(), qtype), card().default
    variants = [Variant(), replace(default, mma=False), *variants_to_check(default)]
    assert {check.first_fault(variant) for variant in variants} == {None}


@needs_stand_in
@pytest.mark.parametrize("unsigned", ["ptx::mma<UNSIGNED>", "dot4<UNSIGNED>"])
@pytest.mark.slow
def test_int8_instructions_that_take_attention_s_weights_as_signed_are_left_out(unsigned):
    from tests.emulator.driver import EmulatedCard

    device = EmulatedCard(
        lambda text: text.replace(unsigned, unsigned.replace("UNSIGNED", "false"))
    )
    check = SelfCheck(device, [TracedAttention(ATTENTION, True, QuantType.F32)], [Precision.Q8])
    assert safe_variant(check, device.default) == replace(device.default, attention_units=False)


def test_batches_drafts_and_reused_prefixes_give_the_cpu_s_replies(demo):
    options = {"temperature": 0, "fingerprint": True, "max_tokens": 12}
    prompts = ["Tell me a story.", "What is 2 + 2?", "Hi"]
    expected = [demo.generate(prompt, **options).logits_sha256 for prompt in prompts]
    model = bonsai_mlx.load("demo", draft="demo")
    assert [reply.logits_sha256 for reply in model.generate_many(prompts, **options)] == expected
    again = model.generate(prompts[0], **options)
    assert (again.backend, again.logits_sha256) == ("cuda", expected[0]) and again.cached_tokens


@pytest.mark.slow
def test_the_commands_run_on_it(demo):
    def command(*arguments):
        return json.loads(
            run(*arguments, "--json").stdout if REAL else emulated_command(*arguments, "--json")
        )

    reply = command("generate", "-m", "demo", "What is 2 + 2?", "--temp", 0, "--backend", "cuda")
    expected = demo.generate("What is 2 + 2?", temperature=0, fingerprint=True)
    assert (reply["backend"], reply["logits_sha256"]) == ("cuda", expected.logits_sha256)
    assert "cuda" in command("verify", "-m", "demo", "-n", 2)["logits_sha256"]
    sizes = ["-p", 2, "-n", 2, "-r", 1]
    (result,) = command("benchmark", "-m", "demo", "--backend", "cuda", *sizes)["results"]
    assert result["backend"] == "cuda" and result["bandwidth_share"] > 0


@pytest.mark.slow
def test_the_script_for_a_card_compares_files_that_it_writes(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(check_card, "FILES", tmp_path)
    monkeypatch.setattr(check_card, "MODELS", check_card.MODELS[:2] + check_card.MODELS[-2:-1])
    tiny = replace(SMALL, layers=1, hidden=128, feed_forward=128, vocabulary=1000)
    monkeypatch.setitem(SHAPES, "1.7b", tiny)
    narrow = {"hidden": 512, "feed_forward": 512, "heads": 2, "kv_heads": 1, "key_heads": 1}
    layers = {"layers": 2, "recurrent": (True, False), "value_heads": 4, "vocabulary": 1000}
    monkeypatch.setitem(HYBRID_SHAPES, "2-2b", replace(HYBRID_SHAPES["2-2b"], **narrow, **layers))
    check_card.main(["--within", "hashes", "", "cuda"])
    assert capsys.readouterr().out.count("the same logits") == 3
    assert sum(seconds for _, seconds in check_card.STAGES.values()) < 600


@pytest.mark.slow
def test_the_script_for_a_card_compares_and_times_a_tower(monkeypatch, capsys):
    monkeypatch.setattr(check_card, "TOWERS", {"small": (2, 96, 80, 4, 64)})
    monkeypatch.setattr(check_card, "TOWER_SIDES", (2,))
    check_card.main(["--within", "towers", "", "cuda"])
    said = capsys.readouterr().out
    assert "the same rows" in said and "4 tokens: " in said


@needs_stand_in
def test_decode_is_one_graph_launch_a_token(driver):
    model = bonsai_mlx.load("demo", draft="off")
    stream = model.stream("Tell me a story.", max_tokens=20, ignore_eos=True)
    for _ in range(4):
        next(stream)
    driver.calls.clear()
    list(stream)
    assert driver.calls["cuGraphLaunch"] >= 10
    assert driver.calls["cuLaunchKernel"] == driver.calls["cuGraphCreate"] == 0


@needs_stand_in
def test_a_model_s_memory_is_the_card_s_and_goes_back_to_it(driver):
    gc.collect()
    before, config = driver.used, open_checkpoint("demo").config
    driver.capacity = (
        before + 2**30 + open_checkpoint("demo").loaded_size() + 5 * config.state.page_bytes()
    )
    model = bonsai_mlx.load("demo")
    assert (model.backend, model.context) == ("cuda", 5 * 64)
    bench = Benchmark(engine_of(model), repeats=1)
    bench.decode(2)
    assert before < bench.peak_memory() < before + 2**24
    del model, bench
    gc.collect()
    assert driver.used == before


@needs_stand_in
def test_a_gpu_that_shares_the_host_s_memory_has_its_budget_and_waits_for_each_upload(driver):
    driver.integrated, driver.capacity = True, driver.used + 2**29  # The page cache has the rest.
    model = bonsai_mlx.load("demo")
    assert (model.backend, model.context) == ("cuda", open_checkpoint("demo").config.context)
    assert driver.calls["cuStreamSynchronize"] >= driver.calls["cuMemcpyHtoDAsync"] > 0


def fails_with(name, status):
    return lambda driver: driver.failure.update({name: status})


@needs_stand_in
@pytest.mark.parametrize(
    ("spoil", "remedy"),
    [
        (lambda driver: setattr(driver, "version", 12040), "CUDA 12.4.* 580 or later"),
        (lambda driver: setattr(driver, "chip", 61), "sm_61.* sm_75"),
        (lambda driver: setattr(driver, "capacity", 2**30), "GPU can spare.* smaller model"),
        (fails_with("cuInit", 100), "no card.*nvidia-smi"),
        (fails_with("cuInit", 803), "Restart"),
        (fails_with("cuMemAllocAsync", 2), "memory is full.*--context"),
        (fails_with("cuStreamSynchronize", 700), "ILLEGAL_ADDRESS"),
        (fails_with("cuModuleLoadData", 209), "NO_BINARY_FOR_GPU"),
    ],
)
def test_each_trouble_ends_on_the_cpu_or_in_an_error_with_its_remedy(
    driver, monkeypatch, caplog, spoil, remedy
):
    monkeypatch.setattr("tests.emulator.driver.EmulatedCard.virtual", False)
    spoil(driver)
    assert bonsai_mlx.load("demo").backend.startswith("cpu")
    assert [r.getMessage()[:26] for r in caplog.records if r.levelname == "WARNING"] == [
        "Using cpu instead of cuda."
    ]
    with pytest.raises(BackendError, match=remedy):
        bonsai_mlx.load("demo", backend="cuda")


@needs_stand_in
def test_without_a_driver_or_the_extra_the_flag_names_the_remedy(monkeypatch):
    done = run("generate", "-m", "demo", "Hi", "--backend", "cuda")
    assert done.returncode == 1 and "No NVIDIA driver" in done.stderr and "580" in done.stderr
    monkeypatch.setitem(sys.modules, "bonsai_mlx.backends.cuda.device", None)
    with pytest.raises(BackendError, match=r"the extra `cuda`.*pip install 'cuda-bindings"):
        registry._open_cuda()


@needs_stand_in
def test_a_failed_graph_falls_back_to_plain_launches(driver, demo):
    driver.failure["cuGraphInstantiateWithFlags"] = 801
    model = bonsai_mlx.load("demo")
    assert model.backend == "cuda" and not backend_of(model).variant.replay
    assert_same_bits(model.logits(token_ids(3)), demo.logits(token_ids(3)))


@needs_stand_in
@pytest.mark.parametrize(
    ("old", "new", "kernel", "complaint"),
    [
        ("ptx::finish_copies();", "", "mma", "trapped"),
        (
            "ptx::finish_copies();\nthreadgroup_barrier(mem_flags::mem_threadgroup);",
            "ptx::finish_copies();",
            "mma",
            "",
        ),
        ("a[m][2 * k + 1] = ", "a[m][(2 * k + 3) % 4] = ", "mma", ""),
        ("word, 6 - n)", "word, 5 - n)", "dp4a", ""),
        ("gain[mine]", "gain[mine + 4]", "norm", "overran"),
        ("__launch_bounds__(128,", "__launch_bounds__(64,", "norm", "impossible block"),
    ],
)
def test_a_planted_fault_is_caught(driver, old, new, kernel, complaint):
    from tests.emulator.driver import EmulatedCard

    device = EmulatedCard(lambda source: source.replace(old, new))
    assert small_check(device, QuantType.TERNARY).first_fault(device.default).kernel == kernel
    assert complaint in "".join(driver.complaints)
    driver.complaints.clear()
