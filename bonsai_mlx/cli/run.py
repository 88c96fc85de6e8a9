"""bonsai-mlx run"""

import select
import sys
from pathlib import Path
from typing import Any

import click

from bonsai_mlx.base.files import decode_text
from bonsai_mlx.cli import completion, console, options
from bonsai_mlx.cli.chat import converse
from bonsai_mlx.cli.generate import FORM, answer, read_prompt
from bonsai_mlx.cli.positional import with_model

_PATIENCE = 3  # Seconds of silence on a pipe before we say what we are waiting for.


@click.command()
@click.argument("name", metavar="MODEL", required=False, shell_complete=completion.models)
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@click.option("-p", "--prompt", help="The prompt, if it is not an argument.")
@click.option("--prompt-file", type=options.PATH, metavar="FILE", help="Add this file's text.")
@options.model
@FORM
@options.as_json
def run(
    name: str | None,
    words: tuple[str, ...],
    prompt: str | None,
    prompt_file: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Answer a prompt, or with none start a chat. Piped text is added to the prompt."""
    if name is not None and options.on_command_line("model"):
        words = (name, *words)
    else:
        given = with_model(name, given)

    parts = []
    if words or prompt is not None or prompt_file:
        parts.append(read_prompt(" ".join(words) if words else None, prompt, prompt_file))
    if (piped := _piped()).strip():
        parts.append(piped)

    if parts:
        answer(lambda: "\n\n".join(parts), as_json, given)
    elif as_json or options.on_command_line("raw") or options.on_command_line("logprobs"):
        raise click.UsageError("--json, --raw and --logprobs need a prompt.")
    else:
        converse(given)


def _piped() -> str:
    if not sys.stdin or sys.stdin.isatty():
        return ""
    if not select.select([sys.stdin], [], [], _PATIENCE)[0]:
        console.note("Waiting for piped text. If there is none, add </dev/null.", dim=True)
    return decode_text(sys.stdin.buffer.read(), "Standard input")
