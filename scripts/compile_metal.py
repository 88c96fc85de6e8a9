"""Compile every kernel with Apple's compiler, which needs Xcode but no GPU.

python -m scripts.compile_metal [--tensor-unit]

The flag adds the kernels for an M5's tensor unit, which needs the SDK of macOS 26.2 or later.
"""

import argparse
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import mlx.core as mx

from bonsai_mlx.backends.gpu.backend import GpuBackend
from bonsai_mlx.backends.gpu.encoder import GpuEncoderOps
from bonsai_mlx.backends.gpu.tuning import probes
from bonsai_mlx.backends.gpu.tuning.choices import variants_to_check
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.backends.step import Span
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.metal import KERNELS
from bonsai_mlx.metal.device import MetalDevice
from bonsai_mlx.models.loading.synthetic import random_checkpoint
from bonsai_mlx.models.network import Network
from bonsai_mlx.models.published_shapes import HYBRID_SHAPES, SHAPES
from tests.emulator.generated import export
from tests.random_vision import encoded, random_pixels, random_tower

PRELUDE = '#include "mlx/backend/metal/kernels/utils.h"\n'  # MLX puts this before each kernel.
HEADERS = Path(mx.__file__).with_name("include")
COMPILER = ["xcrun", "-sdk", "macosx", "metal", f"-I{HEADERS}", "-x", "metal", "-c", "-"]
LANGUAGES: list[list[str]] = [["-std=metal3.1"], []]  # The oldest that MLX uses, and this Mac's.
TENSOR_LANGUAGES = [["-std=metal4.0", "-mmacosx-version-min=26.2"]]


class Collector(MetalDevice):
    """Keeps the source that MLX generates for each launch, and runs nothing."""

    lazy = False

    def __init__(self) -> None:
        super().__init__(KERNELS)
        self.sources: dict[str, str] = {}

    def create(self, **definition: Any) -> Any:
        kernel = super().create(**definition)

        def call(inputs: list[mx.array], **launch: Any) -> list[mx.array]:
            self.sources[export(kernel, inputs, launch)] = definition["name"]
            return list(map(mx.zeros, launch["output_shapes"], launch["output_dtypes"]))

        return call


def generated_sources(tensor: bool) -> dict[str, str]:
    device = Collector()
    probes.run_probes(device)
    for matrix in (False, True):
        probes.has_feature(device, matrix=matrix)
    config = replace(SHAPES["1.7b"], layers=1, hidden=512, feed_forward=512, vocabulary=333)
    default = Variant(tensor=tensor, replay=False)
    for qtype in QuantType:
        backend = GpuBackend("metal", config.state, device, sys.maxsize)
        network = Network(random_checkpoint("model", config, qtype), backend)
        variants = variants_to_check(default, every_choice=qtype.low_bit)
        variants.append(replace(default, attention_units=False))
        for variant, tokens, precision in product(variants, (1, 7, 64), Precision):
            backend.variant = variant
            network.run([Span(0, tokens, tokens, (0,), precision)], [0] * tokens)
    hybrid = replace(HYBRID_SHAPES["2-2b"], layers=4, hidden=512, feed_forward=512, vocabulary=333)
    for block in (None, 512):
        backend = GpuBackend("metal", hybrid.state, device, sys.maxsize)
        network = Network(random_checkpoint("hybrid", hybrid, QuantType.TERNARY, block), backend)
        backend.variant = default
        for tokens, precision in product((1, 64), Precision):
            spans = [Span(0, tokens, 1, (n,), precision, n) for n in range(2)]
            network.run(spans, [0] * 2 * tokens)
    for qtype in (QuantType.INT8, QuantType.BF16):
        unchecked = GpuEncoderOps(device, lambda _: default)
        encoded(unchecked, random_tower(qtype=qtype), random_pixels(1, 1))
    return device.sources


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor-unit", action="store_true")
    for text, name in generated_sources(parser.parse_args().tensor_unit).items():
        print(name, flush=True)
        for language in TENSOR_LANGUAGES if "tensor" in name else LANGUAGES:
            command = [*COMPILER, *language, "-o", "/dev/null"]
            subprocess.run(command, input=PRELUDE + text, text=True, check=True)
