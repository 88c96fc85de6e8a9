"""Parses a kernel's file into the pieces from which a device writes its own entry point.

Each kernel's file ends with one ordinary [[kernel]] function template.
"""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

_KERNEL = re.compile(r"template <([^>]*)>\s*\[\[kernel\]\] void\s+\w+\((.*?)\) \{(.*)\}\s*$", re.S)


class KernelSource(NamedTuple):
    """A parsed kernel. `header` is all that comes before the kernel, with includes expanded."""

    header: str
    body: str
    constants: list[str]
    inputs: list[str]
    outputs: list[str]
    shaped: list[str]  # The inputs that are followed by their shape.
    parameters: list[str]  # As declared.


@cache
def read(folders: tuple[Path, ...], name: str) -> KernelSource:
    """Parse the kernel of this name, from the first of these folders that has it."""
    text = _expanded(folders, f"{name}.*", set())
    found = _KERNEL.search(text, text.rindex("template <", 0, text.index("[[kernel]]")))
    assert found, f"{name} does not end with a kernel template"
    constants, parameters = (re.findall(r"[^,\s][^,]*", part) for part in found.group(1, 2))
    buffers = [p for p in parameters if "[[" not in p and not p.endswith("_shape")]
    return KernelSource(
        header=text[: found.start()],
        body=found[3],
        constants=[_last_word(constant) for constant in constants],
        inputs=[_last_word(p) for p in buffers if p.startswith("const ")],
        outputs=[_last_word(p) for p in buffers if not p.startswith("const ")],
        shaped=[_last_word(p)[: -len("_shape")] for p in parameters if p.endswith("_shape")],
        parameters=parameters,
    )


@cache
def version(*folders: Path) -> str:
    """A hash that changes with any file in these folders, or with the code that launches them."""
    found = (path for folder in (*folders, Path(__file__).parent) for path in folder.rglob("*.*"))
    files = (path for path in found if path.suffix != ".pyc")
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(files)))).hexdigest()[:12]


def _last_word(declaration: str) -> str:
    return str(re.findall(r"\w+", declaration)[-1])


def _expanded(folders: tuple[Path, ...], file: str, seen: set[str]) -> str:
    """Return a file with each include inlined once, from any folder or subfolder.

    Comments and indentation are dropped, since MLX hashes the text at each launch.
    """
    if file in seen:
        return ""
    seen.add(file)
    path = next(path for folder in folders for path in folder.rglob(file))
    text = re.sub(r"(?m)//.*|^ +", "", path.read_text())
    return re.sub(r'#include "(.+)"', lambda found: _expanded(folders, found[1], seen), text)
