"""Compile every kernel with Apple's compiler, which needs Xcode but no GPU.

python -m scripts.compile_metal
"""

import subprocess
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import mlx.core as mx

from bonsai_mlx.backends.step import Span
from bonsai_mlx.formats.catalog import SHAPES
from bonsai_mlx.formats.matrix import Kind
from bonsai_mlx.formats.synthetic import random_checkpoint
from bonsai_mlx.metal import probes
from bonsai_mlx.metal.backend import MetalBackend
from bonsai_mlx.metal.gpu import Gpu
from bonsai_mlx.metal.ops import Variant
from bonsai_mlx.metal.tuning import CHOICES, varied
from bonsai_mlx.model.network import Network
from tests.emulator.generated import export

PRELUDE = '#include "mlx/backend/metal/kernels/utils.h"\n'  # MLX puts this before each kernel.
HEADERS = Path(mx.__file__).with_name("include")
COMPILER = ["xcrun", "-sdk", "macosx", "metal", f"-I{HEADERS}", "-x", "metal", "-c", "-"]


class Collector(Gpu):
    """Keeps the source that MLX generates for each launch, and runs nothing."""

    lazy = False

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[str, str] = {}

    def create(self, **definition: Any) -> Any:
        kernel = super().create(**definition)

        def call(inputs: list[mx.array], **launch: Any) -> list[mx.array]:
            self.sources[export(kernel, inputs, launch)] = definition["name"]
            return list(map(mx.zeros, launch["output_shapes"], launch["output_dtypes"]))

        return call


def generated_sources() -> dict[str, str]:
    gpu, config = Collector(), replace(SHAPES["1.7b"], layers=1, vocabulary=333)
    variants = {varied(Variant(), choice) for choices in CHOICES.values() for choice in choices}
    probes.run_probes(gpu)
    for kind, variant in product((Kind.BINARY, Kind.TERNARY), variants):
        checkpoint = random_checkpoint("model", config, kind)
        if variant == Variant():
            dense = random_checkpoint("model", config, Kind.BF16).tensors["token_embd"]
            checkpoint = replace(checkpoint, tensors={**checkpoint.tensors, "token_embd": dense})
        network = Network(checkpoint, MetalBackend(config, gpu, variant))
        for tokens, kv_bits in product((1, 16), (16, 8, 4)):
            network.run([Span(0, tokens, tokens, (0,), kv_bits)], [0] * tokens)
    return gpu.sources


if __name__ == "__main__":
    for text, name in generated_sources().items():
        print(name, flush=True)
        for language in (["-std=metal3.1"], []):  # The oldest that MLX uses, and this Mac's.
            command = [*COMPILER, *language, "-o", "/dev/null"]
            subprocess.run(command, input=PRELUDE + text, text=True, check=True)
