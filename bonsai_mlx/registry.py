"""The list of backends. Each is imported only when it is asked for."""

import importlib
import os
import platform
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

from bonsai_mlx.backends.protocol import AnyBackend, Passes
from bonsai_mlx.backends.reference import ReferenceBackend
from bonsai_mlx.backends.selfcheck import Check, first_difference
from bonsai_mlx.backends.state import Precision, StateLayout
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.matrix import Kind
from bonsai_mlx.metal import KERNELS

if TYPE_CHECKING:
    from bonsai_mlx.backends.gpu.device import Device, Memory

ROSETTA = (
    "This Python is an x86 program running under Rosetta, which is many times slower and cannot "
    "use MLX. Install an arm64 Python (`uv python install cpython-3.12-macos-aarch64-none`), and "
    "reinstall bonsai-mlx with it."
)


@dataclass(frozen=True)
class Resources:
    threads: int = 1
    precisions: Sequence[Precision] = (Precision.F16,)  # Those that requests may be given.
    kv_limit: int = sys.maxsize  # Bytes.


class Entry(ABC):
    same_bits = True  # Whether it promises the reference's logits.

    def why_not(self) -> str | None:
        """Why it cannot run on this machine, and the remedy."""
        return None

    def describe(self) -> str:
        return "available"

    def memory(self) -> "Memory | None":
        """Where it keeps its arrays, unless that is the process's ordinary memory."""
        return None

    @abstractmethod
    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        """Raises BackendError if it cannot take this model."""

    def commission(  # noqa: B027
        self, backend: Any, model: Passes, resources: Resources
    ) -> None:
        """Called once the weights are loaded. Raises BackendError if it is not to be trusted."""

    def checks(self) -> Iterator[Check]:
        """What `doctor` checks."""
        return iter(())


class Reference(Entry):
    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        return ReferenceBackend(state)


def cpu_tiers() -> list[str]:
    """The tiers that run here, fastest first; none if the C kernels were not compiled."""
    try:
        return list(importlib.import_module("bonsai_mlx.backends.cpu._native").tiers())
    except ImportError:
        return []


@dataclass
class Cpu(Entry):
    tier: str | None = None

    def why_not(self) -> str | None:
        if cpu_tiers():
            return None
        compiler = "run `xcode-select --install`" if sys.platform == "darwin" else "install gcc"
        return (
            f"The CPU kernels were not compiled. To get them, {compiler} and reinstall bonsai-mlx."
        )

    def describe(self) -> str:
        return ", ".join(cpu_tiers())

    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        from bonsai_mlx.backends.cpu.backend import CpuBackend

        return CpuBackend(state, self.tier or cpu_tiers()[0], resources.threads)

    def checks(self) -> Iterator[Check]:
        for tier in cpu_tiers():
            make = partial(Cpu(tier).create, resources=Resources(machine.performance_cores()))
            faults = (f"{k.label}: {fault}" for k in Kind if (fault := first_difference(make, k)))
            fault = next(faults, None)
            yield Check(f"cpu:{tier}", not fault, fault or "every kind of weight")


class Stock(Entry):
    same_bits = False

    def why_not(self) -> str | None:
        try:
            importlib.import_module("mlx.core")
        except (ImportError, RuntimeError) as error:
            if 0 < int(platform.mac_ver()[0].partition(".")[0] or 0) < 14:
                return "Metal and MLX need macOS 14 or later."
            package = "mlx" if sys.platform == "darwin" else "mlx[cpu]"
            return f"MLX cannot be imported ({error}). {machine.install_hint(package)}"
        return None

    def describe(self) -> str:
        return metadata.version("mlx")

    def memory(self) -> "Memory":
        from bonsai_mlx.backends.lazy import MlxMemory

        return MlxMemory()

    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        from bonsai_mlx.backends.stock import StockBackend

        if set(resources.precisions) != {Precision.F16}:
            raise BackendError("The mlx backend keeps only an f16 KV cache.")
        return StockBackend(state, resources.kv_limit)


@dataclass
class Gpu(Entry):
    """Our kernels on a device."""

    name: str
    open: Callable[[], "Device"]  # Raises BackendError if there is none.
    expected: Callable[[], bool] = lambda: True  # A cheap guess at whether there should be one.
    validation: dict[str, str] | None = None  # Variables that turn on its maker's own checks.

    @cached_property
    def device(self) -> "Device":
        from bonsai_mlx.backends.gpu.probes import has_feature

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

    def memory(self) -> "Memory":
        return self.device

    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        from bonsai_mlx.backends.gpu.backend import GpuBackend

        return GpuBackend(self.name, state, self.device, resources.kv_limit)

    def commission(self, backend: Any, model: Passes, resources: Resources) -> None:
        from bonsai_mlx.backends.gpu.calibration import calibrate

        # A trace and the tuner take f16 pages, whatever requests get.
        calibrate(backend, model, list(dict.fromkeys([*resources.precisions, Precision.F16])))

    def checks(self) -> Iterator[Check]:
        from bonsai_mlx.backends.gpu import remembered, report

        remembered.forget(self.name)
        yield from report.checks(self.name, self.device)
        if self.validation:
            complaint = _complaint_under(self.validation, self.name)
            remembered.forget(self.name)  # Its timings were not the chip's.
            doubtful = None if self.device.virtual else False  # Those raise false alarms.
            yield Check("shader validation", not complaint or doubtful, complaint)


def _complaint_under(variables: dict[str, str], backend: str) -> str:
    """They are read only as a process starts."""
    arguments = ["verify", "-m", "demo", "--backend", f"{backend},reference"]
    command = [sys.executable, "-m", "bonsai_mlx", *arguments]
    try:
        subprocess.run(
            command, env=os.environ | variables, capture_output=True, check=True, timeout=300
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        return " ".join((error.stderr or b"").decode(errors="replace").split())[-500:] or str(error)
    return ""


def _is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def _open_metal() -> "Device":
    if machine.under_rosetta():
        raise BackendError(ROSETTA)
    if not _is_apple_silicon():
        raise BackendError("Metal needs a Mac with Apple Silicon.")
    if problem := Stock().why_not():
        raise BackendError(problem)
    from bonsai_mlx.backends.lazy import has_metal
    from bonsai_mlx.metal.device import MetalDevice

    if not has_metal():
        raise BackendError("This process may use no GPU, as in a sandbox or a virtual machine.")
    return MetalDevice(KERNELS)


def _has_nvidia_driver() -> bool:
    return any(map(os.path.exists, ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")))


def _open_cuda() -> "Device":
    if sys.platform != "linux":
        raise BackendError("CUDA needs Linux and an NVIDIA card.")
    try:
        from bonsai_mlx.backends.cuda.device import CudaDevice

        return CudaDevice(KERNELS)
    except (ImportError, RuntimeError):  # The second is from the bindings, which lack NVRTC.
        hint = machine.install_hint("cuda-bindings==13.*", "nvidia-cuda-nvrtc==13.*")
        raise BackendError(f"NVIDIA cards need the extra `cuda`. {hint}") from None


_METAL_VALIDATION = {
    "MTL_DEBUG_LAYER": "1",
    "MTL_SHADER_VALIDATION": "1",
    "MTL_SHADER_VALIDATION_ABORT_ON_FAULT": "1",  # Otherwise a fault is only logged.
    "MTL_SHADER_VALIDATION_REPORT_TO_STDERR": "1",
    "MTL_SHADER_VALIDATION_THREADGROUP_MEMORY": "0",  # That check doubles it, past the limit.
}

# In the order that `auto` prefers.
BACKENDS: dict[str, Entry] = {
    "metal": Gpu("metal", _open_metal, _is_apple_silicon, _METAL_VALIDATION),
    "cuda": Gpu("cuda", _open_cuda, _has_nvidia_driver),
    "cpu": Cpu(),
    "mlx": Stock(),
    "reference": Reference(),
}


def entries() -> dict[str, Entry]:
    """Every name that a user may give, but `auto`."""
    found: dict[str, Entry] = {}
    for name, entry in BACKENDS.items():
        found[name] = entry
        if isinstance(entry, Cpu):
            found |= {f"{name}:{tier}": Cpu(tier) for tier in cpu_tiers()}
    return found


def expected_gpus() -> list[Gpu]:
    return [entry for entry in BACKENDS.values() if isinstance(entry, Gpu) and entry.expected()]


def usable(name: str) -> Entry:
    entry = entries()[name]
    if problem := entry.why_not():
        raise BackendError(problem)
    return entry
