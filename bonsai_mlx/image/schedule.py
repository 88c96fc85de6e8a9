"""The noise that a picture starts from, and how much of it is left after each step."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base.arrays import Floats

Words = NDArray[np.uint32]


def noise(seed: int, features: int, rows: int, columns: int) -> Floats:
    """The values of MLX's `random.normal` for a seed, as [rows, columns, features]."""
    counters = np.arange(features * rows * columns, dtype=np.uint32)
    words = np.concatenate(_threefry(divmod(seed, 2**32), *np.split(counters, 2)))
    below_one = np.float32(1 - 2**-24)
    uniform = np.minimum(words.astype(np.float32) / 2**32, below_one)
    shares = (((1 + below_one) * uniform - below_one).astype(np.float64) + 1) / 2
    values = np.fromiter(map(NormalDist().inv_cdf, shares), np.float32, len(shares))
    return np.ascontiguousarray(values.reshape(features, rows, columns).transpose(1, 2, 0))


def _threefry(key: tuple[int, int], a: Words, b: Words) -> tuple[Words, Words]:
    """Threefry-2x32, of 20 rounds."""
    keys = [*key, key[0] ^ key[1] ^ 0x1BD11BDA]
    a, b = a + keys[0], b + keys[1]
    for block in range(1, 6):
        for bits in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            a += b
            b[:] = (b << bits | b >> 32 - bits) ^ a
        a += keys[block % 3]
        b += (keys[(block + 1) % 3] + block) % 2**32
    return a, b


def noise_levels(steps: int, tokens: int) -> list[float]:
    """The sigmas, from 1 down to 0. Larger pictures and fewer steps linger at the noisy end."""
    shift = 0.00016927 * tokens + 0.45666666  # FLUX.2's fits, for 200 steps and for 10.
    if tokens <= 4300:
        shift += (shift - (8.73809524e-5 * tokens + 1.89833333)) * (steps - 200) / 190
    odds = math.exp(shift)
    return [*(odds / (odds + done / (steps - done)) for done in range(steps)), 0.0]
