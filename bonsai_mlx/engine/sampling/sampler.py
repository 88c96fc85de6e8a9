"""The one sampler. With no libm and no stateful generator, a seed means the same everywhere."""

import hashlib
import os
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.engine.sampling.parameters import SamplingParams
from bonsai_mlx.formats.matrix import Floats

Ids = NDArray[np.intp]


class Sampler:
    """Bias and penalties, then the mask, top-k, top-p, min-p and temperature."""

    def __init__(
        self, settings: SamplingParams, prompt_length: int, spare: Sequence[int] = ()
    ) -> None:
        """`spare` are the rows of the logits that stand for no token."""
        self._spare = np.array(spare, np.intp)
        self.settings, self._prompt_length = settings, prompt_length
        self._seed = int.from_bytes(os.urandom(8)) if settings.seed is None else settings.seed

    def choose(
        self, logits: Floats, tokens: Sequence[int], allowed: NDArray[np.bool_] | None = None
    ) -> int:
        """Pick what follows `tokens`. Ties go to the lowest id."""
        s = self.settings
        logits = self._adjusted(logits, tokens)
        if allowed is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):  # argmax finds a NaN if there is one.
            raise ModelError("The model's logits are not finite: its weights are probably damaged.")
        if s.temperature < 1e-6 or s.top_k == 1:
            return best

        ids = top_ids(logits, s.top_k) if s.top_k else self._likely_ids(logits, best)
        gaps = logits[ids].astype(np.float64) - logits[best]
        odds, tempered = _exp(gaps / np.array([[1], [s.temperature]]))
        kept = int(np.count_nonzero(odds >= s.min_p))
        if s.top_p < 1:
            mass = odds.cumsum()
            kept = min(kept, int(mass.searchsorted(s.top_p * mass[-1])) + 1)
        mass = tempered[:kept].cumsum()
        return int(ids[mass.searchsorted(self._uniform(len(tokens)) * mass[-1], side="right")])

    def best(self, logits: Floats, tokens: Sequence[int], count: int) -> Iterator[int]:
        """The `count` tokens that `choose` would rank first if nothing were masked."""
        yield from top_ids(self._adjusted(logits, tokens), count).tolist()

    def usable(self, size: int, allowed: NDArray[np.bool_] | None) -> NDArray[np.bool_]:
        """Which of the logits' rows `choose` could pick."""
        mask = np.ones(size, bool) if allowed is None else allowed.copy()
        mask[self._spare] = False
        return mask

    def _likely_ids(self, logits: Floats, best: int) -> Ids:
        """With no top-k, leave out only tokens whose odds are under e^-24 at either temperature."""
        floor = logits[best] - 24 * max(1, self.settings.temperature)
        return _ranked(logits, np.flatnonzero(logits >= floor))

    def _adjusted(self, logits: Floats, tokens: Sequence[int]) -> Floats:
        s = self.settings
        for_window = s.repetition_penalty != 1 or s.recent_penalty
        for_reply = s.presence_penalty or s.frequency_penalty
        if len(self._spare) or s.logit_bias or for_window or for_reply:
            logits = logits.copy()
            logits[self._spare] = -np.inf
        if s.logit_bias:
            logits[list(s.logit_bias)] += np.array(list(s.logit_bias.values()), np.float32)
        if s.repetition_penalty != 1:
            recent = np.unique(self._window(tokens, s.repeat_last_n))
            seen, penalty = logits[recent], s.repetition_penalty
            logits[recent] = np.where(seen > 0, seen / penalty, seen * penalty)
        if s.recent_penalty:
            size = s.repeat_last_n if s.presence_context_size is None else s.presence_context_size
            logits[np.unique(self._window(tokens, size))] -= s.recent_penalty
        if for_reply:
            present = self._window(tokens, s.presence_context_size)
            counted = self._window(tokens, s.frequency_context_size)
            used = np.union1d(present, counted)
            counts = np.bincount(used.searchsorted(counted), minlength=len(used))
            logits[used] -= (
                s.presence_penalty * np.isin(used, present) + s.frequency_penalty * counts
            )
        return logits

    def _window(self, tokens: Sequence[int], size: int | None) -> Ids:
        """The last `size` tokens. -1 is all of them, and None the reply's."""
        start = self._prompt_length if size is None else 0 if size < 0 else len(tokens) - size
        return np.array(tokens[max(start, 0) :], np.intp)

    def _uniform(self, position: int) -> float:
        """A number in [0, 1) that depends on the seed and the position alone."""
        digest = hashlib.blake2b(f"{self._seed} {position}".encode(), digest_size=8).digest()
        return (int.from_bytes(digest) >> 11) / 2**53


def _exp(x: NDArray[np.float64]) -> NDArray[np.float64]:
    """e^x for x <= 0, by squaring a short series. The reference's exp is ten times slower."""
    small = np.maximum(x, -1024) / 4096
    result: NDArray[np.float64] = 1 + small * (1 + small * (1 / 2 + small / 6))
    for _ in range(12):
        result *= result
    return result


def top_ids(logits: Floats, count: int) -> Ids:
    """Return the ids of the `count` largest logits, best first."""
    # Each of the best `count` blocks holds a logit of at least this floor, so few others pass it.
    peaks = np.maximum.reduceat(logits, np.arange(0, len(logits), 1024))
    pool = peaks if count <= len(peaks) else logits
    rank = max(len(pool) - count, 0)
    return _ranked(logits, np.flatnonzero(logits >= np.partition(pool, rank)[rank]))[:count]


def _ranked(logits: Floats, ids: Ids) -> Ids:
    return ids[np.argsort(-logits[ids], kind="stable")]


def log_probabilities(logits: Floats) -> NDArray[np.float64]:
    """For reports only: NumPy's exp and log may differ between systems in the last place."""
    gaps = logits.astype(np.float64) - logits.max()
    result: NDArray[np.float64] = gaps - np.log(np.exp(gaps).sum())
    return result
