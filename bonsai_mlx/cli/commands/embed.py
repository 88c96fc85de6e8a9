"""`bonsai-mlx embed`: print the embedding of each text."""

import re
from typing import Any

import click

from bonsai_mlx.cli.flags import options
from bonsai_mlx.cli.flags.arguments import mention_unread_input, read_pipe, refuse_model_as_prompt
from bonsai_mlx.cli.terminal import console


@click.command("embed")
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@options.model
@click.option(
    "--dimensions", type=click.IntRange(1), metavar="N", help="Keep each vector's first N values."
)
def command(texts: tuple[str, ...], dimensions: int | None, **given: Any) -> None:
    """Print each text's vector, as a line of JSON.

    With no TEXT, each line of standard input that is not blank is one. A chat model makes a weak
    embedder: use one that was trained for it, such as Qwen/Qwen3-Embedding-0.6B.
    """
    refuse_model_as_prompt(texts[0] if texts else None)
    if texts in ((), ("-",)):
        texts = tuple(line for line in re.split("[\r\n]", read_pipe()) if line.strip())
    if not texts:
        raise click.UsageError("There is no text. Try: bonsai-mlx embed -m demo oak elm")
    mention_unread_input("To embed it, give no TEXT.")
    from bonsai_mlx.engine.embedding import Embeddings
    from bonsai_mlx.engine.loading.startup import load_engine

    engine = load_engine(options.load_settings(options.model.pick(given)))
    for text, vector in zip(texts, Embeddings(engine, texts, dimensions).vectors(), strict=True):
        console.write_json({"text": text, "embedding": vector.tolist()})
