"""Snapshots of recurrent state, and the choice of where in a prompt to take them.

A KV cache can be cut back to any token, but recurrent state cannot. So a hybrid model reuses a
prefix only from a snapshot: a copy of its slot that was taken when it had read just that far. A
snapshot is large, so we take few, where a later prompt is likely to diverge from this prompt:

    At the prompt's end          A regenerated reply, or a next turn that drops the reasoning
    At the reply's end           A next turn that holds the reply as it was written
    In a long reply, at the      A next turn that keeps the reasoning, but changes the answer or
      model's markers              respells a tool call
    After the system prompt      Another chat with that system prompt
    After the last question      A new question after a loop of tool calls
    At an editor's cursor        The next keystroke
    Ever closer to the end       A new question on the same document
    Every 4,096 tokens           An edit far back
    Where this prompt diverged   The next prompt that diverges there
    Where a fork starts          The other answers to a multiple-choice question

A snapshot within a prompt keeps its last MAX_PENDING tokens pending: recorded, but not yet folded
into the state. It can therefore resume after any of them, and its position need not be exact.

The snapshots at the prompt's end, the system prompt, the last question, the cursor and the forks
are *anchors*, from which a next prompt is expected to resume. The others are *guesses*, which the
prefix cache evicts sooner.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeVar

from bonsai_mlx.backends.state import MAX_PENDING, Precision
from bonsai_mlx.models.config import TurnMarkers
from bonsai_mlx.text import fim
from bonsai_mlx.text.tokenizer import Tokenizer

_INTERVAL = 4096  # Tokens between the regular snapshots of a long prompt.
_TAIL_FRACTIONS = (3, 5, 10, 40)  # Snapshots with a third, a fifth... of the prompt left.
_EARLIEST = 32  # Fewer tokens are computed again about as fast as a snapshot is taken.
_DELETED = 64  # Tokens before an editor's cursor that can be deleted at little cost.
_SHORT_PROMPT = 96  # A shorter prompt is not worth the memory of snapshots at its turns and tail.

Snapshot = TypeVar("Snapshot")


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Return the length of the longest common prefix."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((n for n, (x, y) in pairs if x != y), min(len(a), len(b)))


@dataclass(eq=False)
class Slot:
    """A sequence's recurrent state. A slot that no request holds is a snapshot."""

    precision: Precision
    number: int
    committed: int = 0  # Tokens folded into the recurrent state. Any later tokens are pending.
    dirty: bool = False  # Whether a step is changing the state, or was cut short in doing so.
    tokens: list[int] = field(default_factory=list)  # A snapshot's tokens, the pending included.
    anchor: bool = False

    def reach(self, tokens: list[int]) -> int:
        """How many of a prompt's tokens this snapshot skips: 0 unless all the committed match."""
        committed = self.committed
        last = slice(max(committed - 16, 0), committed)  # Compared first, as a quick way out.
        if tokens[last] != self.tokens[last] or tokens[:committed] != self.tokens[:committed]:
            return 0
        pending = self.tokens[committed:]
        return committed + common_length(pending, tokens[committed : len(self.tokens)])


def nearest(committed: Mapping[Snapshot, int], positions: Iterable[int]) -> set[Snapshot]:
    """For each position, return the last of a sequence's snapshots committed before it."""
    before = ([s for s in committed if committed[s] < position] for position in positions)
    return {max(found, key=committed.__getitem__) for found in before if found}


def snapshot_positions(start: int, end: int, diverged: int, turns: Sequence[int]) -> list[int]:
    """Choose where to take snapshots while tokens `start` to `end` of a prompt are computed.

    `diverged` is how far the prompt matched cached pages, and `turns` are its `turn_boundaries`.
    """
    if end - start <= MAX_PENDING:
        return []  # So few tokens are cheap to compute again.
    candidates = {diverged, *range(0, end, _INTERVAL)}
    if end >= _SHORT_PROMPT:
        # A snapshot ends a step. In a long prompt, a guess moves on to a multiple of 16 tokens
        # from the start, since steps of such lengths fill the kernels' tiles.
        alignment = 16 if end >= 512 else 1
        tails = (end - end // fraction for fraction in _TAIL_FRACTIONS)
        candidates.update(turns, (at + (start - at) % alignment for at in tails))
    # Of the candidates within a twentieth of the prompt (16 to 64 tokens), only the first is taken.
    positions, gap = [start], min(max(end // 20, 2 * MAX_PENDING), 64)
    for at in sorted(candidates):
        if max(positions[-1] + gap, _EARLIEST) <= at <= end - MAX_PENDING:
            positions.append(at)
    return [*positions[1:], end]


def turn_boundaries(markers: TurnMarkers, tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Return the positions after a chat's system prompt and after its last question.

    The next prompt may drop the reasoning that follows the last question. Both positions lie a
    little way into the following turn, so that the tokens which open that turn are pending.
    """
    opening = tokenizer.markers.get(markers.turn_start)
    result = tokenizer.markers.get(markers.tool_result)
    turns = [at for at, token in enumerate(ids) if token == opening]

    def is_from(role: bytes, at: int) -> bool:
        start = ids[at + 1 : at + MAX_PENDING]
        return result not in start and b"".join(map(tokenizer.token_bytes, start)).startswith(role)

    first = [following for at, following in pairwise(turns[:2]) if is_from(b"system", at)]
    answers = [following for at, following in pairwise(turns) if is_from(b"user", at)]
    return [at + MAX_PENDING for at in first + answers[-1:]]


def cursor_boundaries(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Return the positions at which an editor's next prompt is likely to diverge from this one.

    A keystroke changes the tokens at the cursor. A deleted line changes some before it. A move to
    another place may change all but the other files, which come first.
    """
    if not (markers := fim.markers_in(tokenizer.markers)):
        return []
    opening, closing = tokenizer.markers[markers.prefix], tokenizer.markers[markers.suffix]
    if opening not in ids or closing not in ids:
        return []
    start, cursor = ids.index(opening), ids.index(closing)
    return [start, max(cursor - _DELETED, start), cursor]
