"""A model named by an argument, in a command that also has --model."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from bonsai_mlx.cli import completion, options
from bonsai_mlx.cli.settings import PREFIX, Variables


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
    if options.on_command_line("model"):
        raise click.UsageError("Give one model: as an argument, or with --model.")
    variables = click.get_current_context().ensure_object(Variables)
    variables.in_use = [variable for variable in variables.in_use if variable != f"{PREFIX}MODEL"]
    return given | {"model": name}
