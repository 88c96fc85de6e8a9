"""What the registry knows of each kind of backend: whether it runs here, and how to make it."""

import importlib
import os
import platform
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

from bonsai_mlx.backends.protocol import AnyBackend, Passes
from bonsai_mlx.backends.reference import ReferenceBackend
from bonsai_mlx.backends.selfcheck import Check, first_difference
from bonsai_mlx.backends.state import Precision, StateLayout
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.matrix import QuantType

if TYPE_CHECKING:
    from bonsai_mlx.backends.gpu.device import Device, Memory


@dataclass(frozen=True)
class Resources:
    threads: int = 1
    precisions: Sequence[Precision] = (Precision.F16,)  # Those that requests may be given.
    kv_limit: int = sys.maxsize  # Bytes.

    @property
    def only_f16(self) -> bool:
        """Whether the KV cache is never quantized, as the `mlx` backend requires."""
        return set(self.precisions) == {Precision.F16}


class BackendEntry(ABC):
    same_bits = True  # Whether it promises the reference's logits.

    def why_not(self) -> str | None:
        """Why it cannot run on this machine, and the remedy."""
        return None

    def describe(self) -> str:
        return "available"

    def memory(self) -> "Memory | None":
        """Where it keeps its arrays, unless that is the process's ordinary memory."""
        return None

    def size_of(self, qtype: QuantType, weights: int) -> int:
        """The bytes that this many weights take on the backend."""
        return qtype.size(weights)

    @abstractmethod
    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        """Raises BackendError if it cannot take this model."""

    def calibrate(  # noqa: B027
        self, backend: Any, model: Passes, resources: Resources
    ) -> None:
        """Called once the weights are loaded. Raises BackendError if it is not to be trusted."""

    def checks(self) -> Iterator[Check]:
        """What `doctor` checks."""
        return iter(())


class Reference(BackendEntry):
    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        return ReferenceBackend(state)


def cpu_tiers() -> list[str]:
    """The tiers that run here, fastest first; none if the C kernels were not compiled."""
    try:
        return list(importlib.import_module("bonsai_mlx.backends.cpu._native").tiers())
    except ImportError:
        return []


@dataclass
class Cpu(BackendEntry):
    tier: str | None = None

    def why_not(self) -> str | None:
        if cpu_tiers():
            return None
        step = "install gcc and Python's headers (python3-dev)"
        if sys.platform == "darwin":
            step = "run `xcode-select --install`"
        return f"The CPU kernels were not compiled. To get them, {step} and reinstall bonsai-mlx."

    def describe(self) -> str:
        return ", ".join(cpu_tiers())

    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        from bonsai_mlx.backends.cpu.backend import CpuBackend

        return CpuBackend(state, self.tier or cpu_tiers()[0], resources.threads)

    def checks(self) -> Iterator[Check]:
        for tier in cpu_tiers():
            make = partial(Cpu(tier).create, resources=Resources(machine.performance_cores()))
            faults = (
                f"{k.label}: {fault}" for k in QuantType if (fault := first_difference(make, k))
            )
            fault = next(faults, None)
            yield Check(f"cpu:{tier}", not fault, fault or "every kind of weight")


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
    """Import MLX, having set on a Mac whichever of these variables the user has not."""
    if sys.platform == "darwin":
        for name, value in _MAC_VARIABLES.items():
            os.environ.setdefault(name, value)
    importlib.import_module("mlx.core")


class Mlx(BackendEntry):
    same_bits = False

    def why_not(self) -> str | None:
        try:
            _import_mlx()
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

    def size_of(self, qtype: QuantType, weights: int) -> int:
        from bonsai_mlx.backends.mlx.backend import size_of

        return size_of(qtype, weights)

    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        from bonsai_mlx.backends.mlx.backend import MlxBackend

        if not resources.only_f16:
            raise BackendError("The mlx backend keeps only an f16 KV cache.")
        return MlxBackend(state, resources.kv_limit)


@dataclass
class Gpu(BackendEntry):
    """Our kernels on a device."""

    name: str
    open: Callable[[], "Device"]  # Raises BackendError if there is none.
    expected: Callable[[], bool] = lambda: True  # A cheap guess at whether there should be one.
    validation: dict[str, str] = field(default_factory=dict)  # Variables for its maker's checks.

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

    def memory(self) -> "Memory":
        return self.device

    def create(self, state: StateLayout, resources: Resources) -> AnyBackend:
        from bonsai_mlx.backends.gpu.backend import GpuBackend

        return GpuBackend(self.name, state, self.device, resources.kv_limit)

    def calibrate(self, backend: Any, model: Passes, resources: Resources) -> None:
        from bonsai_mlx.backends.gpu.tuning.calibration import calibrate

        # A trace and the tuner take f16 pages, whatever requests get.
        calibrate(backend, model, list(dict.fromkeys([*resources.precisions, Precision.F16])))

    def checks(self) -> Iterator[Check]:
        from bonsai_mlx.backends.gpu.tuning import cache as remembered
        from bonsai_mlx.backends.gpu.tuning import report

        remembered.forget(self.name)
        yield from report.checks(self.name, self.device)
