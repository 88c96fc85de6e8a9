"""A command's arguments: the model, and the prompt, which may also come from a file or a pipe."""

import re
import select
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from bonsai_mlx.base import machine
from bonsai_mlx.base.files import decode_text, read_text
from bonsai_mlx.cli.flags import completion
from bonsai_mlx.cli.flags.settings import left_out, on_command_line
from bonsai_mlx.cli.flags.variables import Variables
from bonsai_mlx.cli.terminal import console

_PATIENCE = 3  # Seconds of silence on a pipe before we say what we are waiting for.

model_argument = click.argument(
    "name", metavar="[MODEL]", required=False, shell_complete=completion.any_models
)


def with_model(name: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """Return a command's values with the MODEL argument, if there is one, in place of --model."""
    if name is None:
        return given
    if on_command_line("model"):
        raise click.UsageError("Give one model: as an argument, or with --model.")
    click.get_current_context().ensure_object(Variables).in_use.pop("model", None)
    return given | {"model": name}


def refuse_model_as_prompt(prompt: str | None) -> None:
    """Catch `generate demo`, which would download the default model and ask it about "demo"."""
    from bonsai_mlx.hub.catalog import PACKS, SHORT_NAMES

    file_or_tag = r"\S+\.gguf|\S+/[\w.-]+:[A-Za-z]+\d\w*"  # As in OWNER/REPO:Q2_0.
    is_model = prompt in (*SHORT_NAMES, *PACKS) or re.fullmatch(file_or_tag, prompt or "")
    if is_model and left_out("model"):
        raise click.UsageError(f"That argument is the prompt. For a model, use -m {prompt}.")


def read_prompt(argument: str | None, flag: str | None, file: Path | None = None) -> str:
    """Join the prompt and the file, of which either may be -. With neither, take a pipe's text."""
    if argument is not None and flag is not None:
        raise click.UsageError("Give one prompt: as an argument, or with --prompt.")
    parts = [_text_of(part) for part in (argument, flag, file) if part is not None]
    return "\n\n".join(parts) if parts else _required(read_pipe())


def read_pipe(*, optional: bool = False) -> str:
    """Return all of standard input, or "" if that is a terminal.

    A user who does not need `optional` text may not expect a wait, so a long wait is explained.
    """
    if not sys.stdin or sys.stdin.isatty():
        return ""
    if optional and not select.select([sys.stdin], [], [], _PATIENCE)[0]:
        console.note("Waiting for piped text. If there is none, add </dev/null.", dim=True)
    return _standard_input()


def mention_unread_input(remedy: str) -> None:
    """Tell the user if standard input holds text that was not read, or may yet get some.

    Nothing is read: an inherited pipe may never end, and its text may belong to a shell's loop.
    """
    if not sys.stdin or sys.stdin.isatty():
        return
    with suppress(OSError):  # A device such as /dev/null has no count of waiting bytes.
        writer_is_silent = not select.select([sys.stdin], [], [], 0)[0]
        if writer_is_silent or machine.has_unread_bytes(sys.stdin.fileno()):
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
