"""The GPU's EncoderOps give the reference's bits, and are checked before their first use."""

from dataclasses import replace

import pytest

import bonsai_mlx
from bonsai_mlx import BackendError, registry
from bonsai_mlx.backends.gpu.tuning import fallback
from bonsai_mlx.backends.gpu.tuning.kernel_trace import TracedFullAttention
from bonsai_mlx.backends.gpu.tuning.selfcheck import SelfCheck
from bonsai_mlx.backends.reference import ReferenceEncoderOps
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.vision_config import VisionConfig
from tests import random_hybrid
from tests.emulator.compiler import FUSING
from tests.gpus import (
    DEFAULT,
    VARIANTS,
    gpu_backend,
    make_device,
    needs_emulator,
    needs_gpu,
    needs_tensor_unit,
)
from tests.helpers import assert_same_bits, token_ids
from tests.random_vision import CONFIG, encoded, random_pixels, random_tower

pytestmark = needs_gpu

SMALL = VisionConfig(1, width=96, feed_forward=80, heads=4, output=64, patch=8, table_side=6)


@pytest.fixture(autouse=True)
def empty_tuning_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BONSAI_CACHE", str(tmp_path))


@pytest.fixture
def no_fallback(monkeypatch):
    """Keep another kernel from standing in for the one under test."""
    monkeypatch.setattr(fallback, "fallbacks", lambda variant: ())


def encoder_ops(device, variant=DEFAULT):
    return gpu_backend(random_hybrid.CONFIG, device, variant).encoder_ops()


def assert_like_reference(ops, config=SMALL, qtype=QuantType.INT8, pixels=None):
    tensors = random_tower(config, qtype)
    pixels = random_pixels(1, 1) if pixels is None else pixels
    expected = encoded(ReferenceEncoderOps(), tensors, pixels, config)
    assert_same_bits(encoded(ops, tensors, pixels, config), expected)


def watched(edit=lambda text: text, **settings):
    """Return an emulator, and the list to which it adds each launch's call."""
    device, calls = make_device(thorough=False, edit=edit, **settings), []
    launch = device.launch
    device.launch = lambda call, inputs: calls.append(call) or launch(call, inputs)
    return device, calls


def test_a_tower_in_several_pieces_matches_the_reference(no_fallback):
    ops = encoder_ops(make_device(thorough=False))
    ops.rows = 36  # 72 patches fill two pieces, and end just past a page.
    assert_like_reference(ops, pixels=random_pixels(2, 3)[:48])


@pytest.mark.parametrize(
    ("qtype", "variant"),
    [
        (QuantType.INT8, DEFAULT),
        (QuantType.BF16, VARIANTS["plain"]),
        pytest.param(QuantType.INT8, replace(DEFAULT, tensor=True), marks=needs_tensor_unit),
    ],
    ids=["matrix unit", "dense", "tensor unit"],
)
@pytest.mark.slow
def test_a_tower_as_awkward_as_the_27b_s_matches_the_reference(qtype, variant, no_fallback):
    ops = encoder_ops(make_device(tensor=variant.tensor), variant)
    ops.rows = 33
    assert_like_reference(ops, replace(CONFIG, blocks=1), qtype, random_pixels(5, 7))


@pytest.mark.parametrize("size", [8, 64, 80, 88, 128])
@pytest.mark.slow
def test_attention_passes_its_check_at_any_head_size(size):
    assert not SelfCheck(make_device(), [TracedFullAttention(4, size)], ()).first_fault(DEFAULT)


@needs_emulator
@pytest.mark.slow
def test_a_compiler_that_fuses_anyway_changes_no_row(no_fallback):
    assert_like_reference(encoder_ops(make_device(thorough=False, flags=FUSING)))


@needs_emulator
@pytest.mark.slow
def test_each_instance_is_checked_before_its_first_launch_and_only_once(monkeypatch):
    (device, calls), checked = watched(), set()
    first_fault = SelfCheck.first_fault

    def noted(check, variant):
        assert {call.instance for call in calls} <= checked
        checked.update(check.instances(variant))
        return first_fault(check, variant)

    monkeypatch.setattr(SelfCheck, "first_fault", noted)
    assert_like_reference(encoder_ops(device))
    assert {call.instance for call in calls} == checked
    monkeypatch.delattr(SelfCheck, "first_fault")
    assert_like_reference(encoder_ops(device))


@needs_emulator
@pytest.mark.parametrize(
    ("fault", "kernel"),
    [
        ({"matrix_bits": 11}, "gemm"),
        ({"edit": lambda t: t.replace("GROUPS - 1)", "GROUPS)")}, "dense_gemm"),
    ],
)
@pytest.mark.slow
def test_gemv_takes_over_from_a_faulty_product(fault, kernel):
    device, calls = watched(**fault)
    assert_like_reference(encoder_ops(device))
    calls.clear()
    assert_like_reference(encoder_ops(device))
    kernels = {call.instance.kernel for call in calls}
    assert "gemv" in kernels and kernel not in kernels


@needs_emulator
@pytest.mark.parametrize(
    ("old", "new", "kernel"),
    [
        ("values[i] -= mean", "values[i] -= mean * 1.0000001f", "layer_norm"),
        ("0.127414796f", "0.12741481f", "activate"),
        (
            "(scores[0] + scores[4]) + (scores[2] +",
            "(scores[0] + scores[2]) + (scores[4] +",
            "attend_full",
        ),
    ],
)
@pytest.mark.slow
def test_a_fault_with_no_way_around_is_an_error_that_names_its_kernel(old, new, kernel):
    device, _ = watched(lambda text: text.replace(old, new))
    with pytest.raises(BackendError, match=f"{kernel} differs from the reference.*--backend cpu"):
        encoded(encoder_ops(device), random_tower(SMALL), random_pixels(1, 1), SMALL)


@needs_emulator
@pytest.mark.slow
def test_text_alone_launches_no_kernel_of_a_tower(monkeypatch):
    device, calls = watched()
    monkeypatch.setitem(registry.BACKENDS, "metal", registry.GpuEntry("metal", lambda: device))
    bonsai_mlx.load("demo", backend="metal").logits(token_ids(3))
    kernels = {call.instance.kernel for call in calls}
    assert "norm" in kernels and not kernels & {"layer_norm", "activate", "attend_full"}
