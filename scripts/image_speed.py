"""Time one step of an image model's transformer, beside its products alone in float32 BLAS.

    OPENBLAS_NUM_THREADS=1 python -m scripts.image_speed FOLDER

Both run on one thread, and are counted in CPU seconds.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from bonsai_mlx import registry
from bonsai_mlx.image import encoder
from bonsai_mlx.image.pack import open_pack
from bonsai_mlx.image.request import CELL
from bonsai_mlx.models.flux2 import FEATURES, HEAD, Flux2, Flux2Config

RNG = np.random.default_rng(0)


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def blas_seconds(config: Flux2Config, tokens: int) -> float:
    """A double block's products add up to a single one's, so one block stands for all."""

    def fastest(rows: int, inner: int, columns: int) -> float:
        x, weights = (RNG.random((count, inner), np.float32) for count in (rows, columns))
        out = np.zeros((rows, columns), np.float32)
        return min(seconds(lambda: np.matmul(x, weights.T, out=out)) for _ in range(2))

    d = config.width
    matrices = fastest(tokens, d, 9 * d) + fastest(tokens, 4 * d, d)
    attention = config.heads * (fastest(tokens, HEAD, tokens) + fastest(tokens, tokens, HEAD))
    return (config.double_blocks + config.single_blocks) * (matrices + attention)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--short", action="store_true", help="only five blocks")
    arguments = parser.parse_args()

    part, side = open_pack(arguments.folder).transformer, arguments.size // CELL
    config = replace(part.config, double_blocks=1, single_blocks=4)
    config = config if arguments.short else part.config
    ops = registry.usable(arguments.backend).array_ops(1, arguments.exact)
    transformer = Flux2(config, part.read, ops)
    latents = RNG.standard_normal((side, side, FEATURES), np.float32)
    text = RNG.standard_normal((encoder.ROWS, config.text_width), np.float32)
    ours = seconds(lambda: transformer.velocity(latents, text, 1, lambda *_: None))
    theirs = blas_seconds(config, encoder.ROWS + side**2)
    print(f"{ops.name}: {ours:.1f} s. BLAS: {theirs:.1f} s, {theirs / ours:.2f} times as long.")


if __name__ == "__main__":
    main()
