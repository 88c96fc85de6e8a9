"""A model named by an argument, where --model is the usual way."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from bonsai_mlx.cli.flags import completion
from bonsai_mlx.cli.flags.settings import left_out, on_command_line
from bonsai_mlx.cli.flags.variables import PREFIX, Variables


def model_argument(command: Callable[..., None]) -> Callable[..., None]:
    """Add [MODEL]. The command gets it as the value of --model."""

    @click.argument("name", metavar="[MODEL]", required=False, shell_complete=completion.any_models)
    @wraps(command)
    def named(name: str | None, **given: Any) -> None:
        command(**with_model(name, given))

    return named


def with_model(name: str | None, given: dict[str, Any]) -> dict[str, Any]:
    if name is None:
        return given
    if on_command_line("model"):
        raise click.UsageError("Give one model: as an argument, or with --model.")
    variables = click.get_current_context().ensure_object(Variables)
    variables.in_use = [variable for variable in variables.in_use if variable != f"{PREFIX}MODEL"]
    return given | {"model": name}


def refuse_model_as_prompt(prompt: str | None) -> None:
    """`generate demo` would download the default model, to ask it about the word "demo"."""
    from bonsai_mlx.hub.catalog import PACKS, SHORT_NAMES

    file_or_tag = r"\S+\.gguf|\S+/[\w.-]+:[A-Za-z]+\d\w*"  # As in OWNER/REPO:Q2_0.
    is_model = prompt in (*SHORT_NAMES, *PACKS) or re.fullmatch(file_or_tag, prompt or "")
    if is_model and left_out("model"):
        raise click.UsageError(f"That argument is the prompt. For a model, use -m {prompt}.")
