"""Recurrent state. It cannot be cut back, so a prefix is reused from a snapshot of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from bonsai_mlx.backends.state import MAX_PENDING, Precision

_SPARSE = 4096  # Tokens between the snapshots of a long prompt.
_SHARES_LEFT = (3, 5, 10, 40)  # A new question on a document changes only the prompt's last part.
_EARLIEST = 32  # Fewer tokens are computed again about as fast as a snapshot is taken.
_SHORT = 96  # A shorter prompt is not worth the memory of a guess.

Snapshot = TypeVar("Snapshot")


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((n for n, (x, y) in pairs if x != y), min(len(a), len(b)))


@dataclass(eq=False)
class Slot:
    """One sequence's state. When no request holds it, it is a snapshot, and knows its tokens."""

    precision: Precision
    number: int
    committed: int = 0  # Tokens in its memories. It can resume there, or after any pending one.
    dirty: bool = False  # A step is changing it, or was cut short.
    tokens: list[int] = field(default_factory=list)
    anchor: bool = False  # Whether a next prompt is expected to resume here. If not, it is a guess.

    def reach(self, tokens: list[int]) -> int:
        """How many of these tokens a snapshot spares."""
        committed, last = self.committed, slice(max(self.committed - 16, 0), self.committed)
        if tokens[last] != self.tokens[last] or tokens[:committed] != self.tokens[:committed]:
            return 0
        return committed + common_length(
            self.tokens[committed:], tokens[committed : len(self.tokens)]
        )


def nearest(committed: Mapping[Snapshot, int], places: Iterable[int]) -> set[Snapshot]:
    """For each place, the last of one sequence's snapshots that can resume by then."""
    before = ([s for s in committed if committed[s] < place] for place in places)
    return {max(found, key=committed.__getitem__) for found in before if found}


def snapshot_places(start: int, end: int, diverged: int, likely: Sequence[int]) -> list[int]:
    """Where to take snapshots while tokens `start` to `end` of a prompt are computed.

    The one at the end has the generation prompt pending. So it serves a regenerated reply, and a
    next turn whose template leaves out the reasoning. This prompt has `diverged` from an earlier
    one, and the next may do so at the `likely` places.
    """
    if end - start <= MAX_PENDING:
        return []
    grain = 16 if end >= 512 else 1  # Steps of such lengths fill the kernels' tiles.
    tails = (end - end // share for share in _SHARES_LEFT)
    guesses = [*likely, *(at + (start - at) % grain for at in tails)] if end >= _SHORT else []
    places, gap = [start], min(max(end // 20, 2 * MAX_PENDING), 64)
    for at in sorted({diverged, *guesses, *range(0, end, _SPARSE)}):
        if max(places[-1] + gap, _EARLIEST) <= at <= end - MAX_PENDING:
            places.append(at)
    return [*places[1:], end]
