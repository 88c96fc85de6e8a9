"""Compiles a kernel's Metal source to a cubin with NVRTC, through a cache on disk."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from bonsai_mlx.backends.gpu import cpp, source
from bonsai_mlx.backends.gpu.device import KernelInstance
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BackendError

FOLDERS = (Path(__file__).with_name("kernels"), cpp.FOLDER)

# Contraction would change the bits. Division, roots and subnormals are exact by default.
_OPTIONS = ("--std=c++17", "-default-device", "--fmad=false", "-lineinfo")
_WITH_LOG = ("--ptxas-options=-v", "--no-cache")  # A hit in the driver's cache leaves no log.
_HEADERS = {"cuda.cuh": FOLDERS[0], "ptx.cuh": FOLDERS[0], "metal.cuh": cpp.FOLDER}


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # With ptxas's count of registers and spills.


def entry_name(instance: KernelInstance) -> str:
    """The entry point's name, as NVIDIA's profiler and sanitizer will show it."""
    return "_".join(["bonsai", instance.kernel, *(str(value) for _, value in instance.constants)])


def translate(text: source.KernelSource, instance: KernelInstance) -> str:
    """Return an instance's CUDA source."""
    bounds = f"{instance.threads}, RESIDENT_THREADS / {instance.threads}"
    head = f'extern "C" __global__ void __launch_bounds__({bounds}) {entry_name(instance)}'
    return f"#include <cuda.cuh>\n{cpp.entry_point(text, instance, head)}"


class Nvrtc:
    """NVIDIA's run-time compiler, for one chip. Several threads may compile at once."""

    def __init__(self, chip: int) -> None:
        major, minor = _checked(nvrtc.nvrtcVersion())
        self.version = f"NVRTC {major}.{minor}"
        if chip not in _checked(nvrtc.nvrtcGetSupportedArchs())[0]:
            hint = machine.install_hint(f"nvidia-cuda-nvrtc>={major}.{minor + 1}")
            raise BackendError(f"{self.version} does not know this card's sm_{chip}. {hint}")
        self._options = (*_OPTIONS, *_WITH_LOG, f"--gpu-architecture=sm_{chip}")

    def cubin(self, text: str) -> bytes:
        """Compile through the cache."""
        key = self.version, self._options, _headers(), text
        return cpp.cached_build("cubins", key, lambda: self.compile(text).cubin)

    def compile(self, text: str) -> Compiled:
        headers = len(_HEADERS), _encoded(_headers()), _encoded(_HEADERS)
        (program,) = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", *headers))
        try:
            options = _encoded(self._options)
            (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = _fetched(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
            if failed:
                raise BackendError(f"NVRTC failed: {' '.join(log.split())[:600]}")
            return Compiled(_fetched(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
        finally:
            nvrtc.nvrtcDestroyProgram(program)


@cache
def _headers() -> tuple[str, ...]:
    return tuple((folder / name).read_text() for name, folder in _HEADERS.items())


def _encoded(texts: Iterable[str]) -> list[bytes]:
    return [text.encode() for text in texts]


def _fetched(program: Any, size_of: Any, fill: Any) -> bytes:
    """Return a result that NVRTC gives in two calls: one for its size, and one for its bytes."""
    buffer = bytearray(*_checked(size_of(program)))
    _checked(fill(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> list[Any]:
    status, *values = result
    if status:
        raise BackendError(f"NVRTC failed: {status.name}.")
    return values
