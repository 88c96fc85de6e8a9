"""`bonsai-mlx perplexity`: score a text."""

import math
from pathlib import Path
from typing import Any

import click

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import read_text
from bonsai_mlx.cli.flags import options
from bonsai_mlx.cli.terminal import console


@click.command("perplexity")
@click.argument("file", type=options.PATH)
@options.model
@click.option("--window", type=click.IntRange(2), default=512, metavar="N")
@options.as_json
def command(file: Path, window: int, as_json: bool, **given: Any) -> None:
    """Score a text; lower is better.

    The text is cut into windows of N tokens, and each token but a window's first is predicted from
    those before it in its window.
    """
    text = read_text(file)
    from bonsai_mlx.engine.loading.startup import load_engine
    from bonsai_mlx.engine.scoring import score

    engine = load_engine(options.load_settings(options.model.pick(given)))
    ids = engine.tokenizer.encode(text, markers=False)
    window = min(window, engine.context)
    if len(ids) < 2:
        raise InputError(f"{file} has {len(ids)} tokens; scoring needs at least 2.")

    scores: list[float] = []
    with console.progress("Scoring") as progress:
        for start in range(0, len(ids) - 1, window):
            part = ids[start : start + window]
            scores.extend(score(engine, part[:1], part[1:]))
            progress(start + len(part), len(ids))

    loss = -math.fsum(scores) / len(scores)
    result = math.exp(min(loss, 700))  # A larger exponent would overflow.
    if as_json:
        console.write_json(
            {"perplexity": result, "loss": loss, "tokens": len(scores), "window": window}
        )
    else:
        console.write(
            f"Perplexity {result:.3f} over {len(scores):,} tokens, in windows of {window:,}"
        )
