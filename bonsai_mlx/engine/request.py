"""A sequence that wants logits, as the scheduler sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from bonsai_mlx.formats.matrix import Floats


class Request(ABC):
    """Receives the logits of each position from `next_output` on, in order, until it is done."""

    def __init__(self, tokens: list[int], next_output: int) -> None:
        self.tokens = tokens
        self.next_output = next_output
        self.done = False
        self.error: Exception | None = None

        # The scheduler's own.
        self.computed = 0  # Positions whose keys and values are in `pages`.
        self.pages: list[int] = []

    @property
    def paused(self) -> bool:
        """Whether its reader has fallen so far behind that it should be left out of steps."""
        return False

    @abstractmethod
    def accept(self, logits: Floats) -> None:
        """Take one position's logits. For the last token's, append another or become done."""

    def fail(self, error: Exception) -> None:
        self.error, self.done = error, True


class Scoring(Request):
    """Hands over the logits of fixed tokens, from position `first` on."""

    def __init__(self, tokens: list[int], first: int, take: Callable[[int, Floats], None]) -> None:
        super().__init__(tokens, first)
        self._take = take

    def accept(self, logits: Floats) -> None:
        self._take(self.next_output, logits)
        self.done = self.next_output == len(self.tokens) - 1
