"""The list of commands."""

import click

from bonsai_mlx import __version__
from bonsai_mlx.cli.commands.batch import batch
from bonsai_mlx.cli.commands.benchmark import benchmark
from bonsai_mlx.cli.commands.chat import chat
from bonsai_mlx.cli.commands.convert import convert
from bonsai_mlx.cli.commands.doctor import doctor
from bonsai_mlx.cli.commands.embed import embed
from bonsai_mlx.cli.commands.generate import generate
from bonsai_mlx.cli.commands.image import image
from bonsai_mlx.cli.commands.info import info
from bonsai_mlx.cli.commands.list import list_models
from bonsai_mlx.cli.commands.perplexity import perplexity
from bonsai_mlx.cli.commands.pull import pull
from bonsai_mlx.cli.commands.repl import repl
from bonsai_mlx.cli.commands.rm import rm
from bonsai_mlx.cli.commands.run import run
from bonsai_mlx.cli.commands.serve import serve
from bonsai_mlx.cli.commands.verify import verify
from bonsai_mlx.cli.flags.variables import Variables

COMMANDS = [
    run,
    generate,
    chat,
    image,
    repl,
    serve,
    batch,
    embed,
    convert,
    pull,
    list_models,
    rm,
    info,
    verify,
    doctor,
    benchmark,
    perplexity,
]
ALIASES = {"ls": "list"}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # In the order above, where click would sort them.

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, ALIASES.get(cmd_name, cmd_name))


@click.group(
    cls=_Commands,
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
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
