"""Compiles a kernel's Metal source to SPIR-V, with Clang and our translator, through a cache."""

import hashlib
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import ziglang

from bonsai_mlx.backends.gpu import cpp
from bonsai_mlx.backends.gpu.device import KernelInstance
from bonsai_mlx.backends.gpu.source import KernelSource
from bonsai_mlx.backends.vulkan import translator
from bonsai_mlx.base.errors import BackendError

FOLDERS = (Path(__file__).with_name("kernels"), cpp.FOLDER)

_CLANG = (str(Path(ziglang.__file__).with_name("zig")), "clang")
_OPTIONS = (
    # NVIDIA's target only lends its tuning for GPUs. The output is LLVM IR, and not PTX.
    "-target nvptx64 -x c++ -std=c++17 -O2 -S -emit-llvm",
    "-nostdinc -ffreestanding -fno-exceptions -Wno-unknown-pragmas",
    # Keep each rounding, the kernels' casts between pointers, and the places of barriers.
    "-ffp-contract=off -fno-math-errno -fno-strict-aliasing -fconvergent-functions",
    # Leave one function of scalar instructions, and unroll a loop either whole or not at all.
    "-fno-vectorize -fno-slp-vectorize -fno-jump-tables -mllvm -disable-vector-combine",
    "-mllvm -inline-threshold=1000000 -mllvm -unroll-runtime=0 -mllvm -unroll-allow-partial=0",
)


class Target(NamedTuple):
    """What a module must know of its GPU. vulkan.h explains both."""

    lanes: int
    fused: bool


def version() -> str:
    return f"ziglang {metadata.version('ziglang')}"


def module(text: KernelSource, instance: KernelInstance, target: Target) -> bytes:
    """Return an instance's SPIR-V."""
    code = cpp.entry_point(text, instance, 'extern "C" void kernel')

    def build() -> bytes:
        return translator.translate(llvm_ir(code, target), instance.threads)

    return cpp.cached_build("spirv", (_toolchain(), target, code), build)


def llvm_ir(code: str, target: Target) -> str:
    """Compile C++ to optimized LLVM IR."""
    macros = f"-DGPU_LANES={target.lanes}", f"-DGPU_FUSES={int(target.fused)}"
    includes = [f"-I{folder}" for folder in FOLDERS]
    command = [*_CLANG, *" ".join(_OPTIONS).split(), *macros, *includes, "-o", "-", "-"]
    try:
        text = f"#include <vulkan.h>\n{code}"
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BackendError(f"Clang cannot start: {error}. Reinstall the extra `vulkan`.") from None
    if done.returncode:
        raise BackendError(f"Clang failed: {' '.join(done.stderr.split())[:600]}")
    return done.stdout


@cache
def _toolchain() -> str:
    """A hash of all that decides a module, apart from its own code and target."""
    files = [*FOLDERS[0].glob("*.h"), cpp.FOLDER / "metal.cuh"]
    files += Path(translator.__file__).parent.glob("*.py")
    texts = [version(), *_OPTIONS, *(path.read_text() for path in sorted(files))]
    return hashlib.sha256("".join(texts).encode()).hexdigest()
