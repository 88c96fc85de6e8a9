"""Drafts from a smaller model with the same vocabulary."""

import time

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.engine.core import EngineCore
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.sampling.sampler import Sampler
from bonsai_mlx.engine.speculative.drafter import DRAFT_LENGTHS, DraftCost, Drafter


class ModelDrafter(Drafter):
    """Proposes what the draft model would write.

    The request's own sampler draws the tokens, so both models get the same random numbers.
    """

    acceptance, window = 0.8, 10

    def __init__(self, core: EngineCore, context: int, sampler: Sampler, cost: DraftCost) -> None:
        super().__init__(cost)
        self._core, self._context, self._sampler = core, context, sampler

    def propose(self, tokens: list[int], count: int) -> list[int]:
        if len(tokens) + count > self._context:
            return []
        request, start = _Continuation(tokens, count, self._sampler), time.perf_counter()
        self._core.complete(request)
        seconds = time.perf_counter() - start
        if self.caught_up and len(tokens) - self.caught_up <= 1 + DRAFT_LENGTHS[-1]:
            self.cost.record(seconds / count)
        else:  # Most of the time went into reading the tokens that were new to the draft model.
            self.cost.seconds_to_read = seconds / (len(tokens) - request.cached)
        self.caught_up = len(tokens)
        return request.tokens[len(tokens) :]


class _Continuation(Request):
    """The draft model's request for a few more tokens."""

    def __init__(self, tokens: list[int], count: int, sampler: Sampler) -> None:
        super().__init__(list(tokens), len(tokens) - 1, len(tokens) + count)
        self._sampler = sampler

    def accept(self, logits: Floats) -> None:
        self.tokens.append(self._sampler.sample(logits, self.tokens))
        self.done = len(self.tokens) == self.limit
