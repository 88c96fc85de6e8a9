"""RoPE's tables of cosines and sines, with YaRN's and Llama 3's scaling, and M-RoPE for images.

Nothing here calls libm, whose last bits differ between systems and would change the logits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Context, Decimal, localcontext

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.state import PAGE
from bonsai_mlx.backends.step import ImageTokens, Span
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.fields import Fields

Doubles = NDArray[np.float64]

DECIMAL_CONTEXT = Context(prec=30)

# 2 pi in two parts. The first has so few bits that its whole multiples are exact.
_TAU_HIGH, _TAU_LOW = 6.28125, 0.0019353071795864769
_BETA_FAST, _BETA_SLOW = 32, 1


@dataclass(frozen=True)
class Yarn:
    """YaRN's settings, which stretch the context that a model was trained on by `factor`."""

    factor: float
    original_context: int


class Rope:
    """A model's RoPE table, computed a KV page at a time as positions are first used."""

    def __init__(
        self, dims: int, base: float, yarn: Yarn | None, divisors: Sequence[float] | None
    ) -> None:
        frequencies, self.magnitude = _unscaled_frequencies(base, dims), 1.0
        if divisors:
            frequencies /= divisors
        if yarn:
            factors, self.magnitude = _yarn_scaling(yarn, base, dims)
            frequencies *= factors
        self.frequencies = frequencies.astype(np.float32)
        self._pages: dict[int, Floats] = {}

    def __call__(self, positions: list[int]) -> Floats:
        """Return [positions, rope_dims]: cosines, then sines, both times YaRN's magnitude."""
        return np.array([self._page(at // PAGE)[at % PAGE] for at in positions])

    def multimodal(self, spans: Sequence[Span]) -> Floats:
        """Return the table of M-RoPE, in which the pairs take turns among three positions."""
        positions = np.concatenate([multimodal_positions(span) for span in spans], axis=1)
        tables = [self(axis.tolist()) for axis in positions]
        axis_of_pair = np.arange(len(self.frequencies)) % len(tables)
        result: Floats = np.choose(np.tile(axis_of_pair, 2), tables)
        return result

    def _page(self, index: int) -> Floats:
        if index not in self._pages:
            positions = np.arange(index * PAGE, (index + 1) * PAGE, dtype=np.float64)
            table = np.hstack(_cosine_and_sine(positions[:, None] * self.frequencies))
            self._pages[index] = (table * self.magnitude).astype(np.float32)
        return self._pages[index]


def multimodal_positions(span: Span) -> NDArray[np.int64]:
    """Return each token's position in time, in height and in width, [3, tokens].

    The three are equal for text. An image's tokens share one time, and add their row and their
    column to that time. So an image advances the position only by the longer side of its grid.
    """
    indexes = np.arange(span.start, span.stop)
    shift = sum(_saving(image) for image in span.images if image.stop <= span.start)
    positions = np.tile(indexes - shift, (3, 1))
    for image in span.images:
        if image.start < span.stop and span.start < image.stop:
            inside = (image.start <= indexes) & (indexes < image.stop)
            rows, columns = np.divmod(indexes[inside] - image.start, image.columns)
            offsets = np.stack([np.zeros_like(rows), rows, columns])
            positions[:, inside] = image.start - shift + offsets
            positions[:, indexes >= image.stop] -= _saving(image)
            shift += _saving(image)
    return positions


def _saving(image: ImageTokens) -> int:
    """How many fewer positions than tokens an image takes."""
    return image.rows * image.columns - max(image.rows, image.columns)


def llama3_divisors(rope: Fields, base: float, dims: int, context: int) -> tuple[float, ...]:
    """Return what Llama 3.1's scaling divides each pair's frequency by.

    Pairs with only a few periods within the original context are slowed down. The result is in
    float32, as a GGUF holds it, so that both formats describe the same model.
    """
    factor = rope.get("factor", float)
    few, many = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
    original = rope.get("original_max_position_embeddings", int, context)
    if not (1 <= factor < 1e30 and 0 < few < many < 1e30 and 0 < original < 1e30):
        raise ModelError(
            f"{rope.source}: llama3 RoPE scaling needs a factor of at least 1, an original "
            "context, and 0 < low_freq_factor < high_freq_factor."
        )
    periods = _unscaled_frequencies(base, dims) * (original / math.tau)
    smooth = (np.clip(periods, few, many) - few) / (many - few)
    return tuple((1 / (smooth + (1 - smooth) / factor)).astype(np.float32).tolist())


def _unscaled_frequencies(base: float, dims: int) -> Doubles:
    with localcontext(DECIMAL_CONTEXT):
        log_base = Decimal(base).ln()
        return np.array([float((log_base * -i / dims).exp()) for i in range(0, dims, 2)])


def _yarn_scaling(yarn: Yarn, base: float, dims: int) -> tuple[Doubles, float]:
    """Return a factor for each pair's frequency, and the magnitude of the cosines and sines."""

    def pair_with(periods: int) -> Decimal:
        """The index of the pair that has this many periods within the original context."""
        log_ratio = Decimal(yarn.original_context / (math.tau * periods)).ln()
        return dims * log_ratio / Decimal(base).ln() / 2

    with localcontext(DECIMAL_CONTEXT):
        low = max(math.floor(pair_with(_BETA_FAST)), 0)
        high = min(math.ceil(pair_with(_BETA_SLOW)), dims - 1)
        ramp = np.clip((np.arange(dims // 2) - low) / max(high - low, 0.001), 0, 1)
        return 1 - ramp + ramp / yarn.factor, float(1 + Decimal(yarn.factor).ln() / 10)


def _cosine_and_sine(angles: Doubles) -> tuple[Doubles, Doubles]:
    """Return cosines and sines to 1e-12, by Taylor series between -pi and pi."""
    periods = np.rint(angles / math.tau)
    x = angles - periods * _TAU_HIGH - periods * _TAU_LOW
    square = x * x
    cosine = sine = np.ones_like(x)
    for n in range(26, 0, -2):
        cosine = 1 - square * cosine / (n * (n - 1))
        sine = 1 - square * sine / (n * (n + 1))
    return cosine, sine * x
