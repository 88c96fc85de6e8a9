"""Turns requests into steps. It has no thread: whoever waits for a request runs the steps."""

import threading
from collections.abc import Callable
from itertools import count

from bonsai_mlx.backends.step import Span, pages_for
from bonsai_mlx.engine.request import Request
from bonsai_mlx.model.network import Network


class Scheduler:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._lock = threading.Lock()
        self._requests: list[Request] = []
        self._free_pages: list[int] = []
        self._new_pages = count()

    def run(self, request: Request, until: Callable[[], object]) -> None:
        """Take steps until the condition holds or the request is done, and raise its error."""
        while not (until() or request.done):
            with self._lock:
                if request not in self._requests:
                    self._requests.append(request)
                self._step(request)
        if request.error:
            raise request.error

    def _step(self, request: Request) -> None:
        for finished in [r for r in self._requests if r.done]:
            self._requests.remove(finished)
            self._free_pages += finished.pages

        start = request.computed
        stop = min(len(request.tokens), start + self.network.backend.step_tokens)
        while len(request.pages) < pages_for(stop + 1):
            request.pages.append(
                self._free_pages.pop() if self._free_pages else next(self._new_pages)
            )
        span = Span(
            start, stop, max(0, stop - request.next_output), tuple(request.pages[: pages_for(stop)])
        )
        then = (
            [Span(stop, stop + 1, 1, tuple(request.pages))] if stop == len(request.tokens) else []
        )
        for logits in self.network.run([span], request.tokens[start:stop], then):
            request.accept(logits)
            request.next_output += 1
        request.computed = stop
