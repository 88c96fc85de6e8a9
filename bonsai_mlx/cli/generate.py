"""bonsai-mlx generate"""

import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from bonsai_mlx.cli import console, options
from bonsai_mlx.cli.replies import PlainView, cut_notice, statistics
from bonsai_mlx.files import decode_text, read_text

_FORM = options.Group(
    options.sampling,
    options.setting("--raw", is_flag=True, help="Continue the text, with no chat template."),
    options.setting(
        "--logprobs", type=int, metavar="N", help="With --json, give N alternatives for each token."
    ),
)


@click.command()
@click.argument("text", metavar="[PROMPT]", required=False)
@click.option("-p", "--prompt", help="The prompt; - reads standard input, as does a pipe.")
@click.option("--prompt-file", type=Path, metavar="FILE", help="Read the prompt from a file.")
@options.model
@_FORM
@options.as_json
def generate(
    text: str | None, prompt: str | None, prompt_file: Path | None, as_json: bool, **given: Any
) -> None:
    """Stream one reply. Reasoning and statistics go to stderr."""
    question = _read_prompt(text, prompt, prompt_file)
    from bonsai_mlx import load

    model = load(**options.model.pick(given))
    with closing(PlainView()) as view:
        for piece in model.stream(question, **_FORM.pick(given), fingerprint=as_json):
            if not as_json:
                view.add(piece)
    assert piece.reply
    if as_json:
        console.write_json(piece.reply)
    else:
        console.note(statistics(piece.reply), dim=True)
    if notice := cut_notice(piece.reply, model.context):
        console.note(notice)


def _read_prompt(text: str | None, flag: str | None, path: Path | None) -> str:
    given = [source for source in (text, flag, path) if source is not None]
    if len(given) > 1:
        raise click.UsageError("Give one prompt: as an argument, with --prompt, or in a file.")
    if given and str(given[0]) != "-":
        return read_text(given[0]) if isinstance(given[0], Path) else given[0]
    piped = sys.stdin.buffer.read() if sys.stdin and (given or not sys.stdin.isatty()) else b""
    if not piped:
        raise click.UsageError('There is no prompt. Try: bonsai-mlx generate -m demo "Hello"')
    return decode_text(piped, "Standard input")
