"""The one list of backends: whether each runs here, and how to make it and its array ops.

A backend's own modules are imported only when it is used, which keeps start-up fast.
"""

import importlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from glob import glob
from importlib import metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

from bonsai_mlx.backends import vulkan
from bonsai_mlx.backends.protocol import AnyBackend, Passes
from bonsai_mlx.backends.reference import ReferenceBackend
from bonsai_mlx.backends.selfcheck import Check, first_difference
from bonsai_mlx.backends.state import Precision, StateLayout
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.metal import KERNELS

if TYPE_CHECKING:
    from bonsai_mlx.backends.arrays.protocol import ArrayOps
    from bonsai_mlx.backends.gpu.device import Device, Memory
    from bonsai_mlx.backends.vulkan.device import VulkanDevice

ROSETTA = (
    "This Python is an x86 program running under Rosetta, which is many times slower and cannot "
    "use MLX. Install an arm64 Python (`uv python install cpython-3.12-macos-aarch64-none`), and "
    "reinstall bonsai-mlx with it."
)


@dataclass(frozen=True)
class Resources:
    """What the engine allows a backend to use."""

    threads: int = 1
    precisions: Sequence[Precision] = (Precision.F16,)  # The KV precisions that requests may get.
    kv_limit: int = sys.maxsize  # The most bytes that the KV cache may take.

    @property
    def only_f16(self) -> bool:
        """Whether the KV cache is never quantized, as the `mlx` backend requires."""
        return set(self.precisions) == {Precision.F16}


class BackendEntry(ABC):
    """What the registry knows of a backend, without importing it."""

    same_bits = True  # Whether the backend promises the reference's logits, bit for bit.

    def why_not(self) -> str | None:
        """Say why the backend cannot run on this machine, and the remedy. None if it can."""
        return None

    def describe(self) -> str:
        """The backend's version or hardware, as `doctor` shows it."""
        return "available"

    def memory(self) -> "Memory | None":
        """The device memory that holds the backend's arrays, or None for ordinary memory."""
        return None

    def size_of(self, qtype: QuantType, weights: int) -> int:
        """The bytes that this many weights take on the backend."""
        return qtype.size(weights)

    @abstractmethod
    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        """Make the backend for a model. Raises BackendError if it cannot take the model."""

    @abstractmethod
    def array_ops(self, threads: int, exact: bool) -> "ArrayOps":
        """Return the operations that image models run on. See `image.load` for `exact`."""

    def calibrate(  # noqa: B027
        self, backend: Any, model: Passes, resources: Resources
    ) -> None:
        """Check and tune the backend on the loaded model. Raises BackendError if a check fails."""

    def checks(self) -> Iterator[Check]:
        """Run the backend's self-checks, for `doctor`."""
        return iter(())


class ReferenceEntry(BackendEntry):
    """The NumPy backend, which runs anywhere."""

    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        return ReferenceBackend(state)

    def array_ops(self, threads: int, exact: bool) -> "ArrayOps":
        from bonsai_mlx.backends.arrays.reference import ReferenceArrayOps

        return ReferenceArrayOps()


def cpu_tiers() -> list[str]:
    """The CPU instruction sets that run here, fastest first. Empty if the C was not compiled."""
    try:
        return list(importlib.import_module("bonsai_mlx.backends.cpu._native").tiers())
    except ImportError:
        return []


@dataclass
class CpuEntry(BackendEntry):
    """Our C kernels, on the given tier or else the fastest."""

    tier: str | None = None

    def why_not(self) -> str | None:
        if cpu_tiers():
            return None
        step = "install gcc and Python's headers (python3-dev)"
        if machine.is_mac():
            step = "run `xcode-select --install`"
        return f"The CPU kernels were not compiled. To get them, {step} and reinstall bonsai-mlx."

    def describe(self) -> str:
        return ", ".join(cpu_tiers())

    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        from bonsai_mlx.backends.cpu.backend import CpuBackend

        return CpuBackend(state, self.tier or cpu_tiers()[0], resources.threads)

    def array_ops(self, threads: int, exact: bool) -> "ArrayOps":
        from bonsai_mlx.backends.arrays.cpu import CpuArrayOps

        return CpuArrayOps(self.tier or cpu_tiers()[0], threads, exact)

    def checks(self) -> Iterator[Check]:
        for tier in cpu_tiers():
            make = partial(CpuEntry(tier).create, resources=Resources(machine.performance_cores()))
            for qtype in QuantType:
                if fault := first_difference(make, qtype):
                    yield Check(f"cpu:{tier}", False, f"{qtype.label}: {fault}")
                    break
            else:
                yield Check(f"cpu:{tier}", True, "every kind of weight")


# Environment variables that are read once, when a process first opens a Mac's GPU.
_MAC_VARIABLES = {
    # MLX ends a command buffer once it has bound this many Mi elements, read or not. Attention
    # binds a layer's whole KV pool, so the usual 40 would cost a server two command buffers a
    # layer. This leaves only the limit on launches. `PooledBackend` runs long steps in stages.
    "MLX_MAX_MB_PER_BUFFER": str(2**20),
    # Gives GPU work longer before macOS aborts it for the display's sake.
    "AGX_RELAX_CDM_CTXSTORE_TIMEOUT": "1",
}


def _import_mlx() -> None:
    """Import MLX. On a Mac, first set any of `_MAC_VARIABLES` that the user has not."""
    if machine.is_mac():
        for name, value in _MAC_VARIABLES.items():
            os.environ.setdefault(name, value)
    importlib.import_module("mlx.core")


class MlxEntry(BackendEntry):
    """MLX's built-in operations, whose logits differ from ours in their last bits."""

    same_bits = False

    def why_not(self) -> str | None:
        try:
            _import_mlx()
        except (ImportError, RuntimeError) as error:
            if 0 < machine.macos_version() < 14:
                return "Metal and MLX need macOS 14 or later."
            package = "mlx" if machine.is_mac() else "mlx[cpu]"
            return f"MLX cannot be imported ({error}). {machine.install_hint(package)}"
        return None

    def describe(self) -> str:
        return metadata.version("mlx")

    def memory(self) -> "Memory":
        from bonsai_mlx.backends.lazy import MlxMemory

        return MlxMemory()

    def size_of(self, qtype: QuantType, weights: int) -> int:
        from bonsai_mlx.backends.mlx.backend import size_of

        return size_of(qtype, weights)

    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        from bonsai_mlx.backends.mlx.backend import MlxBackend

        if not resources.only_f16:
            raise BackendError("The mlx backend keeps only an f16 KV cache.")
        return MlxBackend(state, resources.kv_limit)

    def array_ops(self, threads: int, exact: bool) -> "ArrayOps":
        from bonsai_mlx.backends.arrays.mlx import MlxArrayOps

        return MlxArrayOps()


@dataclass
class GpuEntry(BackendEntry):
    """Our GPU kernels, on the device that `open` returns."""

    name: str
    open: Callable[[], "Device"]  # Raises BackendError if there is no such GPU.
    expected: Callable[[], bool] = lambda: True  # A cheap guess at whether the GPU exists.
    validation: dict[str, str] = field(default_factory=dict)  # Environment for its debug layer.

    @cached_property
    def device(self) -> "Device":
        from bonsai_mlx.backends.gpu.tuning.probes import has_feature

        device = self.open()
        if device.virtual and not has_feature(device, matrix=False):
            raise BackendError(f"This virtual GPU, {device.name}, lacks SIMD-group operations.")
        return device

    def why_not(self) -> str | None:
        try:
            self.device  # noqa: B018
        except BackendError as error:
            return f"{error} Use --backend cpu, which gives the same bits."
        return None

    def describe(self) -> str:
        return f"{self.device.name}; {self.device.software}"

    def known_to_be_slow(self) -> bool:
        """Whether the GPU works, but so slowly that it is used only when the user names it."""
        return False

    def memory(self) -> "Memory":
        return self.device

    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        from bonsai_mlx.backends.gpu.backend import GpuBackend

        return GpuBackend(self.name, state, self.device, resources.kv_limit)

    def array_ops(self, threads: int, exact: bool) -> "ArrayOps":
        """Only Metal has array ops, since they are built on MLX."""
        from bonsai_mlx.backends.arrays.metal import MetalArrayOps

        return MetalArrayOps(self.device, exact)

    def calibrate(self, backend: Any, model: Passes, resources: Resources) -> None:
        from bonsai_mlx.backends.gpu.tuning.calibration import calibrate

        # A trace and the tuner take f16 pages, whatever requests get.
        calibrate(backend, model, list(dict.fromkeys([*resources.precisions, Precision.F16])))

    def checks(self) -> Iterator[Check]:
        from bonsai_mlx.backends.gpu.tuning import report
        from bonsai_mlx.backends.gpu.tuning.cache import clear_tuning_cache

        clear_tuning_cache(self.name)
        yield from report.checks(self.name, self.device)


class VulkanEntry(GpuEntry):
    """Our GPU kernels through Vulkan, whose device may be a weak GPU, or only a program."""

    def known_to_be_slow(self) -> bool:
        """Whether the driver runs on the CPU, or the GPU's fma has to be done in integers."""
        if self.why_not():
            return False
        return self.device.virtual or not cast("VulkanDevice", self.device).target.fused

    def checks(self) -> Iterator[Check]:
        """A slow device would take many minutes, so it is checked only if it was chosen."""
        if self.known_to_be_slow() and not os.environ.get(vulkan.CHOICE):
            yield Check(self.name, None, f"slower than the CPU; set {vulkan.CHOICE} to check it")
        else:
            yield from super().checks()


def _open_metal() -> "Device":
    if machine.under_rosetta():
        raise BackendError(ROSETTA)
    if not machine.is_apple_silicon():
        raise BackendError("Metal needs a Mac with Apple Silicon.")
    if problem := MlxEntry().why_not():
        raise BackendError(problem, options=["backend"])
    from bonsai_mlx.backends.lazy import has_metal
    from bonsai_mlx.metal.device import MetalDevice

    if not has_metal():
        raise BackendError("This process may use no GPU, as in a sandbox or a virtual machine.")
    return MetalDevice(KERNELS)


def _has_nvidia_driver() -> bool:
    return any(map(os.path.exists, ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")))


def _open_cuda() -> "Device":
    if not machine.is_linux():
        raise BackendError("CUDA needs Linux and an NVIDIA card.")
    try:
        from bonsai_mlx.backends.cuda.device import CudaDevice

        return CudaDevice(KERNELS)
    except (ImportError, RuntimeError):  # The second is from the bindings, which lack NVRTC.
        hint = machine.install_hint("cuda-bindings==13.*", "nvidia-cuda-nvrtc==13.*")
        raise BackendError(f"NVIDIA cards need the extra `cuda`. {hint}") from None


def _may_have_vulkan() -> bool:
    """Whether the extra is installed, and there is a GPU or the user has chosen one."""
    has_gpu = glob("/dev/dri/renderD*") or _has_nvidia_driver()
    return bool(has_gpu or os.environ.get(vulkan.CHOICE)) and bool(find_spec("vulkan"))


def _open_vulkan() -> "Device":
    if not machine.is_linux():
        raise BackendError("Vulkan needs Linux.")
    try:
        from bonsai_mlx.backends.vulkan.device import VulkanDevice
    except ImportError:
        hint = machine.install_hint(*vulkan.PACKAGES)
        raise BackendError(f"AMD and Intel GPUs need the extra `vulkan`. {hint}") from None
    except OSError:  # The bindings open the loader as they are imported.
        raise BackendError(
            "Vulkan's loader was not found. Install libvulkan1 on Debian and Ubuntu, vulkan-loader "
            "on Fedora, or vulkan-icd-loader on Arch."
        ) from None
    return VulkanDevice(KERNELS)


_METAL_VALIDATION = {
    "MTL_DEBUG_LAYER": "1",
    "MTL_SHADER_VALIDATION": "1",
    "MTL_SHADER_VALIDATION_ABORT_ON_FAULT": "1",  # Otherwise a fault is only logged.
    "MTL_SHADER_VALIDATION_REPORT_TO_STDERR": "1",
    "MTL_SHADER_VALIDATION_THREADGROUP_MEMORY": "0",  # That check doubles it, past the limit.
}

# In the order that `auto` prefers.
BACKENDS: dict[str, BackendEntry] = {
    "metal": GpuEntry("metal", _open_metal, machine.is_apple_silicon, _METAL_VALIDATION),
    "cuda": GpuEntry("cuda", _open_cuda, _has_nvidia_driver),
    "vulkan": VulkanEntry("vulkan", _open_vulkan, _may_have_vulkan),
    "cpu": CpuEntry(),
    "mlx": MlxEntry(),
    "reference": ReferenceEntry(),
}
# The backends that run image models, in the order that `auto` prefers for those.
_WITH_ARRAY_OPS = ("metal", "mlx", "cpu", "reference")


def entries() -> dict[str, BackendEntry]:
    """The entries by every name that a user may give, such as `cpu:avx2`, except `auto`."""
    found: dict[str, BackendEntry] = {}
    for name, entry in BACKENDS.items():
        found[name] = entry
        if isinstance(entry, CpuEntry):
            found |= {f"{name}:{tier}": CpuEntry(tier) for tier in cpu_tiers()}
    return found


def expected_gpus() -> list[GpuEntry]:
    """The GPUs that this machine seems to have. None is opened to find out."""
    return [
        entry for entry in BACKENDS.values() if isinstance(entry, GpuEntry) and entry.expected()
    ]


def usable(name: str) -> BackendEntry:
    """Return a backend's entry, or raise BackendError with the reason that it cannot run."""
    entry = entries()[name]
    if problem := entry.why_not():
        raise BackendError(problem)
    return entry


def image_backends(requested: object) -> list[str]:
    """Return the backends to try for an image model, in order.

    Away from a Mac's GPU, MLX is a hundred times slower than our kernels, so `auto` leaves it out.
    """
    if requested == "auto":
        return ["cpu", "reference"] if BACKENDS["metal"].why_not() else list(_WITH_ARRAY_OPS)
    names = [name for name in entries() if name.partition(":")[0] in _WITH_ARRAY_OPS]
    if requested not in names:
        raise BackendError(
            f"There is no backend {requested!r:.40} for pictures. Use auto, {', '.join(names)}.",
            options=["backend"],
        )
    usable(str(requested))
    return [str(requested)]
