"""Drafts from a model's own multi-token prediction (MTP) layer."""

import time
import weakref

import numpy as np

from bonsai_mlx.backends.step import Span
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.sampling.sampler import Sampler
from bonsai_mlx.engine.speculative.drafter import DRAFT_LENGTHS, DraftCost, Drafter
from bonsai_mlx.models.draft_network import DraftNetwork

_MOST_UNREAD = 32  # While no draft is wanted, the layer saves time by reading in batches.


class MtpDrafter(Drafter):
    """Proposes tokens with the MTP layer, which goes on from the model's last states.

    The request's own sampler draws the tokens, so the layer gets the model's random numbers.
    """

    acceptance, window, wants_states = 0.7, 20, True

    def __init__(
        self, layer: DraftNetwork, request: Request, sampler: Sampler, cost: DraftCost
    ) -> None:
        super().__init__(cost)
        self._layer, self._request, self._sampler = layer, weakref.proxy(request), sampler
        self._unread: list[Floats] = []  # States of the positions up to `_stop`.
        self._stop = 0

    def observe(self, states: Floats) -> None:
        computed = self._request.computed
        if self._stop != computed:  # The request was preempted, and resumed elsewhere.
            self._unread = []
        self._unread += list(states)
        self._stop = computed + len(states)
        if len(self._unread) > _MOST_UNREAD:
            self._read(len(self._unread) - 1, outputs=0)  # A proposal starts from the last.

    def propose(self, tokens: list[int], count: int) -> list[int]:
        if not self._unread or self._stop != len(tokens) - 1:
            return []
        if len(self._unread) > DRAFT_LENGTHS[-1] + 1:  # Catching up is no part of a guess's cost.
            self._read(len(self._unread) - 1, outputs=0)
        layer, extended, began = self._layer, list(tokens), time.perf_counter()
        state = self._read(len(self._unread), outputs=1)
        while np.isfinite((logits := layer.logits(state, extended)[0]).max()):
            extended.append(self._sampler.sample(logits, extended))
            if len(extended) == len(tokens) + count:
                break
            span = self._span(len(extended) - 2, len(extended) - 1, outputs=1)
            state = layer.advance(span, layer.normalized(state), extended[-1:])
        self.cost.record((time.perf_counter() - began) / count)
        return extended[len(tokens) :]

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
            rows = self._request.image_rows(start + 1, span.stop + 1)
            predicted = self._layer.advance(span, network.normalized(states), following, rows)
            if not count:
                return predicted

    def _span(self, start: int, stop: int, outputs: int) -> Span:
        request = self._request
        pages = request.page_numbers(stop)
        return Span(start, stop, outputs, pages, request.precision, images=request.image_tokens)
