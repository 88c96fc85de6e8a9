"""Gives a Metal or a CUDA kernel its stand-in header, and the entry point that runtime.c calls."""

import re
from functools import cache

from tests.emulator.compiler import HERE
from tests.emulator.generated import STAND_IN, Generated
from tests.emulator.kernel import Kernel
from tests.emulator.lint import lint

_BACKENDS = HERE.parents[1] / "bonsai_mlx/backends"
_ATTRIBUTES = {
    "thread_position_in_grid": "uint3{p[0] * p[6] + p[7], p[1], p[2]}",
    "threadgroup_position_in_grid": "uint3{p[0], p[1], p[2]}",
    "thread_index_in_threadgroup": "p[7]",
    "thread_index_in_simdgroup": "p[7] % 32",
}


@cache
def metal_kernel(source, flags):
    """Build MLX's generated source. Threadgroup variables are gathered into one section."""
    kernel = Generated.parse(source)
    text = re.sub(r"(?m)^\s*threadgroup (\w+ \w+\[)", r"EMULATED_THREADGROUP \1", kernel.text)
    arguments = []
    for parameter in kernel.parameters:
        declared, _, attribute = re.match(r"\s*(.*) (\w+) \[\[(.*)\]\]", parameter).groups()
        if buffer := re.fullmatch(r"buffer\((\d+)\)", attribute):
            star = "*" if declared.endswith("&") else ""
            arguments.append(f"{star}({declared.replace('&', '*')})buffers[{buffer[1]}]")
        else:
            arguments.append(_ATTRIBUTES[attribute])
    whole = f"""
        {STAND_IN}
        #define EMULATED_THREADGROUP static __attribute__((section("shared")))
        {text}
        extern "C" void entry(void **buffers, const uint *p) {{
            {kernel.name}<{", ".join(kernel.arguments)}>({", ".join(arguments)});
        }}"""
    return Kernel(whole, flags, lambda: lint(source))


@cache
def cuda_parameters(source):
    return re.search(r"__launch_bounds__\([^)]*\) \w+\((.*?)\) \{", source, re.S)[1].split(", ")


@cache
def cuda_kernel(source, chip):
    """Build CUDA source with the product's own header, over stand-ins for CUDA and for the PTX."""
    arguments = []
    for n, parameter in enumerate(cuda_parameters(source)):
        declared = re.sub(r"(__restrict__ )?\w+$", "", parameter.strip())
        if "Shape" in declared:
            arguments.append(f"*(Shape *)buffers[{n}]")
        else:
            star = "*" if declared.endswith("&") else ""
            arguments.append(f"{star}*({declared.replace('&', '*')} *)buffers[{n}]")
    types = (_BACKENDS / "gpu/kernels/metal.cuh").read_text()
    header = (_BACKENDS / "cuda/kernels/cuda.cuh").read_text()
    header = header.replace("#include <ptx.cuh>", "").replace("#include <metal.cuh>", types)
    named = re.sub(r"\) bonsai_\w+\(", ") kernel(", source)
    whole = f"""
        {(HERE / "cuda.h").read_text()}
        {named.replace("#include <cuda.cuh>", header)}
        extern "C" void entry(void **buffers, const uint *) {{ kernel({", ".join(arguments)}); }}"""
    return Kernel(whole, (f"-D__CUDA_ARCH__={chip}0",))
