"""NVIDIA's own compiler takes every kernel. It needs no card."""

import re
import sys
from dataclasses import replace
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement

from bonsai_mlx import BackendError
from bonsai_mlx.backends.gpu import source
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.gpu.geometry import Epilogue, HadamardMode, make_call
from bonsai_mlx.backends.gpu.tuning.choices import variants_to_check
from bonsai_mlx.backends.gpu.tuning.kernel_trace import (
    TracedAttention,
    TracedDeltaNet,
    TracedEmbedding,
    TracedFullAttention,
    TracedHadamard,
    TracedLayerNorm,
    TracedLinear,
    TracedNorm,
    TracedProduct,
)
from bonsai_mlx.backends.gpu.tuning.report import tower_check
from bonsai_mlx.backends.gpu.tuning.selfcheck import SelfCheck
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.metal import KERNELS
from bonsai_mlx.models.published_shapes import HADAMARD_BLOCKS, HYBRID_SHAPES, SHAPES

if sys.platform != "linux":
    pytest.skip("NVRTC needs Linux", allow_module_level=True)

from bonsai_mlx.backends.cuda import compiler
from bonsai_mlx.backends.cuda.device import CudaDevice

OTHERS = [
    make_call(name, (), 256, [], **constants).instance
    for name, constants in {
        "take": {"THREADS": 256},
        "scatter": {"THREADS": 256},
        "copy": {"THREADS": 256, "EACH": 8},
        "sweep": {"EACH": 64},
        "probe": {"COUNT": 4096},
        "features": {"MATRIX": 1},
    }.items()
]


def instances(size, qtype, variants):
    c = SHAPES[size]
    ops = [
        TracedEmbedding(qtype, c.hidden),
        TracedNorm(c.hidden, c.norm_epsilon, qtype),
        TracedAttention(
            AttentionSpec(c.heads, c.kv_heads, c.head_dim, 0, c.norm_epsilon), True, qtype
        ),
        TracedProduct(qtype, c.hidden, Epilogue.PLAIN),
        TracedProduct(qtype, c.heads * c.head_dim, Epilogue.RESIDUAL),
        TracedProduct(qtype, c.hidden, Epilogue.SWIGLU, qtype),
        TracedProduct(qtype, c.feed_forward, Epilogue.RESIDUAL),
    ]
    check = SelfCheck(None, ops, Precision)
    return [instance for variant in variants for instance in check.instances(variant)]


def hybrid_instances(size, variants, precisions):
    """What a hybrid adds. The rotated ones' producers write floats."""
    c, block, qtype = HYBRID_SHAPES[size], HADAMARD_BLOCKS.get(size), QuantType.TERNARY
    feeds, epsilon = QuantType.F32 if block else qtype, c.norm_epsilon
    spec = AttentionSpec(c.heads, c.kv_heads, c.head_dim, 0, epsilon, c.non_rope_dims, gated=True)
    ops = [
        TracedAttention(spec, True, feeds),
        TracedDeltaNet(DeltaSpec(16, c.value_heads, 0, epsilon), feeds),
    ]
    if block:
        ops += [TracedHadamard(c.hidden, block, mode, epsilon, qtype) for mode in HadamardMode]
    check = SelfCheck(None, ops, precisions)
    return [instance for variant in variants for instance in check.instances(variant)]


def text_of(instance):
    return compiler.translate(source.read((*compiler.FOLDERS, KERNELS), instance.kernel), instance)


def spills(nvrtc, instance):
    log = nvrtc.compile(text_of(instance)).log
    assert "warning" not in log
    return sum(map(int, re.search(r"(\d+) bytes stack frame, (\d+) bytes spill", log).groups()))


@pytest.mark.parametrize("chip", [75, 80, 89, 90, 120])
@pytest.mark.slow
def test_every_instance_compiles_without_spills(chip):
    """Only sm_89 gets every variant and quant type, which takes minutes. Others get defaults."""
    default = CudaDevice.default
    variants = [*variants_to_check(default), replace(default, attention_units=False)]
    wanted = list(OTHERS)
    for qtype in QuantType:
        if chip == 89:
            wanted += instances("1.7b", qtype, variants if qtype.low_bit else [default])
        if qtype.low_bit:
            wanted += instances("8b", qtype, [default])
    nvrtc = compiler.Nvrtc(chip)
    assert [instance for instance in dict.fromkeys(wanted) if spills(nvrtc, instance)] == []


@pytest.mark.parametrize(("size", "chip"), [("2-9b", 89), ("2-27b", 120), ("27b", 75)])
@pytest.mark.slow
def test_the_hybrids_instances_compile_without_spills(size, chip):
    default, nvrtc = CudaDevice.default, compiler.Nvrtc(chip)
    variants = [default, replace(default, heads_together=4)]
    wanted = hybrid_instances(
        size, variants, Precision if size == "2-9b" else [Precision.F16, Precision.Q8]
    )
    assert [instance for instance in dict.fromkeys(wanted) if spills(nvrtc, instance)] == []


@pytest.mark.parametrize("chip", [75, 89, 120])
@pytest.mark.slow
def test_the_towers_instances_compile_without_spills(chip):
    """Those of the 27B's tower, attention at the sizes with most registers, and `doctor`'s."""
    ops = [TracedFullAttention(16, size) for size in (72, 80, 128)]
    ops += [TracedLinear(QuantType.F32, 768, 1024), TracedLinear(QuantType.BF16, 4320, 1024)]
    ops.append(TracedLayerNorm(1152, 1e-6, ActivationFormat.BYTES))
    wanted, nvrtc = SelfCheck(None, ops, ()).instances(CudaDevice.default), compiler.Nvrtc(chip)
    if chip == 89:
        wanted += tower_check(None).instances(CudaDevice.default)
    assert [instance for instance in wanted if spills(nvrtc, instance)] == []


def test_the_mac_s_matrix_kernels_compile_and_an_array_in_memory_would_be_noticed():
    nvrtc, macs = (
        compiler.Nvrtc(90),
        {i.kernel: i for i in instances("4b", QuantType.BINARY, [Variant()])},
    )
    assert spills(nvrtc, macs["gemv"]) == spills(nvrtc, macs["gemm"]) == 0
    rolled = text_of(macs["norm"]).replace("\nUNROLL", "\nNO_UNROLL")
    assert " 0 bytes stack frame" not in nvrtc.compile(rolled).log


def test_cubins_are_cached_by_source_and_chip_and_a_damaged_one_is_rebuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("BONSAI_CACHE", str(tmp_path))
    nvrtc, text, compiled = compiler.Nvrtc(89), text_of(OTHERS[0]), []
    real = compiler.Nvrtc.compile
    monkeypatch.setattr(compiler.Nvrtc, "compile", lambda *a: compiled.append(1) or real(*a))
    cubin = nvrtc.cubin(text)
    assert cubin.startswith(b"\x7fELF") and (nvrtc.cubin(text), len(compiled)) == (cubin, 1)
    (file,) = (tmp_path / "cubins").iterdir()
    whole = file.read_bytes()
    for damaged in (b"", whole[:-1], whole[:99] + bytes([whole[99] ^ 1]) + whole[100:]):
        file.write_bytes(damaged)
        assert nvrtc.cubin(text) == cubin and file.read_bytes() == whole
    assert len({cubin, compiler.Nvrtc(80).cubin(text), nvrtc.cubin(text_of(OTHERS[1]))}) == 3


def test_a_failed_compile_and_an_unknown_chip_are_clear_errors():
    with pytest.raises(BackendError, match=r'NVRTC failed: .*"nonsense" is undefined'):
        compiler.Nvrtc(90).compile("void f() { nonsense(); }")
    with pytest.raises(
        BackendError, match=r"does not know this card's sm_990.*pip install"
    ) as error:
        compiler.Nvrtc(990)
    wanted = Requirement(str(error.value).split("'")[-2])
    assert version(wanted.name) not in wanted.specifier
