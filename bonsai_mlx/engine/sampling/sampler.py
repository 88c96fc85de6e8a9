"""The sampler and its parameters.

Sampling uses no libm and no stateful generator, so a seed gives the same tokens on every machine.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.engine.option_declarations import MAX_TOKENS, TEMPERATURE, TOP_K, TOP_P

Ids = NDArray[np.intp]


@dataclass(frozen=True)
class SamplingParams:
    """What decides each token of one reply: its options, with every default filled in."""

    max_tokens: int = MAX_TOKENS
    temperature: float = TEMPERATURE
    top_k: int = TOP_K
    top_p: float = TOP_P
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    repeat_last_n: int = 64  # That penalty's window, prompt included, as in llama.cpp. -1 is all.
    recent_penalty: float = 0.0  # A model's own presence penalty, over the same window.
    presence_penalty: float = 0.0  # The user's, over the reply. It replaces `recent_penalty`.
    frequency_penalty: float = 0.0
    # As in mlx-lm, a penalty can be given a window of its own, the prompt included.
    presence_context_size: int | None = None
    frequency_context_size: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False


class Sampler:
    """Draws tokens. The order is bias and penalties, mask, top-k, top-p, min-p, temperature."""

    def __init__(
        self, params: SamplingParams, prompt_length: int, spare: Sequence[int] = ()
    ) -> None:
        """`spare` are the rows of the logits that stand for no token."""
        self._spare = np.array(spare, np.intp)
        self.params, self._prompt_length = params, prompt_length
        self._seed = int.from_bytes(os.urandom(8)) if params.seed is None else params.seed

    def sample(
        self, logits: Floats, tokens: Sequence[int], allowed: NDArray[np.bool_] | None = None
    ) -> int:
        """Pick the token that follows `tokens`, among the `allowed`. Ties go to the lowest id."""
        params = self.params
        logits = self._penalized(logits, tokens)
        if allowed is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):  # argmax finds a NaN if there is one.
            raise ModelError("The model's logits are not finite: its weights are probably damaged.")
        if params.temperature < 1e-6 or params.top_k == 1:
            return best

        ids = top_ids(logits, params.top_k) if params.top_k else self._likely_ids(logits, best)
        gaps = logits[ids].astype(np.float64) - logits[best]
        # The filters see the odds at temperature 1, and the draw sees them tempered.
        odds, tempered = _exp(gaps / np.array([[1], [params.temperature]]))
        kept = int(np.count_nonzero(odds >= params.min_p))
        if params.top_p < 1:
            mass = odds.cumsum()
            kept = min(kept, int(mass.searchsorted(params.top_p * mass[-1])) + 1)
        mass = tempered[:kept].cumsum()
        return int(ids[mass.searchsorted(self._uniform(len(tokens)) * mass[-1], side="right")])

    def top_tokens(self, logits: Floats, tokens: Sequence[int], count: int) -> Iterator[int]:
        """Yield the `count` tokens that `sample` would rank first if nothing were masked.

        This is a generator, so that a constraint which does not read the tokens costs no ranking.
        """
        yield from top_ids(self._penalized(logits, tokens), count).tolist()

    def usable(self, size: int, allowed: NDArray[np.bool_] | None) -> NDArray[np.bool_]:
        """Return a mask of the tokens that `sample` could pick."""
        mask = np.ones(size, bool) if allowed is None else allowed.copy()
        mask[self._spare] = False
        return mask

    def _likely_ids(self, logits: Floats, best: int) -> Ids:
        """With no top-k, leave out only tokens whose odds are under e^-24 at either temperature."""
        floor = logits[best] - 24 * max(1, self.params.temperature)
        return _ranked(logits, np.flatnonzero(logits >= floor))

    def _penalized(self, logits: Floats, tokens: Sequence[int]) -> Floats:
        """Return the logits with bias and penalties, and with the spare rows ruled out."""
        params = self.params
        for_window = params.repetition_penalty != 1 or params.recent_penalty
        for_reply = params.presence_penalty or params.frequency_penalty
        if len(self._spare) or params.logit_bias or for_window or for_reply:
            logits = logits.copy()
            logits[self._spare] = -np.inf
        if params.logit_bias:
            logits[list(params.logit_bias)] += np.array(
                list(params.logit_bias.values()), np.float32
            )
        if params.repetition_penalty != 1:
            recent = np.unique(self._window(tokens, params.repeat_last_n))
            seen, penalty = logits[recent], params.repetition_penalty
            logits[recent] = np.where(seen > 0, seen / penalty, seen * penalty)
        if params.recent_penalty:
            size = (
                params.repeat_last_n
                if params.presence_context_size is None
                else params.presence_context_size
            )
            logits[np.unique(self._window(tokens, size))] -= params.recent_penalty
        if for_reply:
            present = self._window(tokens, params.presence_context_size)
            counted = self._window(tokens, params.frequency_context_size)
            used = np.union1d(present, counted)
            counts = np.bincount(used.searchsorted(counted), minlength=len(used))
            logits[used] -= (
                params.presence_penalty * np.isin(used, present) + params.frequency_penalty * counts
            )
        return logits

    def _window(self, tokens: Sequence[int], size: int | None) -> Ids:
        """Return the last `size` tokens. -1 means all of them, and None means the reply's."""
        if size is None:
            return np.array(tokens[self._prompt_length :], np.intp)
        return np.array(tokens if size < 0 else tokens[max(len(tokens) - size, 0) :], np.intp)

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
    """Return the log-softmax, for reports only: its last bits may differ between systems."""
    gaps = logits.astype(np.float64) - logits.max()
    result: NDArray[np.float64] = gaps - np.log(np.exp(gaps).sum())
    return result
