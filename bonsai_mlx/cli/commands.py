"""The list of commands."""

import click

from bonsai_mlx import __version__
from bonsai_mlx.cli.batch import batch
from bonsai_mlx.cli.benchmark import benchmark
from bonsai_mlx.cli.chat import chat
from bonsai_mlx.cli.convert import convert
from bonsai_mlx.cli.doctor import doctor
from bonsai_mlx.cli.embed import embed
from bonsai_mlx.cli.generate import generate
from bonsai_mlx.cli.image import image
from bonsai_mlx.cli.info import info
from bonsai_mlx.cli.list import list_models
from bonsai_mlx.cli.perplexity import perplexity
from bonsai_mlx.cli.pull import pull
from bonsai_mlx.cli.repl import repl
from bonsai_mlx.cli.rm import rm
from bonsai_mlx.cli.run import run
from bonsai_mlx.cli.serve import serve
from bonsai_mlx.cli.variables import Variables
from bonsai_mlx.cli.verify import verify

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
