"""bonsai-mlx generate"""

import fcntl
import os
import stat
import sys
import termios
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from bonsai_mlx.base.files import decode_text, read_text
from bonsai_mlx.cli import console, options
from bonsai_mlx.cli.replies import PlainView, cut_notice, statistics

FORM = options.Group(
    options.sampling,
    options.setting("--raw", is_flag=True, help="Continue the text, with no chat template."),
    options.setting(
        "--logprobs", type=int, metavar="N", help="With --json, give N alternatives for each token."
    ),
)


@click.command()
@click.argument("text", metavar="[PROMPT]", required=False)
@click.option("-p", "--prompt", help="The prompt; - reads standard input, as does a pipe alone.")
@click.option(
    "--prompt-file",
    type=options.PATH,
    metavar="FILE",
    help="Read the prompt, or the rest of it, from a file or from -.",
)
@options.model
@FORM
@options.as_json
def generate(
    text: str | None, prompt: str | None, prompt_file: Path | None, as_json: bool, **given: Any
) -> None:
    """Stream one reply. Reasoning and statistics go to stderr."""
    options.refuse_model_as_prompt(text)
    answer(lambda: read_prompt(text, prompt, prompt_file), as_json, given)


def answer(read: Callable[[], str], as_json: bool, given: dict[str, Any]) -> None:
    """`read` gives the prompt, once the flags have passed their checks."""
    if options.on_command_line("logprobs") and not as_json:
        raise click.UsageError("--logprobs is for --json.")
    form = options.reply_options(FORM.pick(given) | {"fingerprint": as_json})
    question = read()
    from bonsai_mlx.api.loading import load_engine

    # No later request could reuse anything, and a hybrid's snapshots are large.
    engine = load_engine(options.load_settings({"cache_memory": 0} | options.model.pick(given)))
    if _pipe_has_text():
        console.note("The piped text was left out. To add it to the prompt, pass --prompt-file -.")
    with closing(PlainView()) as view:
        for piece in engine.stream(engine.generation(question, form)):
            if not as_json:
                view.add(piece)
    assert piece.reply
    if as_json:
        console.write_json(piece.reply)
    else:
        console.note(statistics(piece.reply), dim=True)
    if notice := cut_notice(piece.reply, engine.context):
        console.note(notice)


def read_prompt(text: str | None, flag: str | None, path: Path | None) -> str:
    if text is not None and flag is not None:
        raise click.UsageError("Give one prompt: as an argument, or with --prompt.")
    parts = []
    for part in [part for part in (text, flag, path) if part is not None]:
        if str(part) == "-":
            parts.append(_read_input())
        else:
            parts.append(read_text(part) if isinstance(part, Path) else part)
    return "\n\n".join(parts) if parts else _read_input(unless_terminal=True)


def _read_input(*, unless_terminal: bool = False) -> str:
    absent = not sys.stdin or (unless_terminal and sys.stdin.isatty())
    if absent or not (data := sys.stdin.buffer.read()):
        command = click.get_current_context().command_path
        raise click.UsageError(f'There is no prompt. Try: {command} -m demo "Hello"')
    return decode_text(data, "Standard input")


def _pipe_has_text() -> bool:
    """Only a look: an inherited pipe may never end, and a shell's loop may own what is in it."""
    if not sys.stdin or not stat.S_ISFIFO(os.fstat(0).st_mode):
        return False
    return any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
