"""bonsai-mlx chat"""

from typing import Any

import click

from bonsai_mlx.cli.flags import options
from bonsai_mlx.cli.flags.positional import model_argument


@click.command()
@model_argument
@options.model
@options.sampling
def chat(**given: Any) -> None:
    """Converse in the terminal. Type /help for the commands."""
    converse(given)


def converse(given: dict[str, Any]) -> None:
    from bonsai_mlx.cli.terminal.session import Session
    from bonsai_mlx.engine.loading.startup import load_engine

    sampling = options.reply_options(options.sampling.pick(given))
    Session(load_engine(options.load_settings(options.model.pick(given))), sampling.given()).run()
