"""`bonsai-mlx generate`: stream one reply."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from bonsai_mlx.cli.flags import options
from bonsai_mlx.cli.flags.arguments import mention_unread_input, read_prompt, refuse_model_as_prompt
from bonsai_mlx.cli.flags.settings import Group, on_command_line
from bonsai_mlx.cli.terminal import console
from bonsai_mlx.cli.terminal.replies import PlainView, report_cut, statistics

REPLY_FLAGS = Group(options.images, options.sampling, options.flag("raw"), options.flag("logprobs"))


@click.command("generate")
@click.argument("text", metavar="[PROMPT]", required=False)
@options.prompt
@click.option(
    "--prompt-file",
    type=options.PATH,
    metavar="FILE",
    help="Read the prompt, or the rest of it, from a file or from -.",
)
@options.model
@REPLY_FLAGS
@options.as_json
def command(
    text: str | None, prompt: str | None, prompt_file: Path | None, as_json: bool, **given: Any
) -> None:
    """Stream one reply. Reasoning and statistics go to stderr."""
    refuse_model_as_prompt(text)
    answer(lambda: read_prompt(text, prompt, prompt_file), as_json, given)


def answer(read: Callable[[], str], as_json: bool, given: dict[str, Any]) -> None:
    """Write one reply. The flags are checked before `read` gets the prompt, as a pipe may block."""
    if on_command_line("logprobs") and not as_json:
        raise click.UsageError("--logprobs is for --json.")
    reply_options = options.reply_options(REPLY_FLAGS.pick(given) | {"fingerprint": as_json})
    question = read()
    mention_unread_input("To add it to the prompt, pass --prompt-file -.")
    from bonsai_mlx.engine.loading.startup import load_engine

    # No later request could reuse anything, and a hybrid's snapshots are large.
    engine = load_engine(options.load_settings({"cache_memory": 0} | options.model.pick(given)))
    with closing(PlainView()) as view:
        for piece in engine.stream(engine.generation(question, reply_options)):
            if not as_json:
                view.add(piece)
    assert piece.reply
    if as_json:
        console.write_json(piece.reply)
    else:
        console.note(statistics(piece.reply), dim=True)
    report_cut(piece.reply, reply_options, engine.context)
