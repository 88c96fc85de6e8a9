"""The scheduler, which picks each step's work: continuous batching, with chunked prefill."""

import time
from collections import deque
from itertools import product
from typing import NamedTuple

from bonsai_mlx.backends.protocol import StepLimits
from bonsai_mlx.backends.state import MAX_PENDING, PAGE, Precision
from bonsai_mlx.backends.step import Span
from bonsai_mlx.engine.cache.manager import KVCacheManager, PrecisionPolicy
from bonsai_mlx.engine.request import Request
from bonsai_mlx.models.config import Config

MAX_RUNNING = 32
_SHORTEST_CHUNK = 32  # Fewer tokens leave a GPU's cores idle, and so take about as long.


class TokenBudget:
    """How many tokens a step may hold. A late position counts as several, as it attends to more."""

    def __init__(self, limits: StepLimits, config: Config) -> None:
        self.tokens = limits.tokens
        per_key = 2 * config.heads * config.head_dim  # Multiply-adds, for its score and its value.
        self._unit_cost_until = limits.attention // (per_key * limits.tokens)

    def token_cost(self, position: int) -> int:
        """Return what a token here counts as: a power of two, so that chunks fill tiles."""
        cost = 1
        while position > cost * self._unit_cost_until and self.tokens > cost * _SHORTEST_CHUNK:
            cost *= 2
        return cost


class Work(NamedTuple):
    """A request's share of a step."""

    request: Request
    start: int
    ids: list[int]  # The request's tokens from `start` on, and after them any draft.
    drafted: int = 0
    replayed: int = 0  # Accepted tokens that the last step left pending; see `Span`.
    pending: int = 0  # Last tokens that this step leaves pending. Both are 0 without a slot.

    @classmethod
    def of(cls, request: Request, room: int) -> "Work":
        """Take the request's next tokens, at most `room` of them, up to any snapshot that is due.

        The step that reaches a snapshot should end with MAX_PENDING pending tokens. They must all
        be in that one step, so an earlier step stops before the first of them.
        """
        start, pending = request.computed, 0
        stop = min(start + room, len(request.tokens))
        if request.snapshots_due:
            due = request.snapshots_due[0]
            if stop >= due:
                stop, pending = due, min(MAX_PENDING, due - start)
            elif start < due - MAX_PENDING:
                stop = min(stop, due - MAX_PENDING)
        replayed = start - request.slot.committed if request.slot else 0
        return cls(request, start, request.tokens[start:stop], 0, replayed, pending)

    def with_draft(self, draft: list[int]) -> "Work":
        """Append a draft. Its tokens stay pending, since recurrent state cannot be cut back."""
        pending = len(draft) if self.request.slot else 0
        return self._replace(ids=self.ids + draft, drafted=len(draft), pending=pending)

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    @property
    def span(self) -> Span:
        request, start, stop = self.request, self.start, self.stop
        outputs = max(0, stop - max(request.next_output, start))
        pages, slot = request.page_numbers(stop), request.slot.number if request.slot else 0
        recurrent = slot, self.replayed, self.pending
        return Span(
            start, stop, outputs, pages, request.precision, *recurrent, request.image_tokens
        )


def predict_next(plan: list[Work]) -> list[Work]:
    """Return the next step's work, supposing that each request in `plan` gains just one token.

    The tokens are not known yet, so they are zeros. If any request cannot do so, the list is empty.
    """
    for work in plan:
        if work.stop != len(work.request.tokens) or work.stop + 1 >= work.request.limit:
            return []
    return [Work(work.request, work.stop, [0], replayed=work.pending) for work in plan]


class Scheduler:
    """Decides what goes into each step, and which requests hold pages.

    Decoding requests go first, and prompts get what is left of the token budget. When pages run
    out, a request preempts paused requests and then younger requests, which are recomputed later.
    So the oldest request always moves on, and none fails for lack of memory.
    """

    def __init__(
        self, cache_manager: KVCacheManager, policy: PrecisionPolicy, budget: TokenBudget
    ) -> None:
        self.requests: list[Request] = []  # Oldest first.
        self._cache_manager, self._pool = cache_manager, cache_manager.pool
        self._policy, self._budget = policy, budget
        # A step has one KV precision, and gives either logits or states. Requests that agree in
        # both form a group, and the groups take turns.
        self._groups = deque(product(Precision, (False, True)))
        self._oldest_first = dict.fromkeys(self._groups, False)

    def drop_finished(self) -> None:
        """Release the state of requests that are done, and of those whose slot is dirty."""
        for request in [request for request in self.requests if request.done]:
            self.requests.remove(request)
            self._cache_manager.release(request)
        for request in self.requests:
            if request.slot and request.slot.dirty:  # The request resumes from a snapshot.
                self._cache_manager.release(request)

    def forget_all_state(self) -> None:
        """Drop all pages and slots, whatever state the bookkeeping is in."""
        for request in self.requests:
            request.forget_state()
        self._pool.reset()

    def schedule(self) -> list[Work]:
        """Choose the next step's work, and see that its requests hold pages."""
        ready = [r for r in self.requests if not (r.paused or r.waits_for_fork)]
        precision = self._policy.choose(self._pool.held_bytes / self._pool.capacity)
        for request in ready:
            if request.admitted_at is None:
                request.precision = precision
        for _ in range(len(self._groups)):
            self._groups.rotate()
            group = [r for r in ready if (r.precision, r.wants_states) == self._groups[0]]
            if group and (plan := self._schedule_group(group, ready)):
                return plan
        return []

    def reserve(self, request: Request, positions: int) -> int:
        """Add one page, if it is needed and there is room. Return how many `positions` fit."""
        if positions > len(request.pages) * PAGE:
            self._pool.extend(request.pages, request.precision)
        return min(positions, len(request.pages) * PAGE)

    def _schedule_group(self, group: list[Request], ready: list[Request]) -> list[Work]:
        plan: list[Work] = []
        for request in group:
            if request.decoding and len(plan) < self._budget.tokens and self._make_room(request):
                plan.append(Work.of(request, 1))
        left = self._budget.tokens - len(plan)
        if plan:  # Prefill goes in small chunks, so that it does not stall the decoding requests.
            left = min(left, max(1, self._budget.tokens // 4))
        if prompts := [r for r in group if not r.decoding]:
            # No prompt is admitted while the oldest prompt, in any group, still waits for memory.
            oldest = next(r for r in ready if not r.decoding)
            plan += self._schedule_prefill(prompts, left, bool(oldest.pages) or self._admit(oldest))
        return plan

    def _schedule_prefill(self, prompts: list[Request], left: int, admitting: bool) -> list[Work]:
        """Share `left` tokens, shortest prompt first. On alternate steps, the oldest is first."""
        plan, group = [], self._groups[0]
        self._oldest_first[group] = not self._oldest_first[group]
        first = prompts[0] if self._oldest_first[group] else None
        for request in sorted(prompts, key=lambda r: (r is not first, r.uncomputed)):
            if left > 0 and (request.pages or (admitting and self._admit(request))):
                if request.awaited_image(self._budget.tokens):
                    continue
                cost = self._budget.token_cost(request.computed)
                plan.append(Work.of(request, max(1, left // cost)))
                left -= cost * len(plan[-1].ids)
        return plan

    def _admit(self, request: Request) -> bool:
        """Get pages for a whole prompt, preempting only paused requests."""
        if sum(bool(other.pages) and not other.paused for other in self.requests) >= MAX_RUNNING:
            return False
        now = time.perf_counter()
        while not self._cache_manager.admit(request):
            if not self._preempt([]):
                return False
        if request.admitted_at is None:
            request.admitted_at, request.cached = now, request.computed
        return True

    def _make_room(self, request: Request) -> bool:
        """See that a decoding request has a page for its last token, preempting if need be."""
        while self.reserve(request, len(request.tokens)) < len(request.tokens):
            if not self._preempt(self.requests[self.requests.index(request) + 1 :]):
                return False
        return True

    def _preempt(self, younger: list[Request]) -> bool:
        """Release the youngest paused request, or else the last of `younger`, if there is any."""
        paused = [r for r in self.requests if r.paused]
        victims = [r for r in younger + paused if r.pages]
        if victims:
            self._cache_manager.release(victims[-1])
        return bool(victims)
