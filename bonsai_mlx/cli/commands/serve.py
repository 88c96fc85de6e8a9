"""`bonsai-mlx serve`: run the HTTP server."""

import math
from typing import TYPE_CHECKING, Any

import click

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.cli.flags import completion, image_options, options, server_address
from bonsai_mlx.cli.flags.api_key import find_key
from bonsai_mlx.cli.flags.arguments import with_model
from bonsai_mlx.cli.flags.settings import Group, on_command_line, setting
from bonsai_mlx.cli.flags.variables import Variables

if TYPE_CHECKING:
    from bonsai_mlx.server.settings import Settings

_SERVER = Group(
    server_address.flags,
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
_POOL = Group(
    setting("--all", "all_models", is_flag=True, help="Offer every model on this machine."),
    setting(
        "--keep-alive",
        metavar="DURATION",
        help="Unload a model after this long idle, as in 30s or 1h; -1 is never.  "
        "[default: 5m with several models, never with one]",
    ),
    setting(
        "--max-models",
        type=click.IntRange(1),
        metavar="N",
        help="How many may be loaded at once.  [default: what fits]",
    ),
    setting(
        "--max-memory",
        type=click.FloatRange(0, 1e9, min_open=True),
        metavar="MB",
        help="For all models together.  [default: 75% of memory, or what the GPU has]",
    ),
)
_FOR_IMAGE_MODELS = ("model", "models_dir", "backend", "threads", "exact")


@click.command("serve")
@click.argument("names", metavar="[MODEL]...", nargs=-1, shell_complete=completion.any_models)
@options.model
@_POOL
@_SERVER
@setting("--allow-token-ids", is_flag=True, help="Take token ids in /v1/embeddings.")
@options.choosing
@image_options.exact
def command(names: tuple[str, ...], **given: Any) -> None:
    """Serve a chat page, and OpenAI's, Anthropic's and Ollama's APIs.

    With several models, a request's `model` chooses, and each loads when it is needed. They may be
    language, embedding and image models. Sampling flags set the defaults for requests.
    """
    from bonsai_mlx.server.app import serve

    given = with_model(names[0] if names else None, given)
    if not names and (on_command_line("model") or not given["all_models"]):
        names = (given["model"],)
    settings = _server_settings(names, given)
    _check_flags_fit(settings, given)
    serve(settings)


def _server_settings(models: tuple[str, ...], given: dict[str, Any]) -> "Settings":
    from bonsai_mlx.server.keep_alive import parse_keep_alive
    from bonsai_mlx.server.settings import Settings

    picked = _SERVER.pick(given) | _POOL.pick(given)
    for name, unit in (("timeout", "seconds"), ("max_memory", "megabytes")):
        if math.isnan(picked.get(name, 0)):
            raise click.UsageError(f"{_flag(name)} must be a number of {unit}.")
    if "keep_alive" in picked:
        picked["keep_alive"] = parse_keep_alive(picked["keep_alive"])
    key_flags = given["api_key"], picked.pop("api_key_file", None)
    picked["api_key"], key_file = find_key(*key_flags, allow_no_key=given["allow_no_key"])
    files = {click.get_current_context().ensure_object(Variables).file, key_file}
    load_options = options.model.pick(given)
    del load_options["model"]
    return Settings(
        **picked,
        models=models,
        load_options=load_options,
        exact=bool(given["exact"]),
        allow_token_ids=bool(given["allow_token_ids"]),
        defaults=options.reply_options(options.choosing.pick(given)),
        env_files=sorted(filter(None, files)),
    )


def _check_flags_fit(settings: "Settings", given: dict[str, Any]) -> None:
    """Refuse flags that suit none of the models, or that cannot suit them all."""
    from bonsai_mlx.hub.sources import is_image, resolve

    paints = [is_image(resolve(model, settings.models_dir)) for model in settings.models]
    if all(paints) and not settings.all_models:
        for name in given.keys() - {*_SERVER.keywords, *_POOL.keywords, *_FOR_IMAGE_MODELS}:
            if on_command_line(name):
                raise click.UsageError(f"{_flag(name)} is for language models.")
        return
    if on_command_line("exact") and not (any(paints) or settings.all_models):
        raise click.UsageError("--exact is for image models.")
    options.load_settings(options.model.pick(given))  # A typo is reported before the port opens.
    if settings.has_several_models and (names := options.of_one_model(given)):
        raise InputError(f"{_flag(names[0])} is for a server with one model.", options=names[:1])


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
