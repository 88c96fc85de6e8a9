"""How likely the model finds a given continuation."""

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.sampling.sampler import log_probabilities
from bonsai_mlx.formats.matrix import Floats


def score(engine: Engine, prompt: list[int], continuation: list[int]) -> NDArray[np.float64]:
    """Only the continuation's logits are computed, and no more than a step's are held at once."""
    engine.check_length(len(prompt) + len(continuation), room=0)
    scores, first = np.empty(len(continuation)), len(prompt) - 1

    def take(position: int, logits: Floats) -> None:
        scores[position - first] = log_probabilities(logits)[continuation[position - first]]

    if continuation:
        engine.score(prompt + continuation[:-1], take, first)
    return scores
