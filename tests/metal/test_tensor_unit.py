"""The kernel for an M5's tensor unit: where it is built, its bits, and what replaces it."""

import json
import platform
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx.backends.gpu import geometry
from bonsai_mlx.backends.gpu.geometry import Epilogue
from bonsai_mlx.backends.gpu.ops import multiply
from bonsai_mlx.backends.gpu.tuning.report import small_check
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.gpu.weights import upload
from bonsai_mlx.backends.step import Span
from bonsai_mlx.formats.matrix import Matrix, QuantType
from bonsai_mlx.metal import KERNELS
from bonsai_mlx.metal.device import MetalDevice
from bonsai_mlx.models.loading.synthetic import random_checkpoint
from bonsai_mlx.models.published_shapes import HYBRID_SHAPES, SHAPES
from tests import scenarios
from tests.emulator.compiler import FUSING
from tests.gpus import gpu_backend, make_device, needs_emulator, needs_tensor_unit
from tests.helpers import (
    assert_same_bits,
    backend_of,
    create_backend,
    engine_of,
    token_ids,
)

TENSOR = Variant(tensor=True)
WIDE = replace(TENSOR, tensor_tile_tokens=64)
PACKED = pytest.mark.parametrize(
    "qtype", [qtype for qtype in QuantType if not qtype.dense], ids=lambda qtype: qtype.label
)


@pytest.mark.parametrize(
    ("architecture", "darwin", "has_it"),
    [
        ("applegpu_g17g", "25.2.0", True),  # An M5, on macOS 26.2.
        ("applegpu_g17s", "25.10.0", True),
        ("applegpu_g18p", "27.0.0", True),
        ("applegpu_g17s", "25.1.0", False),
        ("applegpu_g16s", "25.4.0", False),  # An M4 Max.
        ("applegpu_g17p", "25.4.0", False),  # An A18 Pro.
        ("air64_v27", "25.4.0", False),  # A virtual GPU.
    ],
)
def test_only_a_new_chip_on_a_new_system_has_the_unit(monkeypatch, architecture, darwin, has_it):
    monkeypatch.setattr(mx, "device_info", lambda: {"architecture": architecture})
    monkeypatch.setattr(platform, "release", lambda: darwin)
    assert MetalDevice(KERNELS).default == Variant(tensor=has_it)


@needs_tensor_unit
@pytest.mark.parametrize("name", [*scenarios.LOW_BIT, "q8_0", "q4_0", "rotated hybrid"])
@pytest.mark.slow
def test_the_tensor_kernel_matches_the_reference(name, root, ran):
    model = scenarios.checkpoint(name, root)
    backend = gpu_backend(model.config, make_device(), TENSOR)
    assert_same_bits(scenarios.play(model, backend), scenarios.expected(name, root))
    ran("metal's tensor unit (emulated)" if backend.device.virtual else "metal's tensor unit")


@needs_emulator
@PACKED
@pytest.mark.parametrize("settings", [{}, {"flags": FUSING, "thorough": False}], ids=["", "fused"])
@pytest.mark.slow
def test_every_tile_passes_the_self_check(qtype, settings):
    assert small_check(make_device(**settings), qtype).first_fault(WIDE) is None


@needs_tensor_unit
@PACKED
@pytest.mark.parametrize("columns", [17408, 9728])
def test_saturated_groups_sum_exactly_across_the_widest_matrices(qtype, columns):
    """Each group's sum is at its limit, and each run's scale is its own power of two."""
    rng, device = np.random.default_rng(0), make_device(thorough=False)
    top = 1 if qtype.low_bit else 2 ** (qtype.bits - 1) - 1
    ends = rng.choice([top, -1 if qtype.low_bit else -1 - top], (40, columns // 32))
    weights = ends.repeat(32, axis=1).astype(np.int8)
    scales = 2.0 ** rng.integers(-2, 1, (40, columns // 256))
    x = 127 * rng.choice(np.float32([-1, 1]), (18, columns // 32)).repeat(32, axis=1)
    matrix = Matrix.pack(qtype, weights, scales.repeat(256 // qtype.group, 1).astype(np.float16))

    tiling = geometry.tiling(TENSOR, qtype, len(x))
    with device.lock, device.session():
        groups = device.upload(tiling.input_format.encode(x))
        found = device.read(
            multiply(device, tiling, groups, upload(device, matrix), Epilogue.PLAIN)
        )

    runs = np.einsum(
        "trc,nrc->rtn", x.reshape(18, -1, 256), weights.reshape(40, -1, 256), dtype=float
    )
    expected = np.zeros((18, 40), np.float32)
    for run, scale in zip(runs, scales.T, strict=True):  # Only this sum rounds.
        expected += (run * scale).astype(np.float32)
    assert tiling.kernel == "tensor_gemm"
    assert_same_bits(found, expected)


@needs_tensor_unit
@pytest.mark.parametrize(
    ("size", "qtype", "variant", "prompt"),
    [
        ("1.7b", QuantType.BINARY, WIDE, 50),
        ("1.7b", QuantType.TERNARY, TENSOR, 20),
        ("1.7b", QuantType.INT4, TENSOR, 9),
        ("1.7b", QuantType.INT8, TENSOR, 9),
        ("4b", QuantType.TERNARY, TENSOR, 9),
        ("8b", QuantType.BINARY, TENSOR, 9),
        ("2-27b", QuantType.TERNARY, TENSOR, 9),
    ],
    ids=lambda value: getattr(value, "label", None),
)
@pytest.mark.slow
def test_a_layer_of_the_published_widths_matches_the_cpu(size, qtype, variant, prompt):
    config = replace((SHAPES | HYBRID_SHAPES)[size], layers=1, vocabulary=333)
    model = random_checkpoint(size, config, qtype, 1024 if size in HYBRID_SHAPES else None)
    steps = [[(0, prompt, prompt)], [(0, 4, 4), (1, 2, 2)]]
    backends = (
        gpu_backend(config, make_device(thorough=False), variant),
        create_backend("cpu", model),
    )
    assert_same_bits(*(scenarios.play(model, backend, steps) for backend in backends))


def products(model, spans):
    """The kernels that multiply in a step."""
    network = engine_of(model).network
    network.backend.device.counts.clear()
    network.run(spans, [0] * sum(span.stop - span.start for span in spans))
    return {launch.kernel for launch in network.backend.device.counts if "gem" in launch.kernel}


@needs_emulator
def test_the_tensor_kernel_serves_prefill_batches_and_drafts_but_not_a_single_token(install):
    install(make_device(tensor=True, thorough=False))
    model = bonsai_mlx.load("demo")
    prefill, draft = [Span(0, 40, 40, (0,))], [Span(40, 47, 7, (0,))]
    for spans in (prefill, draft, [Span(0, 1, 1, (n,)) for n in range(6)]):
        assert products(model, spans) == {"tensor_gemm"}
    assert products(model, [Span(0, 1, 1, (0,))]) == {"gemv"}


def with_wrong_lanes(text):
    """Spoil only the tensor unit's kernels. The matrix unit's share this line."""
    if "MetalPerformancePrimitives" in text:
        return text.replace("((lane / 4) & 2) + lane % 2;", "lane % 4;")
    return text


def does_not_compile(text):
    if "MetalPerformancePrimitives" in text:
        raise RuntimeError("[metal::Device] Unable to build metal library\nerror: file not found")
    return text


@needs_emulator
@pytest.mark.parametrize(
    "fault",
    [
        {"tensor_lane_swap": 1},
        {"tensor_lane_swap": 16},
        {"edit": with_wrong_lanes},
        {"edit": does_not_compile},
    ],
    ids=["swapped columns", "swapped fragments", "our lanes are wrong", "a compile error"],
)
def test_gemm_takes_over_in_silence_if_the_tensor_kernel_fails(install, caplog, demo, fault):
    install(make_device(tensor=True, thorough=False, **fault))
    model = bonsai_mlx.load("demo", backend="metal")
    assert backend_of(model).variant == Variant() and not caplog.records
    assert_same_bits(model.logits(token_ids(20)), demo.logits(token_ids(20)))
    assert products(model, [Span(0, 20, 20, (0,))]) == {"gemm"}


@needs_emulator
def test_the_tensor_kernel_is_never_built_without_the_unit_whatever_was_cached(install, tmp_path):
    built = []
    install(make_device(edit=lambda text: built.append(text) or text, thorough=False))
    bonsai_mlx.load("demo")
    (file,) = tmp_path.iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tensor": True}))
    bonsai_mlx.load("demo").logits(token_ids(20))
    assert built and not any("MetalPerformancePrimitives" in text for text in built)
