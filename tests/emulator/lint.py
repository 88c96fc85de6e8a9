"""Looks for what Apple's compiler rejects or reads differently, and ordinary Clang lets pass."""

import re
from functools import cache
from pathlib import Path

import mlx.core as mx

from tests.emulator.generated import STAND_IN, Generated, KernelFault, clang

_TYPE = r"(?:bool|half|float|u?int|u?short|ulong|\w+_t|auto|(?:\w+::)?[A-Z][a-z]\w*)[234]?"
_RULES = {
    "text that is not ASCII": r"[^\x00-\x7f]",
    "a pointer or reference with no address space": (
        rf"(?m)(?:^|[(,;{{])\s*(?:const )?{_TYPE}(?:<[^>]*>)? ?[*&] ?[\w)]"
    ),
    "a C-style vector cast": r"\((?:half|float|u?int|u?short)[234]\)",
    "a lambda": r"[=(,]\s*\[[&=\w, ]*\]\s*[({]",
    "a feature that Metal lacks": r"\b(?:goto|virtual|new|delete|try|throw|long long|std)\b",
    "a feature of C++17": r"\bif constexpr\b|\bauto \[|\binline constexpr\b|<auto\b",
    "a static variable": r"\bstatic\b",
    "a method, which Metal 4.1 wants qualified": r"\bstruct [^{;]*\{[^{}]*\)\s*(?:const\s*)?\{",
    "a derived class": r"\b(?:struct|class) \w+ *:",
    "a reserved name": rf"\b{_TYPE} (?:half|kernel|vertex|fragment|thread|device|constant|main)\b",
}
_OPENCL = """-x clcpp -cl-std=clc++2021 -target spir64 -cl-no-stdinc -fsyntax-only -Werror
    -Xclang -cl-ext=-all,+cl_khr_fp16,+__opencl_c_int64
    -Wno-unknown-attributes -Wno-unknown-pragmas -Wno-undefined-inline"""


def lint(source):
    kernel = Generated.parse(source)
    for fault, pattern in _RULES.items():
        if found := re.search(pattern, kernel.text):
            raise KernelFault(f"{kernel.name} has {fault}: {found[0].strip()!r}")
    if clashes := _declared(kernel.text) & _names_of_mlx():
        raise KernelFault(f"{kernel.name} has a name that MLX uses too: {min(clashes)}")
    if source.count("[[buffer(") > 31:
        raise KernelFault(f"{kernel.name} has over 31 buffers")
    if complaint := clang(_OPENCL.split(), STAND_IN + _as_opencl(kernel)):
        raise KernelFault(
            f"{kernel.name} breaks Metal's rules on types or address spaces:\n{complaint}"
        )


def _declared(text):
    """Return the names declared in the text. Kernels open our namespace beside MLX's names."""
    text = re.sub(r"//.*", "", text)
    names = re.findall(r"(?:#define|struct(?: alignas\(.*\))?|namespace|using) (\w+)", text)
    names += re.findall(r"(?:inline|constexpr|METAL_FUNC)(?: [\w:<>, ]+)? (\w+)\(", text)
    return {*names, *re.findall(r"\w+", " ".join(re.findall(r"enum \{(.*?)\}", text, re.S)))}


@cache
def _names_of_mlx(header="mlx/backend/metal/kernels/utils.h"):
    """Return the names declared by the header that MLX puts before each kernel."""
    text = (Path(mx.__file__).with_name("include") / header).read_text()
    included = map(_names_of_mlx, re.findall(r'#include "(.+)"', text))
    return _declared(text).union(*included) - {"namespace"}


def _as_opencl(kernel):
    """Rewrite a kernel for OpenCL, where it cannot be a template: constants move into its body."""
    found = re.search(r"template <([^>]*)>\n\[\[kernel\]\](.*?\) \{\n)", kernel.text, re.S)
    lines = ""
    for parameter, value in zip(found[1].split(", "), kernel.arguments, strict=True):
        type_, name = parameter.split()
        lines += f"{'using' if type_ == 'typename' else 'constexpr ' + type_} {name} = {value};\n"
    return f"{kernel.text[: found.start()]}__kernel{found[2]}{lines}{kernel.text[found.end() :]}"
