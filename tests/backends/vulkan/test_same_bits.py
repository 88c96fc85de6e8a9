"""Vulkan gives the CPU's bits, on Mesa's software driver."""

import json
from dataclasses import replace

import numpy as np
import pytest

from bonsai_mlx import registry
from bonsai_mlx.backends.gpu.geometry import Epilogue
from bonsai_mlx.backends.gpu.tuning import calibration, fallback
from bonsai_mlx.backends.gpu.tuning.kernel_trace import TracedEmbedding, TracedProduct
from bonsai_mlx.backends.gpu.tuning.probes import run_probes
from bonsai_mlx.backends.gpu.tuning.selfcheck import SelfCheck
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.reference import ReferenceEncoderOps
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.synthetic import random_checkpoint
from bonsai_mlx.models.published_shapes import SHAPES
from tests import mesa, scenarios
from tests.backends.vulkan.devices import CheckedDevice, backend_for, in_new_process, queue
from tests.engine import test_images
from tests.engine.test_images import start  # noqa: F401
from tests.helpers import assert_same_bits, create_backend, run
from tests.random_hybrid import random_hybrid
from tests.random_vision import CONFIG, encoded, random_pixels, random_tower

SMALL = replace(
    SHAPES["1.7b"],
    layers=2,
    hidden=384,
    feed_forward=384,
    vocabulary=333,
    heads=2,
    kv_heads=1,
    head_dim=64,
)
# Prefill that crosses a page, a batch, a draft of which some is rejected, and decode twice, so that
# a recording is replayed. The counts of tokens need few kernels, which are slow to compile here.
STEPS = [
    [(0, 61, 1, 0, 0)],
    [(0, 30, 30, 0, 0), (1, 2, 2, 0, 0)],
    [(0, 3, 3, 2, 1), (1, 1, 1, 0, 0)],
    [(0, 1, 1, 0, 0)],
    [(0, 1, 1, 0, 0)],
]


@pytest.fixture(scope="module")
def device():
    return CheckedDevice()


def compare_with_cpu(lanes, *names):
    device = CheckedDevice()
    assert device.target == (lanes, True)
    for name in names:
        if name in scenarios.HYBRIDS:
            model, steps = random_hybrid(**scenarios.HYBRIDS[name]), STEPS
        else:
            model = random_checkpoint(name, SMALL, QuantType[name])
            steps = [[span[:3] for span in step] for step in STEPS]
        for precision in Precision:
            backends = backend_for(model, device), create_backend("cpu", model)
            assert_same_bits(*(scenarios.play(model, each, steps, precision) for each in backends))


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize(
    "names", [("BINARY", "TERNARY", "INT8"), ("rotated hybrid",)], ids=["qwen3", "rotated hybrid"]
)
@pytest.mark.slow
def test_each_kv_precision_gives_the_cpu_s_logits_and_the_validation_layers_are_silent(
    names, lanes, ran
):
    variables = mesa.VALIDATION | {"LP_NATIVE_VECTOR_WIDTH": str(32 * lanes)}
    done = in_new_process(compare_with_cpu, lanes, *names, variables=variables)
    assert (done.stdout + done.stderr).strip() == ""  # Training a tokenizer prints blank lines.
    ran("vulkan (software driver)")


def write_without_barriers():
    device = CheckedDevice()
    queue.Commands.barrier = lambda *_: None
    device.read(device.upload(np.ones(4)))


@pytest.mark.slow
def test_the_validation_layers_would_report_a_missing_barrier():
    assert "HAZARD" in in_new_process(write_without_barriers, variables=mesa.VALIDATION).stdout


@pytest.mark.parametrize("fused", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_every_probe_passes_with_the_native_fma_and_with_ours(fused):
    device = CheckedDevice()
    device.target = device.target._replace(fused=fused)
    assert [name for name, ok in run_probes(device).items() if not ok] == []


@pytest.mark.parametrize(
    "qtype", [QuantType.INT4, QuantType.F16, QuantType.BF16, QuantType.F32], ids=lambda q: q.label
)
@pytest.mark.slow
def test_the_other_kinds_of_weight_pass_the_self_check(device, qtype):
    ops = [TracedEmbedding(qtype, 288), TracedProduct(qtype, 288, Epilogue.RESIDUAL)]
    assert not SelfCheck(device, ops, ()).first_fault(device.default)


@pytest.mark.slow
def test_the_widest_tiles_no_tiles_and_the_mac_s_gemv_pass_the_self_check(device):
    check = SelfCheck(device, [TracedProduct(QuantType.TERNARY, 384, Epilogue.PLAIN)], ())
    changes = [{"gemm_tokens": 64}, {"gemm": False}]
    variants = [*(replace(device.default, **each) for each in changes), Variant(gemm=False)]
    assert {check.first_fault(variant) for variant in variants} == {None}


@pytest.mark.parametrize("qtype", [QuantType.INT8, QuantType.F16], ids=lambda q: q.label)
@pytest.mark.slow
def test_a_vision_tower_matches_the_reference(device, qtype, monkeypatch):
    monkeypatch.setattr(fallback, "fallbacks", lambda variant: ())  # No kernel may be replaced.
    config, pixels = replace(CONFIG, blocks=1), random_pixels(5, 7)
    ops, tensors = backend_for(random_hybrid(), device).encoder_ops(), random_tower(config, qtype)
    ops.rows = 33  # Several pieces.
    found, expected = (
        encoded(each, tensors, pixels, config) for each in (ops, ReferenceEncoderOps())
    )
    assert_same_bits(found, expected)


@pytest.mark.slow
def test_a_prompt_with_an_image_and_mtp_drafts_gives_the_cpu_s_hash(start, device, monkeypatch):  # noqa: F811
    monkeypatch.setattr(calibration, "_check_and_tune", lambda *_: None)  # It compiles far more.
    monkeypatch.setitem(registry.BACKENDS, "vulkan", registry.VulkanEntry("vulkan", lambda: device))
    prompt = [*test_images.text(3), test_images.SMALL, 7]
    engines = [start(backend=name, draft="mtp") for name in ("vulkan", "cpu")]
    found, expected = (test_images.ask(each, prompt, max_tokens=3) for each in engines)
    assert (found.backend, found.logits_sha256) == ("vulkan", expected.logits_sha256)


@pytest.mark.slow
def test_the_commands_and_a_draft_model_run_on_it_and_give_the_cpu_s_hash(demo):
    def command(*arguments):
        done = run(*arguments, "-m", "demo", "--json", variables=mesa.VALIDATION)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    verified = command("verify", "--backend", "vulkan,cpu")
    assert verified["identical"] and "vulkan" in verified["logits_sha256"]
    flags = "--temp", 0, "--backend", "vulkan", "--draft", "demo"
    reply = command("generate", "What is 2 + 2?", *flags)
    expected = demo.generate("What is 2 + 2?", temperature=0, fingerprint=True)
    assert (reply["backend"], reply["logits_sha256"]) == ("vulkan", expected.logits_sha256)
    (result,) = command("benchmark", "--backend", "vulkan", "-p", 2, "-n", 2, "-r", 1)["results"]
    assert result["backend"] == "vulkan" and result["bandwidth_share"] > 0
