"""A sequence that wants logits, as the scheduler sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Set

from bonsai_mlx.backends.state import Precision, pages_for
from bonsai_mlx.engine.cache.prefix_tree import Page
from bonsai_mlx.engine.cache.snapshots import Slot
from bonsai_mlx.engine.speculative.drafter import Drafter
from bonsai_mlx.formats.matrix import Floats


class Request(ABC):
    """Receives the logits of each position from `next_output` on, in order, until it is done."""

    def __init__(self, tokens: list[int], next_output: int, limit: int) -> None:
        self.tokens = tokens
        self.next_output = next_output
        self.limit = limit  # The most tokens that it will ever have.
        self.drafter: Drafter | None = None
        self.wants_states = False  # Final normalized states, in place of logits.
        self.boundaries: list[int] = []  # Where another prompt may well part from this one.
        self.snapshot_tokens: Set[int] = (
            frozenset()
        )  # Tokens after which one may part from its reply.
        self.forks: list[int] = []  # Where other requests will resume from its state.
        self._forked_from: tuple[Request, int] | None = None
        self.done = False
        self.error: Exception | None = None

        # Set by the scheduler.
        self.forget_state()
        self.cached = 0  # Those that it found ready when it was first admitted.
        self.precision = Precision.F16
        self.admitted_at: float | None = None

    @property
    def paused(self) -> bool:
        """Whether its reader has fallen so far behind that it should be left out of steps."""
        return False

    @property
    def backlog(self) -> int:
        """Tokens not yet computed: one while it decodes."""
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        return bool(self.pages) and self.backlog == 1

    @property
    def early(self) -> bool:
        """Whether it waits for an older request to compute the tokens that they share."""
        if not self._forked_from or self.admitted_at is not None:
            return False
        older, place = self._forked_from
        return not older.done and older.computed < place

    def fork_from(self, older: "Request", place: int) -> None:
        """Before either runs: leave the first tokens, which they share, to an older request."""
        self._forked_from = older, place
        older.forks.append(place)

    def page_numbers(self, stop: int) -> tuple[int, ...]:
        return tuple(page.number for page in self.pages[: pages_for(stop)])

    @abstractmethod
    def accept(self, logits: Floats) -> None:
        """Take one position's logits. For the last token's, append another or become done."""

    def forget_state(self) -> None:
        self.pages: list[Page] = []
        self.slot: Slot | None = None
        self.computed = 0  # Positions that `pages` and `slot` have taken in.
        self.snapshots_due: list[int] = []
        self.anchors: list[int] = []  # Where snapshots matter most; its prompt's end is last.

    def fail(self, error: Exception) -> None:
        self.error, self.done = error, True


class Scoring(Request):
    """Hands over each position of fixed tokens with its logits."""

    def __init__(self, tokens: list[int], take: Callable[[int, Floats], None], start: int) -> None:
        super().__init__(tokens, start, len(tokens))
        self._take = take

    def accept(self, logits: Floats) -> None:
        self._take(self.next_output, logits)
        self.done = self.done or self.next_output == len(self.tokens) - 1
