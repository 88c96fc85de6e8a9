"""The description of one forward pass, whether for prefill, decode, a batch or a draft."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.state import PAGE, Precision
from bonsai_mlx.base.arrays import Floats

Indexes = NDArray[np.int32]

SHORT_SPAN = 8  # The most tokens in a span of decode or of a draft. A longer one is prefill.
_MAX_PARTIAL_RESULTS = 2048  # See `needs_stages`. This many take 34 MB a layer on Bonsai 8B.


class ImageTokens(NamedTuple):
    """Where an image's tokens lie in a sequence. They fill its grid row by row."""

    start: int
    rows: int
    columns: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns


class Span(NamedTuple):
    """Positions `start` to `stop` of one sequence, with logits wanted for the last `outputs`.

    Recurrent state cannot be rolled back, so tokens that may be rejected, such as a draft, must not
    enter it yet. The last `pending` tokens only have their inputs saved in the slot. The sequence's
    next span gives the number that were accepted as `replayed`, and those are run again ahead of
    its own tokens.
    """

    start: int
    stop: int
    outputs: int
    pages: tuple[int, ...]  # The page table: a page number for each 64 positions, up to `stop`.
    precision: Precision = Precision.F16  # The same in all of a step's spans.
    slot: int = 0  # The sequence's recurrent state, if the model has any. No two spans share it.
    replayed: int = 0
    pending: int = 0
    images: tuple[ImageTokens, ...] = ()  # The sequence's, in order. They move RoPE's positions.

    @property
    def fresh(self) -> bool:
        """Whether the recurrent state starts from zeros, whatever the slot holds."""
        return self.start == self.replayed


def needs_stages(spans: Sequence[Span]) -> bool:
    """Whether a GPU runs a step in stages of a layer or two, to bound its time and temporaries.

    Prefill needs stages, and so does a step with many pages to attend to. Attention gives every
    token a partial result for each page of the step's longest sequence.
    """
    lengths = [span.stop - span.start for span in spans if span.pages]
    partial_results = sum(lengths) * max(len(span.pages) for span in spans)
    return max(lengths, default=0) > SHORT_SPAN or partial_results > _MAX_PARTIAL_RESULTS


@dataclass(frozen=True, eq=False)
class Step:
    """Spans laid end to end: everything about a forward pass but its token ids."""

    spans: Sequence[Span]
    positions: Indexes  # [tokens]
    first_pages: Indexes  # [tokens]: where the token's sequence starts in `pages`
    pages: Indexes  # The spans' page tables, end to end.
    outputs: Indexes  # The tokens whose logits are wanted.
    rope_table: Floats  # [tokens, rope_dims]: RoPE's cosines, then its sines
    given: Floats | None = None  # [tokens, width]: input rows, for `Ops.given`

    @classmethod
    def of(
        cls,
        spans: Sequence[Span],
        rope_table: Callable[[list[int]], Floats],
        given: Floats | None = None,
    ) -> "Step":
        """Make the step for these spans. `rope_table` gives the table's rows for positions."""
        positions: list[int] = []
        first_pages: list[int] = []
        outputs: list[int] = []
        pages: list[int] = []
        for span in spans:
            positions += range(span.start, span.stop)
            first_pages += [len(pages)] * (span.stop - span.start)
            outputs += range(len(positions) - span.outputs, len(positions))
            pages += span.pages
        a, b, c, d = (np.array(x, np.int32) for x in (positions, first_pages, pages, outputs))
        return cls(spans, a, b, c, d, rope_table(positions), given)

    @classmethod
    def of_rows(cls, given: Floats) -> "Step":
        """Make a step for a pass that keeps no state: no pages, and every row an output."""
        count = len(given)
        no_rope = np.zeros((count, 0), np.float32)
        return cls.of([Span(0, count, count, ())], lambda _: no_rope, given)

    @property
    def precision(self) -> Precision:
        return self.spans[0].precision

    @property
    def written_pages(self) -> Indexes:
        """The page that takes each token's key and value."""
        return self.pages.take(self.first_pages + self.positions // PAGE)
