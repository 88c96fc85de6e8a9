"""Decides what goes into each step, and which requests hold pages."""

import time
from collections import deque
from itertools import product
from typing import NamedTuple

from bonsai_mlx.backends.state import MAX_PENDING, PAGE, Precision
from bonsai_mlx.backends.step import Span
from bonsai_mlx.engine.cache.manager import KVCacheManager
from bonsai_mlx.engine.cache.precision import PrecisionPolicy
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.token_budget import TokenBudget

MAX_RUNNING = 32


class Work(NamedTuple):
    request: Request
    start: int
    ids: list[int]  # Its tokens from `start` on, and after them any draft.
    drafted: int = 0
    replayed: int = 0  # These two are a Span's, and 0 without a slot.
    pending: int = 0

    @classmethod
    def of(cls, r: Request, room: int) -> "Work":
        """Its next tokens. They end where a snapshot is due, with as many pending as can be."""
        start, stop, pending = r.computed, min(r.computed + room, len(r.tokens)), 0
        for due in r.snapshots_due[:1]:
            if stop >= due:
                stop, pending = due, min(MAX_PENDING, due - start)
            elif start < due - MAX_PENDING:
                stop = min(stop, due - MAX_PENDING)
        replayed = start - r.slot.committed if r.slot else 0
        return cls(r, start, r.tokens[start:stop], 0, replayed, pending)

    def with_draft(self, draft: list[int]) -> "Work":
        pending = len(draft) if self.request.slot else 0
        return self._replace(ids=self.ids + draft, drafted=len(draft), pending=pending)

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    @property
    def span(self) -> Span:
        r = self.request
        outputs = max(0, self.stop - max(r.next_output, self.start))
        recurrent = (r.slot.number, self.replayed, self.pending) if r.slot else ()
        return Span(
            self.start, self.stop, outputs, r.page_numbers(self.stop), r.precision, *recurrent
        )


def following(plan: list[Work]) -> list[Work]:
    """The next step's work, if every request in this one gains a token and nothing else.

    The tokens are not known yet, so they are zeros. It is empty if any request would do otherwise.
    """
    for work in plan:
        if work.stop != len(work.request.tokens) or work.stop + 1 >= work.request.limit:
            return []
    return [Work(work.request, work.stop, [0], replayed=work.pending) for work in plan]


class Scheduler:
    """Decoding requests go first. Prompts get what is left: the shortest and the oldest in turn.

    When pages run out, a request takes them from paused requests and then from younger ones, which
    are recomputed later. So the oldest always moves on, and none fails.
    """

    def __init__(
        self, cache_manager: KVCacheManager, policy: PrecisionPolicy, budget: TokenBudget
    ) -> None:
        self.requests: list[Request] = []  # Oldest first.
        self._cache_manager, self._pool = cache_manager, cache_manager.pool
        self._policy, self._budget = policy, budget
        self._turns = deque(product(Precision, (False, True)))
        self._oldest_first = dict.fromkeys(self._turns, False)

    def drop_finished(self) -> None:
        for request in [request for request in self.requests if request.done]:
            self.requests.remove(request)
            self._cache_manager.release(request)
        for request in self.requests:
            if request.slot and request.slot.dirty:  # It resumes from a snapshot.
                self._cache_manager.release(request)

    def forget_pages(self) -> None:
        """Start again with none, whatever state they were in."""
        for request in self.requests:
            request.forget_state()
        self._pool.reset()

    def plan(self) -> list[Work]:
        """Choose the next step's work, and see that it holds pages. Nothing is computed.

        A step has one KV precision and gives either logits or states, so those take turns.
        """
        ready = [request for request in self.requests if not (request.paused or request.early)]
        precision = self._policy.choose(self._pool.held_bytes / self._pool.capacity)
        for request in ready:
            if request.admitted_at is None:
                request.precision = precision
        for _ in range(len(self._turns)):
            self._turns.rotate()
            same = [r for r in ready if (r.precision, r.wants_states) == self._turns[0]]
            if same and (plan := self._plan(same, ready)):
                return plan
        return []

    def reserve(self, request: Request, positions: int) -> int:
        """Take a free page if that many positions need one. Return how many it has room for."""
        if positions > len(request.pages) * PAGE:
            self._pool.extend(request.pages, request.precision)
        return min(positions, len(request.pages) * PAGE)

    def _plan(self, same: list[Request], ready: list[Request]) -> list[Work]:
        """Plan for those of the `ready` requests that are of the `same` kind."""
        plan: list[Work] = []
        for r in same:
            if r.decoding and len(plan) < self._budget.tokens and self._make_room(r):
                plan.append(Work.of(r, 1))
        # Beside requests that decode, a prompt goes in small chunks so as not to stall them.
        left = self._budget.tokens - len(plan)
        left = min(left, max(1, self._budget.tokens // 4)) if plan else left
        if prompts := [r for r in same if not r.decoding]:
            oldest = next(r for r in ready if not r.decoding)  # Of any kind.
            plan += self._plan_prompts(prompts, left, bool(oldest.pages) or self._admit(oldest))
        return plan

    def _plan_prompts(self, prompts: list[Request], left: int, admitting: bool) -> list[Work]:
        """The oldest goes first in every other step. None is admitted while an older one waits."""
        plan, kind = [], self._turns[0]
        self._oldest_first[kind] = not self._oldest_first[kind]
        first = prompts[0] if self._oldest_first[kind] else None
        for r in sorted(prompts, key=lambda r: (r is not first, r.backlog)):
            if left > 0 and (r.pages or (admitting and self._admit(r))):
                cost = self._budget.token_cost(r.computed)
                plan.append(Work.of(r, max(1, left // cost)))
                left -= cost * len(plan[-1].ids)
        return plan

    def _admit(self, r: Request) -> bool:
        if sum(bool(other.pages) and not other.paused for other in self.requests) >= MAX_RUNNING:
            return False
        now = time.perf_counter()
        while not self._cache_manager.admit(r):
            if not self._preempt([]):
                return False
        if r.admitted_at is None:
            r.admitted_at, r.cached = now, r.computed
        return True

    def _make_room(self, r: Request) -> bool:
        while len(r.pages) * PAGE < len(r.tokens) and not self._pool.extend(r.pages, r.precision):
            if not self._preempt(self.requests[self.requests.index(r) + 1 :]):
                return False
        return True

    def _preempt(self, younger: list[Request]) -> bool:
        victims = [r for r in (*younger, *(r for r in self.requests if r.paused)) if r.pages]
        if victims:
            self._cache_manager.release(victims[-1])
        return bool(victims)
