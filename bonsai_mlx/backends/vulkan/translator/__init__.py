"""A small compiler from a kernel's optimized LLVM IR to a SPIR-V module for Vulkan.

Each stage is a module, and `ir.py` has what they pass on:

1. `parser` reads the text into blocks of instructions.
2. `pointers` turns each pointer into an integer, since SPIR-V has no general pointers.
3. `control_flow` turns branches into nested ifs and loops, since SPIR-V has no goto.
4. `emitter` writes SPIR-V, with `operations` for the arithmetic and `spirv` for the format.

A stage raises `Unsupported` for anything that it does not know. None of them guesses.
"""

from bonsai_mlx.backends.vulkan.translator import control_flow, emitter, parser, pointers


def translate(llvm_ir: str, threads: int) -> bytes:
    """Return the SPIR-V for the one function in `llvm_ir`, with `threads` in a threadgroup."""
    blocks, sizes = pointers.lower(parser.parse(llvm_ir))
    return emitter.emit(control_flow.structure(blocks), sizes, threads)
