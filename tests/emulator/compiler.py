"""Compiles C and C++ for this processor. Results are kept under build/, for all processes."""

import ctypes
import hashlib
import os
import subprocess
import threading
from functools import cache
from pathlib import Path

from tests.emulator.generated import ZIG, KernelFault, clang

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build/emulator"

_FLAGS = """-x c++ -std=c++17 -march=x86-64-v3 -fPIC -c -nostdinc -fno-exceptions
    -ffp-contract=off -fno-math-errno -fno-strict-aliasing -flax-vector-conversions=none
    -ftrivial-auto-var-init=pattern
    -fsanitize=array-bounds,shift,alignment,float-cast-overflow -fsanitize-trap=all -w"""
_C_FLAGS = "-O3 -march=x86-64-v3 -ffp-contract=off -shared -fPIC -Wl,-Bsymbolic"
OPTIMIZED = "-O1"
FUSING = (OPTIMIZED, "-ffp-contract=fast")  # As a compiler would that ignores the pragmas.
COUNTING = (OPTIMIZED, "-DCOUNTING", "-fno-sanitize=all", "-fsanitize-coverage=func,trace-loads")
_TOOLS = "".join(
    path.read_text() for path in sorted(HERE.rglob("*.[hc]")) + sorted(HERE.glob("*.py"))
)


def _library(key, build):
    path = BUILDS / f"{hashlib.sha256((_TOOLS + key).encode()).hexdigest()[:20]}.so"
    if not path.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{threading.get_native_id()}.tmp")
        build(partial)
        partial.replace(path)
    return path


@cache
def c_library(*arguments):
    command = ["cc", *_C_FLAGS.split(), *arguments, "-o"]
    path = _library(repr(arguments), lambda out: subprocess.check_call([*command, out], cwd=HERE))
    return ctypes.CDLL(path, mode=os.RTLD_GLOBAL)


def runtime():
    return c_library("runtime.c", "simd.c", "counters.c")


def compiled(text, extra_flags, check=lambda: None):
    """Compile and load a kernel, or load it from build/. `check` runs only before a real build."""

    def build(out):
        check()
        flags = [*_FLAGS.split(), *extra_flags, "-include", HERE / "simd.h", "-o", f"{out}.o"]
        if complaint := clang(flags, text):
            raise KernelFault(complaint)
        subprocess.check_call([ZIG, "ld.lld", "-shared", f"{out}.o", "-o", out])
        os.unlink(f"{out}.o")

    runtime()
    return ctypes.CDLL(_library(f"{extra_flags}{text}", build))
