"""How much context fits in memory beside a model's weights."""

import logging
import math
from dataclasses import dataclass

from bonsai_mlx import machine
from bonsai_mlx.backends.step import PAGE, page_bytes, pages_for
from bonsai_mlx.engine.sampling import check_number
from bonsai_mlx.errors import InputError, ModelError
from bonsai_mlx.files import format_size
from bonsai_mlx.formats.checkpoint import Checkpoint

log = logging.getLogger(__name__)

SHARE = 0.75  # Of the machine's memory; the rest is left to the system and to Python.


@dataclass(frozen=True)
class Budget:
    """Sizes in bytes. KV pages are allocated as they fill, so a long context is free until used."""

    weights: int
    page: int
    usable: int

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Budget":
        weights = checkpoint.loaded_size()
        return cls(weights, page_bytes(checkpoint.config), int(SHARE * machine.memory()))

    @property
    def longest_context(self) -> int:
        return max(0, (self.usable - self.weights) // self.page * PAGE)

    def needed(self, context: int) -> int:
        return self.weights + pages_for(context) * self.page


def choose_context(checkpoint: Checkpoint, budget: Budget, asked: int | None) -> int:
    own, longest = checkpoint.config.context, budget.longest_context
    if asked is not None and check_number("context", asked, int, 2, math.inf) > own:
        raise InputError(f"A context of {asked:,} is more than this model's {own:,}.")
    context = asked or min(own, max(longest, PAGE))
    if context > longest:
        fix = f"Use --context {longest} or less." if longest else "Use a smaller model."
        raise ModelError(
            f"{checkpoint.name} with a context of {context:,} needs "
            f"{format_size(budget.needed(context))}, but this machine can spare "
            f"{format_size(budget.usable)}. {fix}"
        )
    if asked is None and context < own:
        log.info(
            "The context is %s tokens: the model's %s would not fit.", f"{context:,}", f"{own:,}"
        )
    return context
