"""`bonsai-mlx serve`: run the HTTP server."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from bonsai_mlx.cli.flags import image_options, options
from bonsai_mlx.cli.flags.api_key import find_key
from bonsai_mlx.cli.flags.arguments import model_argument, with_model
from bonsai_mlx.cli.flags.settings import Group, on_command_line, setting
from bonsai_mlx.cli.flags.variables import Variables
from bonsai_mlx.cli.terminal import pictures

if TYPE_CHECKING:
    from bonsai_mlx.server.settings import Settings

_SERVER = Group(
    setting("--host", default="127.0.0.1", help="The address to listen on."),
    setting(
        "--port",
        type=click.IntRange(0, 65535),
        default=8080,
        metavar="N",
        help="0 picks a free one.",
    ),
    setting(
        "--api-key", metavar="KEY", help="Require this key. BONSAI_API_KEY keeps it out of `ps`."
    ),
    setting("--allow-no-key", is_flag=True, help="Listen beyond loopback with no API key."),
    setting(
        "--cors-origin",
        multiple=True,
        metavar="URL",
        help="Let pages from here call; * is a wildcard. Repeatable.",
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
        metavar="N",
        help="Running and queued; more get 429.",
    ),
    setting(
        "--timeout",
        type=click.FloatRange(0, 1e6, min_open=True),
        metavar="SECONDS",
        help="For a whole request.  [default: no limit while the request makes progress]",
    ),
    setting("--log-format", type=click.Choice(["text", "json"]), default="text"),
)


@click.command("serve")
@model_argument
@options.model
@_SERVER
@setting("--allow-token-ids", is_flag=True, help="Take token ids in /v1/embeddings.")
@options.choosing
@image_options.exact
def command(name: str | None, **given: Any) -> None:
    """Serve a chat page, and OpenAI's and Anthropic's APIs.

    Sampling flags set the defaults for requests. An image model serves pictures instead.
    """
    given = with_model(name, given)
    settings = _server_settings(given)
    from bonsai_mlx.hub.sources import is_image

    if is_image(given["model"]):
        _serve_pictures(given, settings)
    else:
        _serve_text(given, settings)


def _server_settings(given: dict[str, Any]) -> "Settings":
    from bonsai_mlx.server.settings import Settings

    picked = _SERVER.pick(given)
    if math.isnan(picked.get("timeout", 0)):
        raise click.UsageError("--timeout must be a number of seconds.")
    picked["api_key"], key_file = find_key(given["api_key"], allow_no_key=given["allow_no_key"])
    files = {click.get_current_context().ensure_object(Variables).file, key_file}
    return Settings(**picked, model=given["model"], env_files=sorted(filter(None, files)))


def _serve_pictures(given: dict[str, Any], settings: "Settings") -> None:
    from bonsai_mlx.server.routes.images import serve

    taken = ("model", "backend", "threads", "exact")
    for name in given.keys() - {*_SERVER.keywords, *taken}:
        if on_command_line(name):
            raise click.UsageError(f"--{name.replace('_', '-')} is for language models.")
    loading = {name: given[name] for name in taken if given[name] is not None}
    serve(lambda: pictures.load_model(**loading, keep=True), settings)


def _serve_text(given: dict[str, Any], settings: "Settings") -> None:
    if on_command_line("exact"):
        raise click.UsageError("--exact is for image models.")
    from bonsai_mlx.engine.loading.startup import load_engine
    from bonsai_mlx.server.app import serve

    loading = options.load_settings(options.model.pick(given))
    defaults = options.reply_options(options.choosing.pick(given))
    settings = replace(settings, defaults=defaults, allow_token_ids=bool(given["allow_token_ids"]))
    serve(lambda: load_engine(loading), replace(settings, mmproj=loading.mmproj))
