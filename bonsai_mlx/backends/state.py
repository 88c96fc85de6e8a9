"""What a sequence keeps between steps. The engine deals it out, and backends hold the bytes."""

from dataclasses import dataclass
from enum import Enum

from bonsai_mlx.formats.matrix import QuantType

PAGE = 64  # Positions in a KV page.
DELTA_HEAD = 128  # The size of a DeltaNet's keys and values.
TAPS = 4  # Of its convolution.
MAX_PENDING = 8  # Tokens whose inputs a slot can keep without taking them into its state.
WINDOW = TAPS - 1 + MAX_PENDING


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
        """The 16-bit words in one head's key or value: halves, or codes and a scale for each 32."""
        return self.qtype.size(head_size) // 2


@dataclass(frozen=True)
class Recurrence:
    """A sequence has one slot, with a part for each DeltaNet layer.

    A part is float32: the memories [value head, key, value], then a window of WINDOW rows of the
    layer's inputs. Three are the last that the memories took in, and the rest are pending.
    """

    layers: int
    key_heads: int
    value_heads: int

    @property
    def channels(self) -> int:
        """Queries, keys and values, which the convolution treats alike."""
        return (2 * self.key_heads + self.value_heads) * DELTA_HEAD

    @property
    def row_floats(self) -> int:
        """In a row of the window: the channels, then each value head's alpha, then its beta."""
        return self.channels + 2 * self.value_heads

    @property
    def state_floats(self) -> int:
        return self.value_heads * DELTA_HEAD * DELTA_HEAD

    @property
    def part_floats(self) -> int:
        return self.state_floats + WINDOW * self.row_floats


@dataclass(frozen=True)
class StateLayout:
    caches: int  # The layers that have keys and values. A page has a part for each.
    kv_heads: int
    head_size: int
    recurrence: Recurrence | None = None

    @property
    def slot_bytes(self) -> int:
        return 4 * self.recurrence.layers * self.recurrence.part_floats if self.recurrence else 0

    def cache_words(self, precision: Precision) -> int:
        """In one layer's part of a page."""
        return self.kv_heads * 2 * PAGE * precision.words(self.head_size)

    def page_bytes(self, precision: Precision = Precision.F16) -> int:
        return 2 * self.caches * self.cache_words(precision)
