"""`bonsai-mlx stop`: have a server unload a model."""

from typing import Any

import click

from bonsai_mlx.cli.flags import completion, server_address


@click.command("stop")
@click.argument("model", shell_complete=completion.any_models)
@server_address.flags
def command(model: str, **given: Any) -> None:
    """Have a running server unload a model, as soon as no request uses it."""
    from bonsai_mlx.cli.terminal.server_client import ask

    ask(given, "/models/unload", {"model": model})
