"""The layout of what a sequence keeps between steps: KV pages, and a slot of recurrent state.

The engine hands out the numbers of pages and slots, and a backend holds their bytes.
"""

from dataclasses import dataclass
from enum import Enum

from bonsai_mlx.formats.matrix import QuantType

PAGE = 64  # Positions in a KV page.
DELTA_HEAD = 128  # The size of a DeltaNet's keys and values.
TAPS = 4  # The width of a DeltaNet's convolution.
MAX_PENDING = 8  # Tokens whose inputs a slot can hold without committing them to its state.
WINDOW = TAPS - 1 + MAX_PENDING  # Rows of inputs in a slot.


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


class Precision(Enum):
    """How keys and values are stored, finest first. Each precision numbers its own pages."""

    F16 = ("f16", QuantType.F16)
    Q8 = ("q8", QuantType.INT8)
    Q4 = ("q4", QuantType.INT4)

    def __init__(self, label: str, qtype: QuantType) -> None:
        self.label, self.qtype = label, qtype

    def words(self, head_size: int) -> int:
        """The 16-bit words in one head's key or value: float16s, or codes and their scales."""
        return self.qtype.size(head_size) // 2


@dataclass(frozen=True)
class Recurrence:
    """The layout of a slot, which holds one sequence's recurrent state.

    A slot has a part for each DeltaNet layer. A part is float32: the state [value head, key,
    value], then a window of WINDOW rows of the layer's inputs. The first three rows are for the
    latest committed tokens, which the convolution needs, and the rest for pending ones; see `Span`.
    """

    layers: int
    key_heads: int
    value_heads: int

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values, which the convolution treats alike."""
        return (2 * self.key_heads + self.value_heads) * DELTA_HEAD

    @property
    def row_floats(self) -> int:
        """The width of a row of the window: the channels, every head's alpha, and every beta."""
        return self.channels + 2 * self.value_heads

    @property
    def state_floats(self) -> int:
        return self.value_heads * DELTA_HEAD * DELTA_HEAD

    @property
    def part_floats(self) -> int:
        return self.state_floats + WINDOW * self.row_floats


@dataclass(frozen=True)
class StateLayout:
    """All that a backend needs to know to size a model's pages and slots."""

    kv_layers: int  # How many layers have keys and values. A page has a part for each.
    kv_heads: int
    head_size: int
    recurrence: Recurrence | None = None

    @property
    def slot_bytes(self) -> int:
        return 4 * self.recurrence.layers * self.recurrence.part_floats if self.recurrence else 0

    def cache_words(self, precision: Precision) -> int:
        """The 16-bit words in one layer's part of a page."""
        return self.kv_heads * 2 * PAGE * precision.words(self.head_size)

    def page_bytes(self, precision: Precision = Precision.F16) -> int:
        return 2 * self.kv_layers * self.cache_words(precision)
