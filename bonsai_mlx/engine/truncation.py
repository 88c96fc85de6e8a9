"""Truncation: cutting a conversation that has outgrown the context down to its latest turns."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from bonsai_mlx.base.errors import ContextLengthError
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import Options

log = logging.getLogger(__name__)


class Truncator:
    """Truncates the prompts of one conversation. All before the first user message stays."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._turns_seen = 64  # A guess at how many turns the next prompt will hold.
        self.turns_left_out = 0  # Of the latest prompt.

    def generation(self, messages: Sequence[Mapping[str, Any]], options: Options) -> Generation:
        """Make a reply's request, leaving out as few old turns as give the reply some room."""
        starts = [n for n, message in enumerate(messages) if message.get("role") == "user"] or [0]
        room = min(self._engine.context // 4, 512)

        @cache
        def attempt(dropped: int) -> Generation:
            kept = [*messages[: starts[0]], *messages[starts[dropped] :]]
            return self._engine.generation(kept, options)

        @cache
        def fits(dropped: int) -> bool:
            try:
                made = attempt(dropped)
            except ContextLengthError:
                return False
            return made.limit < self._engine.context or made.limit - made.prompt_length >= room

        # Only the turns at the end can fit, so the search starts there, from what fitted last time.
        dropped = _first(fits, len(starts) - 1, guess=len(starts) - self._turns_seen)
        generation, self._turns_seen = attempt(dropped), len(starts) - dropped + 1
        self.turns_left_out = dropped
        if dropped:
            log.warning(
                "The context is full: the model no longer sees the first %d turn(s).", dropped
            )
        return generation


def _first(holds: Callable[[int], bool], last: int, guess: int) -> int:
    """Return the least n from 0 to `last` for which `holds(n)`, or else `last`.

    A galloping search: strides double from the guess, and a bisection follows.
    """
    low = high = min(max(guess, 0), last)
    stride = 1
    while high < last and not holds(high):
        low, high, stride = high + 1, min(high + stride, last), 2 * stride
    while low > 0 and holds(low - 1):
        low, high, stride = max(low - stride, 0), low - 1, 2 * stride
    return bisect_left(range(last), True, low, high, key=holds)
