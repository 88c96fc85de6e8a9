"""Runs chat templates in a helper process, because a template is a stranger's program.

Jinja's sandbox keeps a template away from Python, but not from `9 ** (9 ** 9)` or a string of ten
billion characters. Only killing a process stops those. A single helper serves every model.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from bonsai_mlx.base.errors import InputError, ModelError

MAX_SOURCE = 100_000  # Characters in a template.
SECONDS = 2.0  # Of CPU time, for one rendering.


class _Helper:
    """The helper process. It is started on demand, and again if it has died."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Drop the process without ending it, since a forked child needs a helper of its own."""
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with self._lock:
            self._running()

    def ask(self, *request: object) -> list[str]:
        with self._lock:
            process = self._running()
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write(f"{json.dumps(request)}\n".encode())
                    process.stdin.flush()
                if (line := process.stdout.readline()).endswith(b"\n"):
                    return list(json.loads(line))
            except BaseException:  # After Ctrl-C, the next request would get a stale answer.
                self.stop()
                raise
            if process.wait() == -signal.SIGPROF:
                return ["failed", f"it runs for over {SECONDS:g} seconds"]
            return ["failed", f"the process that renders it ended with status {process.returncode}"]

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()

    def _running(self) -> "subprocess.Popen[bytes]":
        if not self._process or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-S", Path(__file__).with_name("sandbox_process.py")],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
            )
        return self._process


_helper = _Helper()
os.register_at_fork(after_in_child=_helper.forget)
atexit.register(_helper.stop)


def start() -> None:
    """Let the helper get ready while a model loads. A failure will show again at `render`."""
    with suppress(OSError):
        _helper.start()


def render(source: str, variables: Mapping[str, object]) -> str:
    """Render a template. `variables` may hold only what JSON can."""
    if len(source) > MAX_SOURCE:
        raise ModelError(f"The model's chat template is longer than {MAX_SOURCE:,} characters.")
    try:
        outcome, text = _helper.ask(source, variables, SECONDS)
    except OSError as cause:
        outcome, text = "failed", f"no process can be started for it ({cause.strerror})"
    if outcome == "refused":
        raise InputError(f"The model's chat template refuses these messages: {text}")
    if outcome == "failed":
        raise ModelError(f"The model's chat template failed: {text}.")
    return text
