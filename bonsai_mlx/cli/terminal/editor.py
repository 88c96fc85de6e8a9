"""A chat's input: a line editor on a terminal, and plain lines through a pipe."""

import codecs
import io
import os
import sys
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import cast

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings

from bonsai_mlx.base import machine
from bonsai_mlx.base.files import decode_text

_WIDE_NEWLINES = {codecs.BOM_UTF16_LE: b"\n\0", codecs.BOM_UTF16_BE: b"\0\n"}


def is_interactive() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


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
    """Gives each line as soon as it is whole, since the writer may be waiting for the reply."""

    def __init__(self) -> None:
        self._waiting: deque[str] = deque()

    @cached_property
    def _mark(self) -> bytes:
        """UTF-16's byte order mark, which only the first line has, though each needs it."""
        stream = cast(io.BufferedReader, sys.stdin.buffer)
        return stream.read(2) if stream.peek(2)[:2] in _WIDE_NEWLINES else b""

    def read(self) -> str:
        if not self._waiting:
            if not (line := sys.stdin and self._line()):
                raise EOFError
            text = decode_text(self._mark + line, "Standard input")
            self._waiting += text.removesuffix("\n").split("\r")
        return self._waiting.popleft()

    def _line(self) -> bytes:
        if not self._mark:
            return sys.stdin.buffer.readline()
        line, newline = bytearray(), _WIDE_NEWLINES[self._mark]
        while not line.endswith(newline) and (unit := sys.stdin.buffer.read(2)):
            line += unit
        return bytes(line)


def _history() -> History:
    path = machine.cache_folder() / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
