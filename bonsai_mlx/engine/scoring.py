"""The logits of given tokens, and how likely the model finds a given continuation."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.sampling.sampler import log_probabilities


class _Scoring(Request):
    """A request that hands over each position of fixed tokens with its logits."""

    def __init__(self, tokens: list[int], take: Callable[[int, Floats], None], start: int) -> None:
        super().__init__(tokens, start, len(tokens))
        self._take = take

    def accept(self, logits: Floats) -> None:
        self._take(self.next_output, logits)
        self.done = self.done or self.next_output == len(self.tokens) - 1


def all_logits(engine: Engine, ids: list[int]) -> Floats:
    """Return float32 [len(ids), vocabulary]."""
    rows = np.empty((len(ids), len(engine.tokenizer)), np.float32)
    if ids:
        engine.check_lm_head()
        engine.core.complete(_Scoring(ids, rows.__setitem__, 0))
    return rows


def score(engine: Engine, prompt: list[int], continuation: list[int]) -> NDArray[np.float64]:
    """Return the log-probability of each token of the continuation.

    Only the continuation's logits are computed, and no more than a step's are held at once.
    """
    engine.check_length(len(prompt) + len(continuation), room=0)
    scores, first = np.empty(len(continuation)), len(prompt) - 1

    def take(position: int, logits: Floats) -> None:
        scores[position - first] = log_probabilities(logits)[continuation[position - first]]

    if continuation:
        engine.check_lm_head()
        engine.core.complete(_Scoring(prompt + continuation[:-1], take, first))
    return scores
