"""Metal kernels as plain C++, which CUDA and Vulkan compile, and the cache of what they build."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bonsai_mlx.backends.gpu.device import KernelInstance
from bonsai_mlx.backends.gpu.source import KernelSource
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.base.files import atomic_write

FOLDER = Path(__file__).with_name(
    "kernels"
)  # metal.cuh, and the kernels that a Mac has no use for.

_ATTRIBUTES = {
    "thread_position_in_grid": (
        "{threadgroup_position().x * THREADGROUP_SIZE + thread_index(), "
        "threadgroup_position().y, threadgroup_position().z}"
    ),
    "threadgroup_position_in_grid": "threadgroup_position()",
    "thread_index_in_threadgroup": "thread_index()",
    "thread_index_in_simdgroup": "thread_index() % 32",
}


def entry_point(text: KernelSource, instance: KernelInstance, head: str) -> str:
    """Return an instance as a plain function, with the constants in its body.

    `head` is the function's declaration, up to its parameters. These are an address for each
    buffer, followed by a `Shape` if the kernel asks for that buffer's shape.
    """
    constants = (*instance.constants, ("THREADGROUP_SIZE", instance.threads))
    lines = [f"[[maybe_unused]] constexpr int {name} = {value};" for name, value in constants]
    parameters = []
    for declared in text.parameters:
        if attribute := re.fullmatch(r"(\w+ (\w+))\s+\[\[\w+\]\]", declared):
            lines.append(f"const {attribute[1]} = {_ATTRIBUTES[attribute[2]]};")
        elif declared.endswith("_shape"):
            parameters.append(f"const Shape {declared.rpartition('*')[2]}")
        else:
            parameters.append(declared.replace("*", "*__restrict__ "))
    # `threadgroup` both declares memory and qualifies pointers, and C++ needs only the first.
    lines.append(re.sub(r"(?m)^threadgroup (\w+ \w+\[)", r"THREADGROUP_ARRAY \1", text.body))
    return "\n".join([text.header, f"{head}({', '.join(parameters)}) {{", *lines, "}"])


def cached_build(folder: str, key: object, build: Callable[[], bytes]) -> bytes:
    """Return what `build` gives, from a folder of the cache if it has been built for this key.

    Each file starts with a checksum, so a damaged one is built again.
    """
    path = machine.cache_folder() / folder / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    built = build()
    with suppress(OSError, BonsaiError):  # Without a cache, the next start compiles again.
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(hashlib.sha256(built).digest() + built)
    return built
