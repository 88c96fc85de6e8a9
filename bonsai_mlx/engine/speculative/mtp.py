"""Drafts from a model's own draft layer, which goes on from the model's states."""

import time
import weakref

import numpy as np

from bonsai_mlx.backends.step import Span
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.sampling.sampler import Sampler
from bonsai_mlx.engine.speculative.drafter import Drafter, Pace
from bonsai_mlx.models.network import DraftNetwork

_MOST_UNREAD = 32  # While no guess is wanted, the layer reads states in batches, which is cheaper.


class MtpDrafter(Drafter):
    """It draws with the request's own sampler, so it faces the same random numbers."""

    acceptance, window, wants_states = 0.7, 20, True

    def __init__(self, layer: DraftNetwork, request: Request, sampler: Sampler, pace: Pace) -> None:
        super().__init__(pace)
        self._layer, self._request, self._sampler = layer, weakref.proxy(request), sampler
        self._unread: list[Floats] = []  # States of the positions up to `_stop`.
        self._stop = 0

    def observe(self, states: Floats) -> None:
        r = self._request
        if self._stop != r.computed:  # It has lost its pages, and resumed elsewhere.
            self._unread = []
        self._unread += list(states)
        self._stop = r.computed + len(states)
        if len(self._unread) > _MOST_UNREAD:
            self._read(len(self._unread) - 1, outputs=0)  # The last may be wanted for a guess.

    def guess(self, tokens: list[int], count: int) -> list[int]:
        if not self._unread or self._stop != len(tokens) - 1:
            return []
        layer, guessed, began = self._layer, list(tokens), time.perf_counter()
        state = self._read(len(self._unread), outputs=1)
        while np.isfinite(logits := layer.logits(state)[0]).all():
            guessed.append(self._sampler.choose(logits, guessed))
            if len(guessed) == len(tokens) + count:
                break
            span = self._span(len(guessed) - 2, len(guessed) - 1, outputs=1)
            state = layer.advance(span, layer.normalized(state), guessed[-1:])
        self.pace.clock((time.perf_counter() - began) / count)
        return guessed[len(tokens) :]

    def _read(self, count: int, outputs: int) -> Floats:
        """Take the oldest unread states into the layer's keys and values, a step at a time."""
        network = self._layer.network
        while True:
            taken = min(count, network.backend.step_limits.tokens)
            start = self._stop - len(self._unread)
            states, self._unread = np.array(self._unread[:taken]), self._unread[taken:]
            count -= taken
            span = self._span(start, start + taken, 0 if count else outputs)
            following = self._request.tokens[start + 1 : span.stop + 1]
            guessed = self._layer.advance(span, network.normalized(states), following)
            if not count:
                return guessed

    def _span(self, start: int, stop: int, outputs: int) -> Span:
        r = self._request
        return Span(start, stop, outputs, r.page_numbers(stop), r.precision)
