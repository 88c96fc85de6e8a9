"""Drafts from a smaller model with the same vocabulary."""

import time

from bonsai_mlx.engine.core import EngineCore
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.sampling.sampler import Sampler
from bonsai_mlx.engine.speculative.drafter import LENGTHS, Drafter, Pace
from bonsai_mlx.formats.matrix import Floats


class ModelDrafter(Drafter):
    """It draws with the request's own sampler, so both models face the same random numbers."""

    acceptance, window = 0.8, 10

    def __init__(self, core: EngineCore, context: int, sampler: Sampler, pace: Pace) -> None:
        super().__init__(pace)
        self._core, self._context, self._sampler = core, context, sampler

    def guess(self, tokens: list[int], count: int) -> list[int]:
        if len(tokens) + count > self._context:
            return []
        request, start = _Continuation(tokens, count, self._sampler), time.perf_counter()
        self._core.complete(request)
        seconds = time.perf_counter() - start
        if self.read and len(tokens) - self.read <= 1 + LENGTHS[-1]:
            self.pace.clock(seconds / count)
        else:
            self.pace.seconds_to_read = seconds / (len(tokens) - request.cached)
        self.read = len(tokens)
        return request.tokens[len(tokens) :]


class _Continuation(Request):
    def __init__(self, tokens: list[int], count: int, sampler: Sampler) -> None:
        super().__init__(list(tokens), len(tokens) - 1, len(tokens) + count)
        self._sampler = sampler

    def accept(self, logits: Floats) -> None:
        self.tokens.append(self._sampler.choose(logits, self.tokens))
        self.done = len(self.tokens) == self.limit
