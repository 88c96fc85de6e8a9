"""Time a vision tower alone on an image of noise, and report the process's peak memory.

python -m scripts.vision_speed MMPROJ [--tokens 256 1024] [--backend cpu] [--threads N]
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np

from bonsai_mlx import registry
from bonsai_mlx.backends.state import StateLayout
from bonsai_mlx.base import machine
from bonsai_mlx.cli.terminal.console import write_table
from bonsai_mlx.models.loading.vision_formats import from_mmproj
from bonsai_mlx.models.vision_config import MERGE, VisionConfig
from bonsai_mlx.models.vision_tower import VisionTower


def seconds(tower: VisionTower, config: VisionConfig, tokens: int) -> tuple[float, float]:
    """Encode the squarest image of this many tokens. Return the wall time and the CPU time."""
    rows = max(n for n in range(1, math.isqrt(tokens) + 1) if tokens % n == 0)
    side = MERGE * config.patch
    shape = rows * side, tokens // rows * side, 3
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in tower.encode(pixels):
        pass
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mmproj", type=Path)
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()

    checkpoint = from_mmproj(given.mmproj)
    resources = registry.Resources(machine.thread_count(given.threads))
    backend = registry.usable(given.backend).create(StateLayout(1, 1, 128), resources)
    tower = VisionTower(checkpoint.config, checkpoint.read, backend.encoder_ops())
    print(f"{backend.name}, threads: {resources.threads}, weights: {checkpoint.size / 1e6:.0f} MB")
    table = [["tokens", "seconds", "CPU seconds", "peak MB so far"]]
    # The first image loads the weights, so it has one token.
    for name, tokens in [("loading", 1), *((str(n), n) for n in given.tokens)]:
        wall, cpu = seconds(tower, checkpoint.config, tokens)
        table.append([name, f"{wall:.2f}", f"{cpu:.2f}", f"{machine.peak_memory() / 1e6:.0f}"])
    write_table(table)


if __name__ == "__main__":
    main()
