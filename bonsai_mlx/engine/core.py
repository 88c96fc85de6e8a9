"""The engine core: the lock, and the loop of schedule, run and deliver.

The core has no thread of its own. A thread that waits for a request takes the steps, for all
requests together, and other waiting threads poll.

Recovery from an interrupt
--------------------------
Steps run on the user's thread, so Ctrl-C may raise between any two bytecodes, even in a `finally`
block. So no cleanup code can be relied on, and there is none. Instead, a request's tokens are
enough to compute its state again, with the same bits. What an interrupt costs depends on where it
lands:

1. In the wait for the forward pass, as most do. The bookkeeping is consistent then, and the step
   has only written KV beyond what is recorded as computed. The step is simply scheduled again. A
   slot may be half updated, but it is marked dirty, so its request resumes from a snapshot.
2. In the bookkeeping. `_inconsistent` is set before that begins and cleared after it ends, so the
   next holder of the lock finds it set. That thread drops every page and slot, the prefix cache
   included, and the requests are computed again.
3. While a request takes its logits. As in 2, but its parser or grammar may have advanced without
   its tokens, and that cannot be computed again. So that request, the `_receiver`, fails.

An interrupt during the recovery leaves `_inconsistent` set, and the recovery is repeated.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from bonsai_mlx.backends.state import PAGE, Precision
from bonsai_mlx.backends.step import Span
from bonsai_mlx.base.errors import BonsaiError, ClosedError
from bonsai_mlx.engine.cache.manager import KVCacheManager, PrecisionPolicy
from bonsai_mlx.engine.model_runner import ModelRunner, StepOutput
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.scheduler import Scheduler, TokenBudget, Work
from bonsai_mlx.engine.vision.encoder import ImageEncoder
from bonsai_mlx.models.network import Network

_POLL = 0.005  # Seconds that a thread waits before it looks again at another thread's progress.

Result = TypeVar("Result")


class EngineCore:
    """Runs steps for all requests. Any thread may call any method, and be interrupted in it."""

    def __init__(
        self, network: Network, cache_manager: KVCacheManager, precisions: Sequence[Precision]
    ) -> None:
        self.network, self.pool, self._cache_manager = network, cache_manager.pool, cache_manager
        budget = TokenBudget(network.backend.step_limits, network.config)
        self._scheduler = Scheduler(cache_manager, PrecisionPolicy(precisions), budget)
        self._runner = ModelRunner(network, self._scheduler)
        self._image_encoder = ImageEncoder(network, self.pool.shrink)
        self._arrivals: deque[Request] = deque()
        self._lock = threading.Lock()  # Taken only by `with`, so an interrupt cannot leak it.
        self._locking_process, self._locking_thread = os.getpid(), 0
        self._inconsistent = self._closed = False
        self._receiver: Request | None = None  # The request that is taking its logits right now.

    @property
    def requests(self) -> list[Request]:
        """The requests that are not done, oldest first."""
        return [r for r in (*self._scheduler.requests, *self._arrivals.copy()) if not r.done]

    def add(self, request: Request) -> None:
        """Queue a request for the next step, without waiting for the lock."""
        self._arrivals.append(request)

    def cancel(self, request: Request) -> None:
        """End a request. Its pages are freed now, or if a step is running, after that step."""
        request.done = True
        if not self._lock.locked():
            self._exclusively(lambda: None)  # Any job releases the requests that are done.

    def complete(self, request: Request) -> None:
        """Run a request to its end, and raise its error if it fails."""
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
        """Pause all steps while `use` runs the network itself, on the span of one free page."""

        def lend() -> Result | None:
            if self._closed or not (held := self.pool.allocate(Precision.F16, [0] * PAGE, 0)):
                return None  # Raising here would set off `_recover`, which empties the cache.
            page, slot = held.pages[0].number, held.slot
            result = use(Span(0, PAGE, PAGE, (page,), slot=slot.number if slot else 0))
            self.pool.free(held.pages, slot, [])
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
                self._image_encoder.close()
                self.network.close()

        self._refuse_deadlock()
        self._exclusively(release)

    def _refuse_deadlock(self) -> None:
        """Raise if the lock is held forever: by this thread, or by one in a parent process."""
        if self._receiver and self._lock.locked() and self._locking_thread == threading.get_ident():
            raise BonsaiError("A logits processor cannot use the model that called it.")
        if self._lock.locked() and self._locking_process != os.getpid():
            raise BonsaiError(
                "This process was forked while another thread was using the model. "
                "Load the model again here, or start processes with the spawn method."
            )

    def _exclusively(self, job: Callable[[], Result]) -> Result:
        """Run a job under the lock, after recovering from any job that did not finish.

        This is no context manager, since an interrupt could strike in `__enter__` or `__exit__`.
        """
        process, thread = os.getpid(), threading.get_ident()
        with self._lock:
            self._locking_process, self._locking_thread = process, thread
            if self._inconsistent:
                self._recover()
            self._inconsistent = True
            self._update_requests()
            result = job()
            self._update_requests()
            self._inconsistent = False
            return result

    def _recover(self) -> None:
        """Drop all cached and computed state, and fail the request that cannot be recomputed."""
        self._inconsistent = True
        if self._receiver:
            self._receiver.fail(BonsaiError("The reply was interrupted."))
            self._receiver = None
        if not self._closed:
            self._scheduler.forget_all_state()

    def _update_requests(self) -> None:
        """Hand new requests to the scheduler, and release the requests that are done."""
        # An arrival is appended before it is popped, so that an interrupt cannot lose it. The
        # `if` keeps it from being appended twice.
        while self._arrivals:
            if self._arrivals[0] not in self._scheduler.requests[-1:]:
                self._scheduler.requests.append(self._arrivals[0])
            self._arrivals.popleft()
        if self._closed:
            for request in self.requests:
                request.fail(ClosedError())
        self._scheduler.drop_finished()

    def _step(self) -> bool:
        """Run the model once, and then the vision tower for a moment, so that both move on."""
        ran = self._run_model()
        self._inconsistent = False  # An interrupt in the tower loses only its own progress.
        encoded = self._image_encoder.advance([r for r in self._scheduler.requests if not r.done])
        self._inconsistent = True
        return ran or encoded

    def _run_model(self) -> bool:
        plan: list[Work] = []
        try:
            plan = self._scheduler.schedule()
            if not plan:
                return False
            wait = self._runner.start(plan)
            self._inconsistent = False  # An interrupt in the wait spoils only the dirty slots.
            outputs = wait()
            self._inconsistent = True
            for output in outputs:
                self._deliver(output)
        except Exception as error:  # Not an interrupt. A retry would fail again, so requests end.
            self._receiver = None
            self._recover()
            for request in [work.request for work in plan] or self._scheduler.requests:
                if not request.done:
                    request.fail(error)
        return True

    def _deliver(self, output: StepOutput) -> None:
        """Give a request its rows, up to the first rejected draft token, and record the step."""
        work, rows, states = output
        request, stop = work.request, work.stop - len(rows)  # Tokens before `stop` are accepted.
        self._receiver = request
        try:
            for row in rows:
                # Stop at the first drafted token that differs from what the sampler drew.
                if request.done or request.tokens[stop] != work.ids[stop - work.start]:
                    break
                request.accept(row)
                stop += 1
                request.next_output = stop
        except Exception as error:  # This fails only the one request.
            request.fail(error)
        self._receiver = None
        stop = max(stop, work.stop - work.drafted)
        if request.drafter and states is not None:
            request.drafter.observe(states[: stop - work.start])
        request.drop_image_rows(before=work.start - PAGE)  # An MTP drafter lags a little behind.
        self._cache_manager.advance(request, stop, committed=work.stop - work.pending)
