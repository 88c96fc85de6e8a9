"""bonsai-mlx generate"""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from bonsai_mlx.cli.flags import options
from bonsai_mlx.cli.flags.positional import refuse_model_as_prompt
from bonsai_mlx.cli.flags.prompts import mention_unread_input, read_prompt
from bonsai_mlx.cli.flags.settings import Group, on_command_line, setting
from bonsai_mlx.cli.terminal import console
from bonsai_mlx.cli.terminal.replies import PlainView, report_cut, statistics

FORM = Group(
    options.sampling,
    setting("--raw", is_flag=True, help="Continue the text, with no chat template."),
    setting(
        "--logprobs", type=int, metavar="N", help="With --json, give N alternatives for each token."
    ),
)


@click.command()
@click.argument("text", metavar="[PROMPT]", required=False)
@options.prompt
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
    refuse_model_as_prompt(text)
    answer(lambda: read_prompt(text, prompt, prompt_file), as_json, given)


def answer(read: Callable[[], str], as_json: bool, given: dict[str, Any]) -> None:
    """`read` gives the prompt, once the flags have passed their checks."""
    if on_command_line("logprobs") and not as_json:
        raise click.UsageError("--logprobs is for --json.")
    form = options.reply_options(FORM.pick(given) | {"fingerprint": as_json})
    question = read()
    mention_unread_input("To add it to the prompt, pass --prompt-file -.")
    from bonsai_mlx.engine.loading.startup import load_engine

    # No later request could reuse anything, and a hybrid's snapshots are large.
    engine = load_engine(options.load_settings({"cache_memory": 0} | options.model.pick(given)))
    with closing(PlainView()) as view:
        for piece in engine.stream(engine.generation(question, form)):
            if not as_json:
                view.add(piece)
    assert piece.reply
    if as_json:
        console.write_json(piece.reply)
    else:
        console.note(statistics(piece.reply), dim=True)
    report_cut(piece.reply, form, engine.context)
