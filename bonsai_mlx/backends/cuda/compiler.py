"""Compiles a kernel's Metal source to a cubin with NVRTC, through a cache on disk."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from bonsai_mlx.backends.gpu import source
from bonsai_mlx.backends.gpu.device import KernelInstance
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BackendError, BonsaiError
from bonsai_mlx.base.files import atomic_write

FOLDER = Path(__file__).with_name("kernels")

# Contraction would change the bits. Division, roots and subnormals are exact by default.
_OPTIONS = ("--std=c++17", "-default-device", "--fmad=false", "-lineinfo")
_WITH_LOG = ("--ptxas-options=-v", "--no-cache")  # A hit in the driver's cache leaves no log.
_HEADERS = ("metal.cuh", "ptx.cuh")
_ATTRIBUTES = {
    "thread_position_in_grid": "{blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y, blockIdx.z}",
    "threadgroup_position_in_grid": "{blockIdx.x, blockIdx.y, blockIdx.z}",
    "thread_index_in_threadgroup": "threadIdx.x",
    "thread_index_in_simdgroup": "threadIdx.x % 32",
}


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # With ptxas's count of registers and spills.


def entry_name(instance: KernelInstance) -> str:
    """The entry point's name, as NVIDIA's profiler and sanitizer will show it."""
    return "_".join(["bonsai", instance.kernel, *(str(value) for _, value in instance.constants)])


def translate(text: source.KernelSource, instance: KernelInstance) -> str:
    """Return an instance's CUDA source: a plain entry point, with the constants in its body."""
    lines = [
        f"[[maybe_unused]] constexpr int {name} = {value};" for name, value in instance.constants
    ]
    parameters = []
    for declared in text.parameters:
        if attribute := re.fullmatch(r"(\w+ (\w+))\s+\[\[\w+\]\]", declared):
            lines.append(f"const {attribute[1]} = {_ATTRIBUTES[attribute[2]]};")
        elif declared.endswith("_shape"):
            parameters.append(f"const Shape {declared.rpartition('*')[2]}")
        else:
            parameters.append(declared.replace("*", "*__restrict__ "))
    # `threadgroup` both declares memory and qualifies pointers, and only the first is __shared__.
    lines.append(re.sub(r"(?m)^threadgroup (\w+ \w+\[)", r"__shared__ \1", text.body))
    bounds = f"{instance.threads}, RESIDENT_THREADS / {instance.threads}"
    head = f'extern "C" __global__ void __launch_bounds__({bounds}) {entry_name(instance)}'
    return "\n".join(
        ["#include <metal.cuh>", text.header, f"{head}({', '.join(parameters)}) {{", *lines, "}"]
    )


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
        """Compile through the cache. Each file starts with a checksum, which shows any damage."""
        key = repr((self.version, self._options, _headers(), text)).encode()
        path = machine.cache_folder() / "cubins" / hashlib.sha256(key).hexdigest()[:32]
        with suppress(OSError):
            stored = path.read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                return stored[32:]
        cubin = self.compile(text).cubin
        with suppress(OSError, BonsaiError):  # Without a cache, the next start compiles again.
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(hashlib.sha256(cubin).digest() + cubin)
        return cubin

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
    return tuple((FOLDER / name).read_text() for name in _HEADERS)


def _encoded(texts: Sequence[str]) -> list[bytes]:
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
