"""bonsai-mlx serve"""

import math
from typing import Any

import click

from bonsai_mlx.cli import options, pictures
from bonsai_mlx.cli.positional import model_argument
from bonsai_mlx.cli.settings import Group, on_command_line, setting

_SERVER = Group(
    setting("--host", default="127.0.0.1", show_default=True, help="The address to listen on."),
    setting(
        "--port",
        type=click.IntRange(0, 65535),
        default=8080,
        show_default=True,
        metavar="N",
        help="0 picks a free one.",
    ),
    setting(
        "--api-key", metavar="KEY", help="Require this key. BONSAI_API_KEY keeps it out of `ps`."
    ),
    setting(
        "--cors-origin", multiple=True, metavar="URL", help="Let pages from here call. Repeatable."
    ),
    setting(
        "--allow-host",
        multiple=True,
        metavar="NAME",
        help="Answer to this name as well as localhost. Repeatable.",
    ),
    setting(
        "--ignore-unknown-fields",
        is_flag=True,
        help="Log, rather than refuse, fields and samplers that are not supported.",
    ),
    setting(
        "--max-requests",
        type=click.IntRange(1),
        default=128,
        show_default=True,
        metavar="N",
        help="Running and queued; more get 429.",
    ),
    setting(
        "--timeout",
        type=click.FloatRange(0, 1e6, min_open=True),
        default=600,
        show_default=True,
        metavar="SECONDS",
        help="For a whole request.",
    ),
    setting("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True),
)


@click.command()
@model_argument
@options.model
@_SERVER
@options.choosing
@pictures.exact
def serve(**given: Any) -> None:
    """Serve a chat page, and OpenAI's and Anthropic's APIs.

    Sampling flags set the defaults for requests. An image model serves pictures instead.
    """
    if given["api_key"] == "":
        raise click.UsageError("--api-key is empty. Give a key, or leave the flag out.")
    if math.isnan(given["timeout"]):
        raise click.UsageError("--timeout must be a number of seconds.")
    from bonsai_mlx.hub.sources import is_image

    (_serve_pictures if is_image(given["model"]) else _serve_text)(given)


def _serve_pictures(given: dict[str, Any]) -> None:
    from bonsai_mlx.image import load
    from bonsai_mlx.server.images import serve
    from bonsai_mlx.server.settings import Settings

    server, taken = _SERVER.pick(given), ("model", "backend", "threads", "exact")
    for name in given.keys() - {*server, *taken}:
        if on_command_line(name):
            raise click.UsageError(f"--{name.replace('_', '-')} is for language models.")
    loading = {name: given[name] for name in taken if given[name] is not None}
    serve(lambda: load(**loading, keep=True), Settings(**server))


def _serve_text(given: dict[str, Any]) -> None:
    if on_command_line("exact"):
        raise click.UsageError("--exact is for image models.")
    from bonsai_mlx.api.loading import load_engine
    from bonsai_mlx.server.app import serve
    from bonsai_mlx.server.settings import Settings

    loading = options.load_settings(options.model.pick(given))
    defaults = options.reply_options(options.choosing.pick(given))
    serve(lambda: load_engine(loading), Settings(**_SERVER.pick(given), defaults=defaults))
