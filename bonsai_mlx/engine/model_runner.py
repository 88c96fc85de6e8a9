"""The model runner, which adds drafts to a step's work and runs the forward pass."""

import time
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bonsai_mlx.backends.step import Span
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.engine.scheduler import Scheduler, Work, predict_next
from bonsai_mlx.engine.speculative.drafter import DRAFT_LENGTHS, StepCosts, StepLoad
from bonsai_mlx.models.network import Network

MAX_DRAFTING = 4  # The largest batch that gets drafts. A larger one has no compute to spare.


class StepOutput(NamedTuple):
    """What a step computed for one request."""

    work: Work
    rows: Floats  # The logits or states that the request wants, one row for each output.
    states: Floats | None = None  # For a drafter: the last layer's states, of every token.


class ModelRunner:
    """Runs steps on the network, and times them to learn which draft lengths save time."""

    def __init__(self, network: Network, scheduler: Scheduler) -> None:
        self._network, self._scheduler = network, scheduler
        self._costs = {count: StepCosts(count) for count in range(1, MAX_DRAFTING + 1)}

    def start(self, plan: list[Work]) -> Callable[[], list[StepOutput]]:
        """Start a step, and return a function that waits for its outputs.

        The step's slots are marked dirty, until `KVCacheManager.advance` records the step.
        """
        decoding = all(len(work.ids) == work.request.uncomputed == 1 for work in plan)
        costs = self._costs.get(len(plan)) if decoding else None
        if costs:
            plan = self._with_drafts(plan, costs)
        for work in plan:
            if work.request.slot:
                work.request.slot.dirty = True
        began, compute = time.perf_counter(), self._launch(plan)

        def wait() -> list[StepOutput]:
            outputs = compute()
            if costs:
                costs.record(sum(work.drafted for work in plan), time.perf_counter() - began)
            return outputs

        return wait

    def _launch(self, plan: list[Work]) -> Callable[[], list[StepOutput]]:
        """Start the forward pass that gives what the requests and their drafters want."""
        network, spans = self._network, [work.span for work in plan]
        ids: list[int] = []
        image_rows: dict[int, Floats] = {}
        for work in plan:
            own = work.request.image_rows(work.start, work.stop)
            image_rows |= {len(ids) + offset: row for offset, row in own.items()}
            ids += work.ids

        def per_request(rows: Floats) -> list[StepOutput]:
            parts = _split(rows, [span.outputs for span in spans])
            return [StepOutput(work, part) for work, part in zip(plan, parts, strict=True)]

        def with_states() -> list[StepOutput]:
            """Run the layers and the head apart, so that drafters get the states in between."""
            whole = [span._replace(outputs=span.stop - span.start) for span in spans]
            joined = network.states(whole, ids, image_rows)
            states = _split(joined, [span.outputs for span in whole])
            wanted = [own[len(own) - s.outputs :] for own, s in zip(states, spans, strict=True)]
            rows = np.concatenate(wanted)
            outputs = per_request(network.logits(rows) if len(rows) else rows)
            return [o._replace(states=own) for o, own in zip(outputs, states, strict=True)]

        if plan[0].request.wants_states:
            return lambda: per_request(network.normalized(network.states(spans, ids)))
        if any(work.request.drafter and work.request.drafter.wants_states for work in plan):
            return with_states
        wait = network.start(spans, ids, self._next_spans(plan), image_rows)
        return lambda: per_request(wait())

    def _with_drafts(self, plan: list[Work], costs: StepCosts) -> list[Work]:
        """Extend each request's work by a draft, within the step's tokens and the free pages."""
        load, drafted = StepLoad(len(plan)), []
        for work in plan:
            request, drafter = work.request, work.request.drafter
            if drafter and not request.snapshots_due:
                spare = self._network.backend.step_limits.tokens - len(plan) - load.drafted
                most = min(request.limit - len(request.tokens) - 1, spare, DRAFT_LENGTHS[-1])
                most = self._scheduler.reserve(request, work.stop + most) - work.stop
                work = work.with_draft(drafter.draft(request.tokens, costs, load, most))
                load = load.plus(work.drafted, drafter)
            drafted.append(work)
        return drafted

    def _next_spans(self, plan: list[Work]) -> list[Span]:
        """Predict the next step, for a GPU to prepare during this step. Its pages are reserved."""
        predicted = predict_next(plan) if self._network.backend.asynchronous else []
        if all(self._scheduler.reserve(work.request, work.stop) == work.stop for work in predicted):
            return [work.span for work in predicted]
        return []


def _split(rows: Floats, counts: list[int]) -> list[Floats]:
    return [rows[stop - n : stop] for n, stop in zip(counts, accumulate(counts), strict=True)]
