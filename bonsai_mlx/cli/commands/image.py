"""`bonsai-mlx image`: make one picture."""

import sys
from dataclasses import asdict
from typing import Any

import click

from bonsai_mlx.cli.flags import image_options, options
from bonsai_mlx.cli.flags.arguments import mention_unread_input, read_prompt, refuse_model_as_prompt
from bonsai_mlx.cli.terminal import console, pictures
from bonsai_mlx.cli.terminal.destination import Destination


@click.command("image")
@click.argument("text", metavar="[PROMPT]", required=False)
@options.prompt
@image_options.all_flags
@options.as_json
def command(
    text: str | None,
    prompt: str | None,
    out: str | None,
    in_viewer: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Make a picture from a prompt, and print its path. Progress goes to stderr."""
    from bonsai_mlx.image.request import ImageRequest

    refuse_model_as_prompt(text)
    keywords = image_options.request_keywords(given)
    request = ImageRequest.parse(read_prompt(text, prompt).strip(), **keywords)
    mention_unread_input("To use it, give no prompt.")
    if out == "-" and (as_json or in_viewer or sys.stdout.isatty()):
        raise click.UsageError("--out - needs a pipe, and rules out --json and --open.")
    destination = None if out == "-" else Destination(out, replace=True)
    model = pictures.load_model(**image_options.loading.pick(given))
    picture, seconds = pictures.generate(model, **asdict(request))
    if not destination:
        click.echo(picture.encoded(), nl=False)
        return
    path = destination.save(picture)
    if as_json:
        console.write_json({"path": path, **picture.settings, "seconds": seconds})
    else:
        pictures.present(picture, path)
    if in_viewer:
        pictures.open_in_viewer(path)
