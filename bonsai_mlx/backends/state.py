"""The layout of what a sequence keeps between steps: KV pages, and a slot of recurrent state.

The engine hands out the numbers of pages and slots, and a backend holds their bytes.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base.arrays import Floats

PAGE = 64  # Positions in a KV page.
DELTA_HEAD = 128  # The size of a DeltaNet's keys and values.
TAPS = 4  # The width of a DeltaNet's convolution.
MAX_PENDING = 8  # Tokens whose inputs a slot can hold without committing them to its state.
WINDOW = TAPS - 1 + MAX_PENDING  # Rows of inputs in a slot.


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


class Precision(Enum):
    """How keys and values are stored, finest first. Each precision numbers its own pages."""

    F16 = ("f16", 16)
    Q8 = ("q8", 8)
    Q4 = ("q4", 4)  # On average: keys have five bits, and values three.

    def __init__(self, label: str, bits: int) -> None:
        self.label, self.bits, self.quantized = label, bits, bits < 16

    def entry_bytes(self, head_size: int) -> int:
        """The bytes of one token's key and value in one head, with their scales if quantized."""
        return 2 * (head_size * self.bits // 8 + (4 if self.quantized else 0))


class PageContents(NamedTuple):
    """A KV page in the form that all backends exchange, and that the prompt cache stores.

    `codes` is [layer, key or value, KV head, position, dimension], of float16 or int8. In q4 the
    second axis has length 1, since a key and a value share each byte; see `arithmetic.encode_kv`.
    """

    codes: NDArray[Any]
    scales: Floats  # [layer, key or value, KV head, position]. In f16 the second axis is empty.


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
        return self.kv_heads * PAGE * precision.entry_bytes(self.head_size) // 2

    def page_bytes(self, precision: Precision = Precision.F16) -> int:
        return 2 * self.kv_layers * self.cache_words(precision)

    def empty_page(self, precision: Precision) -> PageContents:
        def zeros(halves: int, dtype: type, *size: int) -> NDArray[Any]:
            return np.zeros((self.kv_layers, halves, self.kv_heads, PAGE, *size), dtype)

        if precision is Precision.F16:
            return PageContents(zeros(2, np.float16, self.head_size), zeros(0, np.float32))
        halves, dtype = (2, np.int8) if precision is Precision.Q8 else (1, np.uint8)
        return PageContents(zeros(halves, dtype, self.head_size), zeros(2, np.float32))
