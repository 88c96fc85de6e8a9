"""RoPE's tables, with scaling. Nothing here calls libm, whose last bits differ between systems."""

import math
from decimal import Decimal, localcontext

import numpy as np

from bonsai_mlx.backends.state import PAGE
from bonsai_mlx.formats.matrix import Floats
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.frequencies import PRECISION, Doubles, plain_frequencies

# A full turn in two parts. The first has so few bits that whole multiples of it are exact.
_TURN_HIGH, _TURN_LOW = 6.28125, 0.0019353071795864769
_BETA_FAST, _BETA_SLOW = 32, 1


class Rope:
    def __init__(self, config: Config) -> None:
        self.frequencies, self.magnitude = _frequencies(config)
        self._pages: dict[int, Floats] = {}

    def __call__(self, positions: list[int]) -> Floats:
        """Return [positions, rotary width]: cosines, then sines, both times YaRN's magnitude."""
        return np.array([self._page(at // PAGE)[at % PAGE] for at in positions])

    def _page(self, index: int) -> Floats:
        if index not in self._pages:
            positions = np.arange(index * PAGE, (index + 1) * PAGE, dtype=np.float64)
            table = np.hstack(_cosine_and_sine(positions[:, None] * self.frequencies))
            self._pages[index] = (table * self.magnitude).astype(np.float32)
        return self._pages[index]


def _frequencies(config: Config) -> tuple[Floats, float]:
    size, magnitude = config.rotary, 1.0
    frequencies = plain_frequencies(config.rope_base, size)
    if config.rope_divisors:
        frequencies /= config.rope_divisors
    with localcontext(PRECISION):
        log_base = Decimal(config.rope_base).ln()
        if yarn := config.yarn:

            def pair_that_turns(times: int) -> Decimal:
                return (
                    size * Decimal(yarn.original_context / (math.tau * times)).ln() / log_base / 2
                )

            low = max(math.floor(pair_that_turns(_BETA_FAST)), 0)
            high = min(math.ceil(pair_that_turns(_BETA_SLOW)), size - 1)
            ramp = np.clip((np.arange(size // 2) - low) / max(high - low, 0.001), 0, 1)
            frequencies *= 1 - ramp + ramp / yarn.factor
            magnitude = float(1 + Decimal(yarn.factor).ln() / 10)
    return frequencies.astype(np.float32), magnitude


def _cosine_and_sine(angles: Doubles) -> tuple[Doubles, Doubles]:
    """Taylor series within half a turn of zero, to 1e-12."""
    turns = np.rint(angles / math.tau)
    x = angles - turns * _TURN_HIGH - turns * _TURN_LOW
    square = x * x
    cosine = sine = np.ones_like(x)
    for n in range(26, 0, -2):
        cosine = 1 - square * cosine / (n * (n - 1))
        sine = 1 - square * sine / (n * (n + 1))
    return cosine, sine * x
