"""Drafts from a smaller model with the same vocabulary."""

import time

from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.sampler import Sampler
from bonsai_mlx.engine.scheduler import Scheduler
from bonsai_mlx.engine.speculation import LENGTHS, Drafter
from bonsai_mlx.formats.matrix import Floats


class ModelDrafter(Drafter):
    """It draws with the request's own sampler, so both models face the same random numbers."""

    def __init__(self, scheduler: Scheduler, context: int, sampler: Sampler) -> None:
        super().__init__()
        self._scheduler, self._context, self._sampler = scheduler, context, sampler
        self._read, self._seconds_to_read = 0, 0.0  # Tokens so far, and the time for one more.

    def seconds_to_catch_up(self, tokens: list[int]) -> float:
        return (len(tokens) - self._read - 1) * self._seconds_to_read

    def guess(self, tokens: list[int], count: int) -> list[int]:
        if len(tokens) + count > self._context:
            return []
        request, start = _Continuation(tokens, count, self._sampler), time.perf_counter()
        self._scheduler.complete(request)
        seconds = time.perf_counter() - start
        if self._read and len(tokens) - self._read <= 1 + LENGTHS[-1]:
            self.clock(seconds / count)
        else:
            self._seconds_to_read = seconds / (len(tokens) - request.cached)
        self._read = len(tokens)
        return request.tokens[len(tokens) :]


class _Continuation(Request):
    def __init__(self, tokens: list[int], count: int, sampler: Sampler) -> None:
        super().__init__(list(tokens), len(tokens) - 1, len(tokens) + count)
        self._sampler = sampler

    def accept(self, logits: Floats) -> None:
        self.tokens.append(self._sampler.choose(logits, self.tokens))
        self.done = len(self.tokens) == self.limit
