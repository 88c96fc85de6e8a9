"""The list of backends, and how each GPU is opened. Each is imported only when it is asked for."""

import os
import platform
import sys
from typing import TYPE_CHECKING

from bonsai_mlx.backends.entries import BackendEntry, Cpu, Gpu, Mlx, Reference, Resources, cpu_tiers
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.metal import KERNELS

if TYPE_CHECKING:
    from bonsai_mlx.backends.gpu.device import Device

__all__ = [
    "BACKENDS",
    "ROSETTA",
    "Cpu",
    "Gpu",
    "Mlx",
    "Resources",
    "cpu_tiers",
    "entries",
    "expected_gpus",
    "usable",
]  # fmt: skip

ROSETTA = (
    "This Python is an x86 program running under Rosetta, which is many times slower and cannot "
    "use MLX. Install an arm64 Python (`uv python install cpython-3.12-macos-aarch64-none`), and "
    "reinstall bonsai-mlx with it."
)


def _is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def _open_metal() -> "Device":
    if machine.under_rosetta():
        raise BackendError(ROSETTA)
    if not _is_apple_silicon():
        raise BackendError("Metal needs a Mac with Apple Silicon.")
    if problem := Mlx().why_not():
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
BACKENDS: dict[str, BackendEntry] = {
    "metal": Gpu("metal", _open_metal, _is_apple_silicon, _METAL_VALIDATION),
    "cuda": Gpu("cuda", _open_cuda, _has_nvidia_driver),
    "cpu": Cpu(),
    "mlx": Mlx(),
    "reference": Reference(),
}


def entries() -> dict[str, BackendEntry]:
    """Every name that a user may give, but `auto`."""
    found: dict[str, BackendEntry] = {}
    for name, entry in BACKENDS.items():
        found[name] = entry
        if isinstance(entry, Cpu):
            found |= {f"{name}:{tier}": Cpu(tier) for tier in cpu_tiers()}
    return found


def expected_gpus() -> list[Gpu]:
    return [entry for entry in BACKENDS.values() if isinstance(entry, Gpu) and entry.expected()]


def usable(name: str) -> BackendEntry:
    entry = entries()[name]
    if problem := entry.why_not():
        raise BackendError(problem)
    return entry
