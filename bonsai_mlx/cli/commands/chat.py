"""`bonsai-mlx chat`: converse in the terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from bonsai_mlx.cli.flags import options
from bonsai_mlx.cli.flags.arguments import model_argument, with_model


@click.command("chat")
@model_argument
@options.model
@options.sampling
def command(name: str | None, **given: Any) -> None:
    """Converse in the terminal. Type /help for the commands."""
    converse(with_model(name, given))


def converse(given: dict[str, Any], images: Sequence[Path] = ()) -> None:
    """Run a chat, whose first message gets the `images`."""
    from bonsai_mlx.cli.terminal.chat_model import ChatModel
    from bonsai_mlx.cli.terminal.chat_session import ChatSession
    from bonsai_mlx.text.image_parts import image_file

    sampling = options.reply_options(options.sampling.pick(given))
    files = [image_file(path) for path in images]
    session = ChatSession(ChatModel(options.model.pick(given)), sampling.given())
    session.attach(files)
    session.run()
