"""From a checkpoint and the resource options to a running engine."""

from typing import Any

from bonsai_mlx.engine.budget import Budget, choose_context
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.formats.checkpoint import Checkpoint
from bonsai_mlx.formats.sources import Source, open_checkpoint
from bonsai_mlx.selection import load_network, thread_count


def load_engine(
    model: Source, *, tokenizer: Source | None = None, layout: str | None = None, **resources: Any
) -> Engine:
    return start_engine(open_checkpoint(model, tokenizer=tokenizer, layout=layout), **resources)


def start_engine(
    checkpoint: Checkpoint,
    *,
    backend: str = "auto",
    context: int | None = None,
    threads: int | None = None,
) -> Engine:
    threads = thread_count(threads)
    context = choose_context(checkpoint, Budget.of(checkpoint), context)
    return Engine(checkpoint, load_network(checkpoint, backend, threads), context)
