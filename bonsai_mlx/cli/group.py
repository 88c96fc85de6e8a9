"""The top-level click group, which lists the commands."""

from importlib import import_module

import click

from bonsai_mlx import __version__
from bonsai_mlx.cli.flags.variables import Variables

# In the order of --help. Each is the function `command` in commands/NAME.py.
COMMANDS = [
    "run", "generate", "chat", "image", "repl", "serve", "ps", "stop", "batch", "embed",
    "convert", "pull", "list", "rm", "info",
    "verify", "doctor", "benchmark", "perplexity",
]  # fmt: skip
ALIASES = {"ls": "list", "show": "info"}


class _Commands(click.Group):
    """A group that keeps its commands in order, and knows their aliases."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, ALIASES.get(cmd_name, cmd_name))


@click.group(
    cls=_Commands,
    commands={name: import_module(f"bonsai_mlx.cli.commands.{name}").command for name in COMMANDS},
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "show_default": True,
    },
    epilog="Try it with no download:  bonsai-mlx run demo 'Why is the sky blue?'",
)
@click.version_option(__version__, prog_name="bonsai-mlx")
@click.pass_context
def cli(context: click.Context) -> None:
    """Run and convert 1-bit and ternary Bonsai models.

    The flags for the model, for sampling and for the server have BONSAI_* variables (BONSAI_MODEL
    for --model). A flag beats its variable, which beats a .env file here or in a parent folder.
    """
    context.ensure_object(Variables).load_dotenv()
