"""What `doctor` checks on a GPU: its rounding, then every variant and quant type."""

from collections.abc import Iterable, Iterator

from bonsai_mlx.backends.encoder import Activation
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.gpu.device import Device
from bonsai_mlx.backends.gpu.geometry import Epilogue, HadamardMode
from bonsai_mlx.backends.gpu.tuning.choices import variants_to_check
from bonsai_mlx.backends.gpu.tuning.fallback import safe_variant
from bonsai_mlx.backends.gpu.tuning.kernel_trace import (
    TracedActivation,
    TracedAttention,
    TracedDeltaNet,
    TracedEmbedding,
    TracedFullAttention,
    TracedHadamard,
    TracedLayerNorm,
    TracedLinear,
    TracedNorm,
    TracedOp,
    TracedProduct,
)
from bonsai_mlx.backends.gpu.tuning.probes import ADVISORY, run_probes
from bonsai_mlx.backends.gpu.tuning.selfcheck import SelfCheck
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec
from bonsai_mlx.backends.selfcheck import ATTENTION, WIDTH, Check
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.matrix import QuantType


def small_check(device: Device, qtype: QuantType) -> SelfCheck:
    """The self-check for a narrow model whose weights all have one quant type."""
    ops = (
        TracedEmbedding(qtype, WIDTH),
        TracedNorm(WIDTH, ATTENTION.epsilon, qtype),
        TracedProduct(qtype, WIDTH, Epilogue.RESIDUAL),
        TracedAttention(ATTENTION, True, qtype),
        TracedProduct(qtype, WIDTH, Epilogue.SWIGLU, qtype),
    )
    return SelfCheck(device, ops, Precision if qtype.low_bit else [Precision.F16])


def hybrid_check(device: Device, precisions: Iterable[Precision] = Precision) -> SelfCheck:
    """The self-check for what the hybrids add, with each published size of Hadamard block."""
    qtype, epsilon = QuantType.TERNARY, ATTENTION.epsilon
    ops = (
        TracedHadamard(1024, 512, HadamardMode.INVERSE),
        TracedHadamard(2048, 1024, HadamardMode.FORWARD, feeds=qtype),
        TracedHadamard(4096, 4096, HadamardMode.NORMED, epsilon, qtype),
        TracedDeltaNet(DeltaSpec(2, 4, 0, epsilon), qtype),
        TracedAttention(AttentionSpec(6, 1, 256, 0, epsilon, 192, gated=True), True, QuantType.F32),
    )
    return SelfCheck(device, ops, precisions)


def tower_check(device: Device) -> SelfCheck:
    """The self-check for a vision tower's kernels, with each published head size."""
    ops: list[TracedOp] = [TracedFullAttention(4, size) for size in (64, 72)]
    ops += [TracedLinear(qtype, WIDTH, 512) for qtype in (QuantType.INT8, QuantType.F16)]
    ops += [TracedActivation(True, None, adds, ActivationFormat.FLOATS) for adds in (False, True)]
    for fmt in (ActivationFormat.FLOATS, ActivationFormat.HALVES, ActivationFormat.BYTES):
        ops.append(TracedLayerNorm(288, ATTENTION.epsilon, fmt))
        ops += [TracedActivation(bool(each), each, False, fmt) for each in (None, *Activation)]
    return SelfCheck(device, ops, ())


def subjects(device: Device) -> Iterator[tuple[str, SelfCheck, bool]]:
    """Yield each check, with its label and whether to try every variant on it."""
    for qtype in QuantType:
        yield qtype.label, small_check(device, qtype), qtype.low_bit
    yield "hybrids", hybrid_check(device), True
    yield "vision towers", tower_check(device), True


def checks(name: str, device: Device) -> Iterator[Check]:
    for probe, ok in run_probes(device).items():
        failure = None if probe in ADVISORY else False  # None is only a warning.
        yield Check(probe, True, "") if ok else Check(probe, failure, "differs")
    for label, check, varied in subjects(device):
        title = f"{name}, {label}"
        try:
            safe = safe_variant(check, device.default)
        except BackendError as error:
            yield Check(title, False, str(error))
            continue
        variants = variants_to_check(safe, varied)
        yield Check(title, True, f"{len(variants)} variants" if varied else "")
        # The engine would fall back from any variant that fails.
        for variant in dict.fromkeys([device.default, *variants]):
            if fault := check.first_fault(variant):
                yield Check(title, None, f"{fault.reason} in {variant}")
