"""The source that MLX generates for a launch, got by exporting the call instead of running it."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import ziglang

ZIG = Path(ziglang.__file__).with_name("zig")
STAND_IN = (Path(__file__).parent / "metal.h").read_text()


class KernelFault(AssertionError):
    """The emulator or the lint caught a kernel in a mistake."""


class Generated(NamedTuple):
    text: str  # Without the closing instantiation.
    name: str
    arguments: list[str]  # The template's.
    parameters: list[str]

    @classmethod
    def parse(cls, source):
        text, instance = source.rsplit("\ntemplate [[host_name", 1)
        name, arguments = re.search(r"decltype\((\w+)<(.*?)>\)", instance).groups()
        signature = re.search(r"\[\[kernel\]\] void \w+\(\n(.*?)\) \{\n", text, re.S)[1]
        return cls(text, name, arguments.split(", "), signature.split(",\n"))


def export(kernel, inputs, launch):
    events = []
    mx.export_function(events.append, lambda *given: kernel(inputs=list(given), **launch), *inputs)
    return next(event for event in events if event.get("name") == "CustomKernel")["arguments"][1]


def clang(flags, source):
    """Return Clang's complaints, if it fails."""
    command = [ZIG, "clang", *flags, "-I", Path(__file__).parent, "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    return done.stderr[:3000] if done.returncode else None
