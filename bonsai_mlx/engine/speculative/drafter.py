"""Drafts: guesses at the next tokens, which one step can check. They never change a reply."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bonsai_mlx.engine.cache.snapshots import common_length
from bonsai_mlx.formats.matrix import Floats

LENGTHS = (1, 2, 3, 7)  # A slot can keep the longest pending.

_MEMORY = 0.8  # The share of a running average that each new sample leaves standing.
_MARGIN = 1.1  # A draft must promise this much more speed, since the promise is an estimate.
_FORGIVENESS = 0.001  # For each plain step.
_PROBE_SHARE = 0.01  # Of the time, at most, for guesses made only to see if they come true.


class Load(NamedTuple):
    """What a step that decodes some requests has taken on so far."""

    tokens: float  # That it can expect to give.
    drafted: int = 0
    seconds: float = 0  # Spent on guessing.

    def plus(self, length: int, acceptance: float, seconds_per_token: float) -> "Load":
        gained = sum(acceptance**n for n in range(1, length + 1))
        seconds = self.seconds + length * seconds_per_token
        return Load(self.tokens + gained, self.drafted + length, seconds)


class StepCosts:
    """Measured seconds for a step that decodes so many requests, by their drafts' total length."""

    def __init__(self, requests: int) -> None:
        self._requests, self.plain = requests, 0.0
        # Relative to a plain step, so that they hold as the context grows.
        self._ratios = {0: 1.0}

    def record(self, drafted: int, seconds: float) -> None:
        if not drafted:
            self.plain = _blend(self.plain or seconds, seconds)
            for length, ratio in self._ratios.items():  # Or one slow step would bar it for good.
                self._ratios[length] -= _FORGIVENESS * max(ratio - self._hope(length), 0)
        elif self.plain:
            ratio = min(seconds / self.plain, 1 + drafted / self._requests)
            self._ratios[drafted] = _blend(self._ratio(drafted), ratio)

    def best_length(self, load: Load, drafter: "Drafter", limit: int) -> int:
        def speed(length: int) -> float:
            after = load.plus(length, drafter.acceptance, drafter.pace.seconds_per_token)
            rate = after.tokens / (self._ratio(after.drafted) + after.seconds / self.plain)
            return rate if length else rate * _MARGIN ** (1 / self._requests)

        return max((n for n in (0, *LENGTHS) if n <= limit), key=speed) if self.plain else 0

    def _ratio(self, drafted: int) -> float:
        return self._ratios.get(drafted, self._hope(drafted))

    def _hope(self, drafted: int) -> float:
        """The first guess at a ratio is hopeful, or a length would never be tried."""
        return 1 + 0.3 * drafted / self._requests


def _blend(average: float, sample: float) -> float:
    return _MEMORY * average + (1 - _MEMORY) * sample


@dataclass
class Pace:
    """What guesses cost. A model's requests share it, so that only the first pays to find out."""

    seconds_per_token: float = 0
    seconds_to_read: float = 0  # For each token that the drafter has yet to catch up on.
    idle_steps: int = 0  # Since the last guess.

    def clock(self, seconds: float) -> None:
        self.seconds_per_token = _blend(self.seconds_per_token or seconds, seconds)


class Drafter(ABC):
    """Guesses for one request, and learns how often it is right."""

    read = 0  # Tokens that it need not catch up on.
    acceptance = 0.5
    window = 5  # About how many outcomes `acceptance` remembers.
    wants_states = False

    def __init__(self, pace: Pace | None = None) -> None:
        self.pace = pace or Pace()
        self._guess: list[int] = []
        self._guessed_at = self._outcomes = 0

    @abstractmethod
    def guess(self, tokens: list[int], count: int) -> list[int]:
        """Return up to `count` tokens that may follow."""

    def observe(self, states: Floats) -> None:  # noqa: B027
        """If it `wants_states`: the last layer's, for the positions that were just computed."""

    def draft(self, tokens: list[int], costs: StepCosts, load: Load, limit: int) -> list[int]:
        came = tokens[self._guessed_at :][: len(self._guess)]
        right = common_length(came, self._guess)
        for outcome in [1] * right + [0] * (right < len(came)):
            self._outcomes += 1  # The first estimate counts as three.
            self.acceptance += (outcome - self.acceptance) / min(self._outcomes + 3, self.window)

        pace, length = self.pace, costs.best_length(load, self, limit)
        probe = pace.seconds_per_token + (len(tokens) - self.read) * pace.seconds_to_read
        count = length or int(probe <= _PROBE_SHARE * costs.plain * pace.idle_steps)
        pace.idle_steps = 0 if count else pace.idle_steps + 1
        self._guess, self._guessed_at = self.guess(tokens, count) if count else [], len(tokens)
        return self._guess[:length]


class NgramDrafter(Drafter):
    """Guesses that the last few tokens will go on as they did before."""

    _SIZES = (6, 3)

    def __init__(self) -> None:
        super().__init__()
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def guess(self, tokens: list[int], count: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._ends.update(dict.fromkeys(self._grams(tokens, end), end))
        self._indexed = len(tokens)
        for gram in self._grams(tokens, len(tokens)):
            if gram in self._ends:  # A match near the end repeats, as a loop would.
                return (tokens[self._ends[gram] :][:count] * count)[:count]
        return []

    def _grams(self, tokens: list[int], end: int) -> Iterator[tuple[int, ...]]:
        return (tuple(tokens[end - size : end]) for size in self._SIZES if size <= end)
