"""The flags for a server's address and key, which `serve`, `ps` and `stop` share."""

from pathlib import Path

import click

from bonsai_mlx.cli.flags.settings import Group, setting

flags = Group(
    setting("--host", default="127.0.0.1", help="The server's address."),
    setting(
        "--port",
        type=click.IntRange(0, 65535),
        default=8080,
        metavar="N",
        help="The server's port. For `serve`, 0 picks a free one.",
    ),
    setting(
        "--api-key",
        metavar="KEY",
        help="The key that requests need. Other users can see a flag, but not BONSAI_API_KEY.",
    ),
    setting(
        "--api-key-file",
        type=click.Path(readable=False, path_type=Path),
        metavar="FILE",
        help="Read the key from this file.",
    ),
)
