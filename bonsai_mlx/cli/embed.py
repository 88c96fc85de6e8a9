"""bonsai-mlx embed"""

import sys
from typing import Any

import click

from bonsai_mlx.base.files import decode_text
from bonsai_mlx.cli import console, options


@click.command()
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@options.model
@click.option(
    "--dimensions", type=click.IntRange(1), metavar="N", help="Keep each vector's first N values."
)
def embed(texts: tuple[str, ...], dimensions: int | None, **given: Any) -> None:
    """Print each text's vector, as a line of JSON.

    With no TEXT, each line of standard input that is not blank is one. A chat model makes a weak
    embedder: use one that was trained for it, such as Qwen/Qwen3-Embedding-0.6B.
    """
    options.refuse_model_as_prompt(texts[0] if texts else None)
    texts = texts if texts not in ((), ("-",)) else _piped_lines()
    from bonsai_mlx.api.loading import load_engine
    from bonsai_mlx.engine.embedding import Embeddings

    engine = load_engine(options.load_settings(options.model.pick(given)))
    for text, vector in zip(texts, Embeddings(engine, texts, dimensions).vectors(), strict=True):
        console.write_json({"text": text, "embedding": vector.tolist()})


def _piped_lines() -> tuple[str, ...]:
    if not sys.stdin or sys.stdin.isatty():
        raise click.UsageError("There is no text. Try: bonsai-mlx embed -m demo oak elm")
    lines = decode_text(sys.stdin.buffer.read(), "Standard input").split("\n")
    return tuple(line for line in lines if line.strip())
