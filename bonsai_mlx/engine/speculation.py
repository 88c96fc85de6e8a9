"""Drafts: guesses at the next tokens, which one step can check. They never change a reply."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from bonsai_mlx.engine.pages import common_length

LENGTHS = (1, 3, 7)  # With the token before them, these fill the kernels' tiles.

_MEMORY = 0.8  # The share of a running average that each new sample leaves standing.
_MARGIN = 1.1  # A draft must promise this much more speed, since the promise is an estimate.


class StepCosts:
    """Measured seconds for a step that decodes one request, by the length of its draft."""

    def __init__(self) -> None:
        self._plain: float | None = None
        # Relative to a plain step, so that they hold as the context grows. The first guesses are
        # hopeful, or a length would never be tried.
        self._ratios = {length: 1 + 0.3 * length for length in LENGTHS}

    def record(self, length: int, seconds: float) -> None:
        if not length:
            self._plain = _blend(self._plain or seconds, seconds)
        elif self._plain and length in self._ratios:
            self._ratios[length] = _blend(
                self._ratios[length], min(seconds / self._plain, 1 + length)
            )

    def best_length(self, acceptance: float, seconds_per_token: float, limit: int) -> int:
        def speed(length: int) -> float:
            tokens = sum(acceptance**n for n in range(length + 1))
            drafting = length * seconds_per_token / (self._plain or 1)
            return tokens / (self._ratios[length] + drafting) if length else _MARGIN

        return max((n for n in (0, *LENGTHS) if n <= limit), key=speed) if self._plain else 0


def _blend(average: float, sample: float) -> float:
    return _MEMORY * average + (1 - _MEMORY) * sample


class Drafter(ABC):
    """Guesses for one request, and learns how often it is right."""

    seconds_per_token = 0.0

    def __init__(self) -> None:
        self.acceptance = 0.5
        self._guess: list[int] = []
        self._guessed_at = 0

    @abstractmethod
    def guess(self, tokens: list[int], count: int) -> list[int]:
        """Return up to `count` tokens that may follow."""

    def worth_a_probe(self) -> bool:
        """Whether to guess one token that will not be used, only to see if it comes true."""
        return True

    def draft(self, tokens: list[int], costs: StepCosts, limit: int) -> list[int]:
        came = tokens[self._guessed_at :][: len(self._guess)]
        right = common_length(came, self._guess)
        for outcome in [1] * right + [0] * (right < len(came)):
            self.acceptance = _blend(self.acceptance, outcome)

        length = costs.best_length(self.acceptance, self.seconds_per_token, limit)
        count = length or self.worth_a_probe()
        self._guess, self._guessed_at = self.guess(tokens, count) if count else [], len(tokens)
        return self._guess[:length]


class Lookup(Drafter):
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
