"""AMD's compiler in Mesa, RADV, builds the hot kernels well. It needs no card for that."""

import re
import sys
from pathlib import Path

import pytest

from bonsai_mlx.backends.gpu import geometry, source
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.gpu.geometry import Epilogue
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.metal import KERNELS
from tests import mesa
from tests.backends.vulkan.devices import VulkanDevice, compiler, driver, in_new_process

BACKPORTS = mesa.PREFIX / "backports/usr"  # On Debian 12. See scripts/mesa.
DRIVERS = (BACKPORTS if BACKPORTS.exists() else Path("/usr")) / "share/vulkan/icd.d"
RADV = next(DRIVERS.glob("radeon_icd*.json"), DRIVERS / "radeon_icd.json")


def hot_calls():
    """The products and attention of the 8B, and what the 27B and its vision tower add."""
    variant, fmt = VulkanDevice.default, ActivationFormat.BYTES_FOR_BITS
    for qtype in (QuantType.BINARY, QuantType.TERNARY, QuantType.INT8, QuantType.F16):
        for tokens in (1, 8, 256):
            tiling = geometry.tiling(variant, qtype, tokens)
            yield geometry.product(tiling, qtype, 64, 4096, tokens, Epilogue.SWIGLU, fmt)
    for spec in (AttentionSpec(32, 8, 128, 0, 1e-6), AttentionSpec(24, 4, 256, 0, 1e-6, 192, True)):
        for precision in (Precision.F16, Precision.Q8):
            yield geometry.attend_pages(variant, spec, precision, 1, 8)
            yield geometry.attend_prefill(variant, spec, precision, 256, 8, fmt)
    yield geometry.delta_net(DeltaSpec(16, 48, 0, 1e-6), 1, ActivationFormat.FLOATS)
    yield geometry.attend_full(variant, 16, 72, 512)


def build_hot_kernels():
    from bonsai_mlx.backends.vulkan.pipelines import Pipelines

    gpu = driver.find_gpu()
    assert gpu.lanes == 32 and gpu.sets_lanes
    pipelines = Pipelines(gpu, driver.open_device(gpu)[0])
    for instance, *_ in hot_calls():
        text = source.read((*compiler.FOLDERS, KERNELS), instance.kernel)
        spirv = compiler.module(text, instance, compiler.Target(gpu.lanes, fused=True))
        mesa.assert_valid(spirv)
        print(f"\nKERNEL {instance}", file=sys.stderr, flush=True)
        pipelines.create(spirv)


@pytest.mark.parametrize("family", ["navi21", "navi31"], ids=["RDNA 2", "RDNA 3"])
@pytest.mark.slow
def test_the_hot_kernels_have_fused_and_int8_instructions_and_no_spills(family):
    mesa.need(RADV, "mesa-vulkan-drivers")
    variables = {
        "VK_DRIVER_FILES": str(RADV),
        "LD_LIBRARY_PATH": str(BACKPORTS / "lib/x86_64-linux-gnu"),
        "RADV_FORCE_FAMILY": family,
        "RADV_DEBUG": "shaders,shaderstats,nocache",
    }
    _, *reports = in_new_process(build_hot_kernels, variables=variables).stderr.split("\nKERNEL ")
    assert len(reports) == len(list(hot_calls()))
    for report in reports:
        name = report.partition("\n")[0]
        counts = re.findall(r"(?:Spilled VGPRs|Scratch size): (\d+)", report)
        assert counts == ["0", "0"], name
        assert re.search(r"v_fmac?_f32", report), name
        assert not re.search(r"v_ma[cd]\w*_f32", report), name  # These round twice.
        assert ("dp4a" in name) == bool(re.search(r"v_dot4|sudot", report)), name
