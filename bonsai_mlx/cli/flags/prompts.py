"""A prompt's text: from an argument, a flag, a file or a pipe."""

import fcntl
import select
import sys
import termios
from contextlib import suppress
from pathlib import Path

import click

from bonsai_mlx.base.files import decode_text, read_text
from bonsai_mlx.cli.terminal import console

_PATIENCE = 3  # Seconds of silence on a pipe before we say what we are waiting for.


def read_prompt(argument: str | None, flag: str | None, file: Path | None = None) -> str:
    """Join the prompt and the file, of which either may be -. With neither, take a pipe's text."""
    if argument is not None and flag is not None:
        raise click.UsageError("Give one prompt: as an argument, or with --prompt.")
    parts = [_text_of(part) for part in (argument, flag, file) if part is not None]
    return "\n\n".join(parts) if parts else _required(piped())


def piped(*, optional: bool = False) -> str:
    """All of standard input, unless that is a terminal. A wait for `optional` text is explained."""
    if not sys.stdin or sys.stdin.isatty():
        return ""
    if optional and not select.select([sys.stdin], [], [], _PATIENCE)[0]:
        console.note("Waiting for piped text. If there is none, add </dev/null.", dim=True)
    return _standard_input()


def mention_unread_input(remedy: str) -> None:
    """Tell the user if standard input holds text that was not read, or may yet get some.

    Only a look: an inherited pipe may never end, and a shell's loop may own what is in it.
    """
    if not sys.stdin or sys.stdin.isatty():
        return
    with suppress(OSError):  # A device such as /dev/null has no count of waiting bytes.
        writer_is_silent = not select.select([sys.stdin], [], [], 0)[0]
        if writer_is_silent or any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4))):
            console.note(f"Any piped text is left out. {remedy}")


def _text_of(part: str | Path) -> str:
    if str(part) == "-":
        return _required(_standard_input())
    return read_text(part) if isinstance(part, Path) else part


def _standard_input() -> str:
    return decode_text(sys.stdin.buffer.read(), "Standard input") if sys.stdin else ""


def _required(text: str) -> str:
    if not text:
        command = click.get_current_context().command_path
        raise click.UsageError(f'There is no prompt. Try: {command} -m demo "Hello"')
    return text
