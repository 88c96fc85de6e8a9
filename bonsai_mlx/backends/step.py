"""The one kind of step. Prefill, decode, batching and checking a draft are all this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.state import PAGE, Precision
from bonsai_mlx.base.arrays import Floats

Indexes = NDArray[np.int32]

SHORT_SPAN = 8  # The most tokens in a span of decode or of a draft. A longer one is prefill.
_MOST_UNSTAGED_PAGES = 2048  # Attention's partial results then take 34 MB a layer on the 8B.


class Span(NamedTuple):
    """Positions start to stop of one sequence, with logits wanted for the last `outputs`.

    Recurrent state cannot be cut back, so the last `pending` tokens are only noted in the slot. The
    next span says how many of them stand, and they are `replayed` before its own. If those reach
    back to position 0, the state starts from zeros, whatever the slot holds.
    """

    start: int
    stop: int
    outputs: int
    pages: tuple[int, ...]  # The page that holds each 64 positions, up to `stop`.
    precision: Precision = Precision.F16  # A step has only one.
    slot: int = 0  # Each of a step's spans has its own. Only a recurrent model has slots.
    replayed: int = 0
    pending: int = 0

    @property
    def fresh(self) -> bool:
        return self.start == self.replayed


def needs_stages(spans: Sequence[Span]) -> bool:
    """Whether a GPU runs a step in stages of a layer or two, to bound its time and temporaries.

    Prefill needs stages, and so does a step with many pages to attend to. Attention gives every
    token a partial result for each page of the step's longest sequence.
    """
    lengths = [span.stop - span.start for span in spans if span.pages]
    pages = sum(lengths) * max(len(span.pages) for span in spans)
    return max(lengths, default=0) > SHORT_SPAN or pages > _MOST_UNSTAGED_PAGES


@dataclass(frozen=True, eq=False)
class Step:
    """Spans laid end to end: everything about a forward pass but its token ids."""

    spans: Sequence[Span]
    positions: Indexes  # [tokens]
    first_pages: Indexes  # [tokens]: where the token's sequence starts in `pages`
    pages: Indexes
    outputs: Indexes  # The tokens whose logits are wanted.
    rope_table: Floats  # [tokens, rotary width]: RoPE's cosines, then its sines
    given: Floats | None = None  # [tokens, width]: rows that the host hands to the pass

    @classmethod
    def of(
        cls,
        spans: Sequence[Span],
        rope_table: Callable[[list[int]], Floats],
        given: Floats | None = None,
    ) -> "Step":
        positions: list[int] = []
        first_pages: list[int] = []
        outputs: list[int] = []
        starts = accumulate((len(span.pages) for span in spans), initial=0)
        for span, first_page in zip(spans, starts, strict=False):
            positions += range(span.start, span.stop)
            first_pages += [first_page] * (span.stop - span.start)
            outputs += range(len(positions) - span.outputs, len(positions))
        pages = [page for span in spans for page in span.pages]
        a, b, c, d = (np.array(x, np.int32) for x in (positions, first_pages, pages, outputs))
        return cls(spans, a, b, c, d, rope_table(positions), given)

    @classmethod
    def of_rows(cls, given: Floats) -> "Step":
        """For a pass that keeps no state. It has no pages, and every row is an output."""
        count = len(given)
        return cls.of(
            [Span(0, count, count, ())], lambda _: np.zeros((count, 0), np.float32), given
        )

    @property
    def precision(self) -> Precision:
        return self.spans[0].precision

    @property
    def written_pages(self) -> Indexes:
        """The page that takes each token's key and value."""
        return self.pages.take(self.first_pages + self.positions // PAGE)
