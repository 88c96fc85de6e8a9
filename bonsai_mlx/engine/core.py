"""Runs steps for all requests together. It has no thread: whoever waits for a request steps."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from bonsai_mlx.backends.state import PAGE, Precision
from bonsai_mlx.backends.step import Span
from bonsai_mlx.base.errors import BonsaiError, ClosedError
from bonsai_mlx.engine.cache.manager import KVCacheManager
from bonsai_mlx.engine.cache.precision import PrecisionPolicy
from bonsai_mlx.engine.model_runner import ModelRunner, StepOutput
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.scheduler import Scheduler, Work
from bonsai_mlx.engine.token_budget import TokenBudget
from bonsai_mlx.models.network import Network

_POLL = 0.005  # Seconds between a waiting thread's looks at what another thread's steps gave it.

Result = TypeVar("Result")


class EngineCore:
    """Any thread may call any method, and Ctrl-C may end any of them at any point.

    Nothing is undone after an interrupt. All bookkeeping happens in `_exclusively`, marked as
    unfinished until it ends. Whoever finds that mark throws every page away, and the requests
    that held some are computed again from their tokens, which gives the same bits.
    """

    def __init__(
        self, network: Network, cache_manager: KVCacheManager, precisions: Sequence[Precision]
    ) -> None:
        self.network, self.pool, self._cache_manager = network, cache_manager.pool, cache_manager
        budget = TokenBudget(network.backend.step_limits, network.config)
        self._scheduler = Scheduler(cache_manager, PrecisionPolicy(precisions), budget)
        self._runner = ModelRunner(network, self._scheduler)
        self._arrivals: deque[Request] = deque()
        self._lock = threading.Lock()  # Only `with` takes it, which no interrupt can split.
        self._locking_process, self._locking_thread = os.getpid(), 0
        self._unfinished = self._closed = False
        self._receiver: Request | None = None  # It is part of the way through taking its logits.

    @property
    def requests(self) -> list[Request]:
        return [r for r in (*self._scheduler.requests, *self._arrivals.copy()) if not r.done]

    def add(self, request: Request) -> None:
        self._arrivals.append(request)

    def cancel(self, request: Request) -> None:
        """Free its pages now, or if a step is running, when that ends."""
        request.done = True
        if not self._lock.locked():
            self._exclusively(lambda: None)

    def complete(self, request: Request) -> None:
        try:
            self.add(request)
            self.run_until(lambda: request.done)
        finally:
            self.cancel(request)
        if request.error:
            raise request.error

    def run_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self.step()

    def step(self) -> bool:
        """Take one step, or wait a moment for another thread's. Return whether there was work."""
        if not self._lock.locked():
            return self._exclusively(self._step)
        self._refuse_deadlock()
        time.sleep(_POLL)
        return True

    def lend_page(self, use: Callable[[Span], Result]) -> Result:
        """Keep steps from running while `use` works the network directly, within this span."""

        def lend() -> Result | None:
            if self._closed or not (held := self.pool.acquire(Precision.F16, [0] * PAGE, 0)):
                return None
            page, slot = held.pages[0].number, held.slot
            result = use(Span(0, PAGE, PAGE, (page,), slot=slot.number if slot else 0))
            self.pool.retire(held.pages, slot, [])
            return result

        self._refuse_deadlock()
        if (result := self._exclusively(lend)) is None:
            full = BonsaiError("The KV memory is full; finish or close the open replies first.")
            raise ClosedError if self._closed else full
        return result

    def close(self) -> None:
        """Free the pages and the weights once any step has ended. Every request fails."""

        def release() -> None:
            if not self._closed:
                for request in self.requests:
                    request.fail(ClosedError())
                self._scheduler.drop_finished()
                self.pool.reset()
                self._closed = True
                self.network.close()

        self._refuse_deadlock()
        self._exclusively(release)

    def _refuse_deadlock(self) -> None:
        if self._receiver and self._lock.locked() and self._locking_thread == threading.get_ident():
            raise BonsaiError("A logits processor cannot use the model that called it.")
        if self._lock.locked() and self._locking_process != os.getpid():
            raise BonsaiError(
                "This process was forked while another thread was using the model. "
                "Load the model again here, or start processes with the spawn method."
            )

    def _exclusively(self, job: Callable[[], Result]) -> Result:
        process, thread = os.getpid(), threading.get_ident()
        with self._lock:
            self._locking_process, self._locking_thread = process, thread
            if self._unfinished:
                self._start_afresh()
            self._unfinished = True
            self._tidy()
            result = job()
            self._tidy()
            self._unfinished = False
            return result

    def _start_afresh(self) -> None:
        self._unfinished = True
        if self._receiver:
            self._receiver.fail(BonsaiError("The reply was interrupted."))
            self._receiver = None
        if not self._closed:
            self._scheduler.forget_pages()

    def _tidy(self) -> None:
        while self._arrivals:  # A request is never in neither place.
            if self._arrivals[0] not in self._scheduler.requests[-1:]:
                self._scheduler.requests.append(self._arrivals[0])
            self._arrivals.popleft()
        for request in self.requests if self._closed else ():
            request.fail(ClosedError())
        self._scheduler.drop_finished()

    def _step(self) -> bool:
        plan: list[Work] = []
        try:
            if not (plan := self._scheduler.plan()):
                return False
            wait = self._runner.start(plan)
            self._unfinished = False  # Most interrupts land in the wait, and cost no cached page.
            outcomes = wait()
            self._unfinished = True
            for outcome in outcomes:
                self._deliver(outcome)
        except Exception as error:
            self._receiver = None
            self._start_afresh()
            for request in [work.request for work in plan] or self._scheduler.requests:
                if not request.done:
                    request.fail(error)
        return True

    def _deliver(self, outcome: StepOutput) -> None:
        work, rows, states = outcome
        r, stop = work.request, work.stop - len(rows)
        self._receiver = r
        try:
            for row in rows:
                # A drafted token stands exactly when it is the one that was drawn.
                if r.done or r.tokens[stop] != work.ids[stop - work.start]:
                    break
                r.accept(row)
                r.next_output = stop = stop + 1
        except Exception as error:  # One request's trouble is its own.
            r.fail(error)
        self._receiver = None
        stop = max(stop, work.stop - work.drafted)
        if r.drafter and states is not None:
            r.drafter.observe(states[: stop - work.start])
        self._cache_manager.advance(r, stop, committed=work.stop - work.pending)
