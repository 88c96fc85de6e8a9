"""A step as the kernels see it: a StepLayout, the page table and other arrays."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.gpu.geometry import round_up
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.backends.step import SHORT_SPAN, Indexes, Step

_PAGE_BUCKET = 8  # Page counts are rounded up to this, so that a recording lasts 512 tokens.


class StepLayout(NamedTuple):
    """The shapes in a step. Steps with equal layouts can share a recording."""

    precision: Precision
    tokens: int
    pages: int  # In each token's row of the page table.
    outputs: int
    spans: tuple[int, ...]  # Each span's length, if any is long or the model is recurrent.
    widths: tuple[int, int]  # Of RoPE's table, and of the given rows.

    @property
    def long(self) -> bool:
        return max(self.spans, default=0) > SHORT_SPAN


def at_least_eight(values: Indexes) -> Indexes:
    """Pad with zeros. MLX puts a shorter array in another address space, and so recompiles."""
    return np.concatenate([values, np.zeros(max(0, 8 - len(values)), np.int32)])


def tabulate(step: Step, recurrent: bool) -> tuple[StepLayout, list[NDArray[Any]]]:
    """Return a step's layout, and its arrays in the order that GpuOps takes after the ids."""
    pages = round_up(max(len(span.pages) for span in step.spans), _PAGE_BUCKET)
    table = np.zeros((len(step.positions), 1 + pages), np.int32)
    table[:, 0] = step.positions
    first, recurrences = 0, []
    for span in step.spans:
        end = first + span.stop - span.start
        if recurrent:  # See delta_net.metal.
            facts = first, end - first, span.replayed, span.pending, span.fresh
            recurrences.append(at_least_eight(np.array(facts, np.int32)))
        table[first:end, 1 : 1 + len(span.pages)] = span.pages
        first = end

    outputs = step.outputs if len(step.outputs) else np.zeros(1, np.int32)  # No launch is empty.
    lengths = tuple(span.stop - span.start for span in step.spans)
    spans = lengths if recurrent or max(lengths) > SHORT_SPAN else ()
    given = np.zeros((len(table), 0), np.float32) if step.given is None else step.given
    widths = step.rope_table.shape[1], given.shape[1]
    layout = StepLayout(step.precision, len(table), pages, len(outputs), spans, widths)
    return layout, [table, step.rope_table, outputs, given, *recurrences]


def query_tiles(lengths: tuple[int, ...], shared: int, together: int) -> Indexes:
    """Return the first and last query of each tile, as attend_prefill.metal takes them.

    `shared` heads share a KV head, and a SIMD group takes `together` queries. There are no tiles if
    they would be more than half empty.
    """
    counts = [length * shared for length in lengths]
    computed = sum(round_up(count, together) for count in counts)
    tiles, first, size = [], 0, 4 * together
    if computed <= 2 * sum(counts):
        for count in counts:
            tiles += [(first + n, first + min(n + size, count) - 1) for n in range(0, count, size)]
            first += count
    return np.array(tiles, np.int32).ravel()
