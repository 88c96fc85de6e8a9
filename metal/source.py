"""Reads a .metal file into the pieces that `mx.fast.metal_kernel` takes.

Each file ends with one ordinary [[kernel]] function. MLX wants only its body and the names of its
buffers, and writes the signature again itself.
"""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).with_name("kernels")

_KERNEL = re.compile(r"template <([^>]*)>\s*\[\[kernel\]\] void\s+\w+\((.*?)\) \{(.*)\}\s*$", re.S)


class Source(NamedTuple):
    header: str
    body: str
    constants: list[str]
    inputs: list[str]
    outputs: list[str]


@cache
def read(name: str) -> Source:
    text = _expanded(f"{name}.metal", set())
    found = _KERNEL.search(text, text.rindex("template <", 0, text.index("[[kernel]]")))
    assert found, f"{name}.metal does not end with a kernel template"
    constants, parameters = (re.findall(r"[^,\s][^,]*", part) for part in found.group(1, 2))
    buffers = [p for p in parameters if "[[" not in p and not p.endswith("_shape")]
    return Source(
        header=text[: found.start()],
        body=found[3],
        constants=[_last_word(constant) for constant in constants],
        inputs=[_last_word(p) for p in buffers if p.startswith("const ")],
        outputs=[_last_word(p) for p in buffers if not p.startswith("const ")],
    )


def version() -> str:
    """A hash that changes with any kernel or with the code that launches it."""
    files = sorted([*FOLDER.glob("*.metal"), *Path(__file__).parent.glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def _last_word(declaration: str) -> str:
    return str(re.findall(r"\w+", declaration)[-1])


def _expanded(file: str, seen: set[str]) -> str:
    """Inline each include once. Comments go, since MLX hashes the text at each launch."""
    if file in seen:
        return ""
    seen.add(file)
    text = re.sub(r"(?m)//.*|^ +", "", (FOLDER / file).read_text())
    return re.sub(r'#include "(.+)"', lambda found: _expanded(found[1], seen), text)
