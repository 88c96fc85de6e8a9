"""The input loop of `chat` and `repl`: a line editor on a terminal, or plain lines from a pipe."""

import io
import os
import sys
from collections import deque
from collections.abc import Callable
from typing import NoReturn, cast

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings

from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.base.files import TextDecoder
from bonsai_mlx.cli.terminal import console


def is_interactive() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def run_loop(turn: Callable[[], None]) -> NoReturn:
    """Call `turn` until it raises EOFError, and report each error without leaving.

    Nobody watches a piped session, so there the exit code is 1 if any turn failed.
    """
    failed = False
    while True:
        try:
            turn()
        except EOFError:
            sys.exit(1 if failed and not is_interactive() else 0)
        except BonsaiError as error:
            console.note(f"Error: {error}")
            failed = True


def line_reader(commands: list[str], status: Callable[[], str]) -> Callable[[str], str]:
    """Return a function that shows a prompt and reads a line, or raises EOFError at the end."""
    if not (is_interactive() and sys.stdout.isatty()):
        pipe = _Pipe()
        return lambda _prompt: pipe.read()
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        history=_history(),
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
        key_bindings=keys,
        bottom_toolbar=status,
        reserve_space_for_menu=4,
    )
    return session.prompt


class _Pipe:
    """Reads standard input by lines, each as soon as it is whole: the writer may await a reply."""

    def __init__(self) -> None:
        self._decoder = TextDecoder("Standard input")
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._lines = deque([""])  # The last line is still unfinished.
        self._started, self._ended = False, not sys.stdin

    def read(self) -> str:
        while len(self._lines) == 1 and not self._ended:
            self._decode_more()
        if self._ended and not any(self._lines):
            raise EOFError
        return self._lines.popleft()

    def _decode_more(self) -> None:
        """Take what has arrived, up to a newline, so that a bad byte spoils only its own line."""
        stream = cast(io.BufferedReader, sys.stdin.buffer)
        arrived = stream.peek()
        data = stream.read(arrived.find(b"\n") + 1 or len(arrived))
        # The decoder waits for three bytes, to see any byte order mark. A line may be shorter.
        is_short_line = not self._started and len(data) < 3 and data.endswith(b"\n")
        self._started, self._ended = True, not data
        text = self._decoder.decode(data, final=is_short_line or self._ended)
        first, *others = self._newlines.decode(text, final=self._ended).split("\n")
        self._lines[-1] += first
        self._lines += others


def _history() -> History:
    """Keep the history in a file that only this user can read, or else in memory."""
    path = machine.cache_folder() / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
