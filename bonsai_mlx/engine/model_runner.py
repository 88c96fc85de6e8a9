"""Runs a planned step on the network, with any drafts that promise to pay."""

import time
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bonsai_mlx.backends.step import Span
from bonsai_mlx.engine.scheduler import Scheduler, Work, following
from bonsai_mlx.engine.speculative.drafter import LENGTHS, Load, StepCosts
from bonsai_mlx.formats.matrix import Floats
from bonsai_mlx.models.network import Network

MAX_DRAFTING = 4  # A larger batch keeps the arithmetic busy already.


class StepOutput(NamedTuple):
    work: Work
    rows: Floats  # What its request wants, for the span's outputs.
    states: Floats | None = None  # For a drafter that wants them: the last layer's, of every token.


class ModelRunner:
    def __init__(self, network: Network, scheduler: Scheduler) -> None:
        self._network, self._scheduler = network, scheduler
        self._costs = {count: StepCosts(count) for count in range(1, MAX_DRAFTING + 1)}

    def start(self, plan: list[Work]) -> Callable[[], list[StepOutput]]:
        """Return a function that waits for the outcomes. Until they are in, the slots are torn."""
        decoding = all(len(work.ids) == work.request.backlog == 1 for work in plan)
        costs = self._costs.get(len(plan)) if decoding else None
        if costs:
            plan = self._with_drafts(plan, costs)
        for work in plan:
            if work.request.slot:
                work.request.slot.dirty = True
        began, compute = time.perf_counter(), self._launch(plan)

        def wait() -> list[StepOutput]:
            outcomes = compute()
            if costs:
                costs.record(sum(work.drafted for work in plan), time.perf_counter() - began)
            return outcomes

        return wait

    def _launch(self, plan: list[Work]) -> Callable[[], list[StepOutput]]:
        network, spans = self._network, [work.span for work in plan]
        ids = [token for work in plan for token in work.ids]

        def shared_out(rows: Floats) -> list[StepOutput]:
            return list(map(StepOutput, plan, _split(rows, [span.outputs for span in spans])))

        def by_way_of_states() -> list[StepOutput]:
            whole = [span._replace(outputs=span.stop - span.start) for span in spans]
            states = _split(network.states(whole, ids), [span.outputs for span in whole])
            wanted = [own[len(own) - s.outputs :] for own, s in zip(states, spans, strict=True)]
            rows = np.concatenate(wanted)
            outcomes = shared_out(network.logits(rows) if len(rows) else rows)
            return [o._replace(states=own) for o, own in zip(outcomes, states, strict=True)]

        if plan[0].request.wants_states:
            return lambda: shared_out(network.normalized(network.states(spans, ids)))
        if any(work.request.drafter and work.request.drafter.wants_states for work in plan):
            return by_way_of_states
        wait = network.start(spans, ids, self._next_spans(plan))
        return lambda: shared_out(wait())

    def _with_drafts(self, plan: list[Work], costs: StepCosts) -> list[Work]:
        load, drafted = Load(len(plan)), []
        for work in plan:
            r = work.request
            if r.drafter and not r.snapshots_due:
                spare = self._network.backend.step_limits.tokens - len(plan) - load.drafted
                most = min(r.limit - len(r.tokens) - 1, spare, LENGTHS[-1])
                most = self._scheduler.reserve(r, work.stop + most) - work.stop
                work = work.with_draft(r.drafter.draft(r.tokens, costs, load, most))
                load = load.plus(
                    work.drafted, r.drafter.acceptance, r.drafter.pace.seconds_per_token
                )
            drafted.append(work)
        return drafted

    def _next_spans(self, plan: list[Work]) -> list[Span]:
        """A guess at the next step, for a GPU to prepare. Its pages are reserved now."""
        guess = following(plan) if self._network.backend.asynchronous else []
        if all(self._scheduler.reserve(work.request, work.stop) == work.stop for work in guess):
            return [work.span for work in guess]
        return []


def _split(rows: Floats, counts: list[int]) -> list[Floats]:
    return [rows[stop - n : stop] for n, stop in zip(counts, accumulate(counts), strict=True)]
