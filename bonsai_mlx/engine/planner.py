"""Decides what goes into each step, and which requests hold pages."""

import time
from collections import deque
from typing import NamedTuple

from bonsai_mlx.backends.step import PAGE, Span, pages_for
from bonsai_mlx.engine.pages import PagePool
from bonsai_mlx.engine.precision import Precision
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.speculation import StepCosts

MAX_RUNNING = 32


class Work(NamedTuple):
    request: Request
    ids: list[int]  # Its next tokens, and after them any draft.
    drafted: int = 0

    @property
    def span(self) -> Span:
        r = self.request
        stop = r.computed + len(self.ids)
        pages = tuple(page.number for page in r.pages[: pages_for(stop)])
        return Span(r.computed, stop, max(0, stop - r.next_output), pages, r.kv_bits)


class Planner:
    """Decoding requests go first. Prompts get what is left: the shortest and the oldest in turn.

    When pages run out, a request takes them from paused requests and then from younger ones, which
    are recomputed later. So the oldest always moves on, and none fails.
    """

    def __init__(self, pool: PagePool, precision: Precision, step_tokens: int) -> None:
        self.requests: list[Request] = []  # Oldest first.
        self.costs = StepCosts()
        self._pool, self._precision, self._step_tokens = pool, precision, step_tokens
        self._turns = deque((16, 8, 4))
        self._oldest_first = False

    def drop_finished(self) -> None:
        for request in [request for request in self.requests if request.done]:
            self.requests.remove(request)
            self._take_pages(request)

    def plan(self) -> list[Work]:
        """A step has one KV precision, so they take turns."""
        ready = [request for request in self.requests if not request.paused]
        bits = self._precision.choose(self._pool.held_bytes / self._pool.capacity)
        for request in ready:
            if request.admitted_at is None:
                request.kv_bits = bits
        for _ in range(len(self._turns)):
            self._turns.rotate()
            same = [request for request in ready if request.kv_bits == self._turns[0]]
            if same and (plan := self._plan(same)):
                return plan
        return []

    def following(self, plan: list[Work]) -> list[Span]:
        """The next step's spans, if every request in this one gains a token and nothing else."""
        spans = []
        for work in plan:
            r, stop = work.request, work.request.computed + len(work.ids)
            room = len(r.pages) * PAGE > stop or self._pool.extend(r.pages, r.kv_bits)
            if stop != len(r.tokens) or stop + 1 >= r.limit or not room:
                return []
            pages = tuple(page.number for page in r.pages[: pages_for(stop + 1)])
            spans.append(Span(stop, stop + 1, 1, pages, r.kv_bits))
        return spans

    def _plan(self, ready: list[Request]) -> list[Work]:
        plan: list[Work] = []
        for r in ready:
            if r.pages and r.backlog == 1 and len(plan) < self._step_tokens and self._make_room(r):
                plan.append(Work(r, r.tokens[-1:]))
        # Beside requests that decode, a prompt goes in small chunks so as not to stall them.
        left = self._step_tokens - len(plan)
        left = min(left, max(1, self._step_tokens // 4)) if plan else left
        if prompts := [r for r in ready if not r.pages or r.backlog > 1]:
            plan += self._plan_prompts(prompts, left)
        # A batch keeps the arithmetic busy already, so only a lone request drafts.
        return [self._with_draft(plan[0])] if len(plan) == 1 else plan

    def _plan_prompts(self, prompts: list[Request], left: int) -> list[Work]:
        """The oldest is admitted before any other, and goes first in every other step."""
        oldest, plan = prompts[0], []
        admitting = bool(oldest.pages) or self._admit(oldest)
        self._oldest_first = not self._oldest_first
        first = oldest if self._oldest_first else None
        for r in sorted(prompts, key=lambda r: (r is not first, r.backlog)):
            if left and (r.pages or (admitting and self._admit(r))):
                plan.append(Work(r, r.tokens[r.computed : r.computed + left]))
                left -= len(plan[-1].ids)
        return plan

    def _with_draft(self, work: Work) -> Work:
        r = work.request
        if not r.drafter or r.backlog > 1:
            return work
        draft = r.drafter.draft(
            r.tokens, self.costs, min(r.limit - len(r.tokens), self._step_tokens) - 1
        )
        if len(r.tokens) + len(draft) > len(r.pages) * PAGE:
            self._pool.extend(r.pages, r.kv_bits)
        draft = draft[: len(r.pages) * PAGE - len(r.tokens)]
        return Work(r, work.ids + draft, len(draft))

    def _admit(self, r: Request) -> bool:
        if sum(bool(other.pages) and not other.paused for other in self.requests) >= MAX_RUNNING:
            return False
        while not (found := self._pool.acquire(r.kv_bits, r.tokens, r.next_output)):
            if not self._preempt([]):
                return False
        r.pages, r.computed = found
        if r.admitted_at is None:
            r.admitted_at, r.cached = time.perf_counter(), r.computed
        return True

    def _make_room(self, r: Request) -> bool:
        while len(r.pages) * PAGE < len(r.tokens) and not self._pool.extend(r.pages, r.kv_bits):
            if not self._preempt(self.requests[self.requests.index(r) + 1 :]):
                return False
        return True

    def _preempt(self, younger: list[Request]) -> bool:
        victims = [r for r in (*younger, *(r for r in self.requests if r.paused)) if r.pages]
        if victims:
            self._take_pages(victims[-1])
        return bool(victims)

    def _take_pages(self, request: Request) -> None:
        pages, request.pages, request.computed = request.pages, [], 0
        self._pool.release(pages)
