"""`bonsai-mlx run`: answer a prompt or start a chat, as Ollama's command does."""

import os
from pathlib import Path
from typing import Any

import click

from bonsai_mlx.cli.commands.chat import converse
from bonsai_mlx.cli.commands.generate import REPLY_FLAGS, answer
from bonsai_mlx.cli.flags import completion, options
from bonsai_mlx.cli.flags.arguments import read_pipe, read_prompt, with_model
from bonsai_mlx.cli.flags.settings import on_command_line


@click.command("run")
@click.argument("name", metavar="MODEL", required=False, shell_complete=completion.models)
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@click.option("-p", "--prompt", help="The prompt, if it is not an argument.")
@click.option("--prompt-file", type=options.PATH, metavar="FILE", help="Add this file's text.")
@options.model
@REPLY_FLAGS
@options.as_json
def command(
    name: str | None,
    words: tuple[str, ...],
    prompt: str | None,
    prompt_file: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Answer a prompt, or with none start a chat. Piped text is added to the prompt."""
    if name is not None and on_command_line("model"):
        words = (name, *words)
    elif name and " " in name and "/" not in name and not os.path.exists(name):
        raise click.UsageError('The model comes first, as in: bonsai-mlx run demo "Hello"')
    else:
        given = with_model(name, given)

    parts = []
    if words or prompt is not None or prompt_file:
        parts.append(read_prompt(" ".join(words) if words else None, prompt, prompt_file))
    text = read_pipe(optional=True)
    if text.strip():
        parts.append(text)

    if parts:
        answer(lambda: "\n\n".join(parts), as_json, given)
    elif as_json or on_command_line("raw") or on_command_line("logprobs"):
        raise click.UsageError("--json, --raw and --logprobs need a prompt.")
    else:
        converse(given, given["images"])
