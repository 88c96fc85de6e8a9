"""Passes work and news between the event loop and other threads."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")

_REQUEST_THREADS = 40  # As many as Starlette would start.


def start_request_threads() -> None:
    """Start the threads of `asyncio.to_thread` now, before any model is loaded.

    The objects of a thread that started later would lie among those of a model's vocabulary, and
    keep about a megabyte each of Python's memory from being freed with the model.
    """
    executor, all_started = ThreadPoolExecutor(_REQUEST_THREADS), threading.Event()
    for _ in range(_REQUEST_THREADS):
        executor.submit(all_started.wait)
    all_started.set()
    asyncio.get_running_loop().set_default_executor(executor)


def in_daemon_thread(job: Callable[[], Result]) -> asyncio.Future[Result]:
    """Start a job that the server's exit must not wait for, such as a download."""
    outcome = Future[Result]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(job())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)


def threadsafe_setter(event: asyncio.Event) -> Callable[[], None]:
    """Return a function with which another thread can set the event."""
    loop = asyncio.get_running_loop()

    def set_event() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(event.set)

    return set_event
