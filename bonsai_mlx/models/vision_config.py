"""The sizes of a vision tower, and the grid of tokens that it gives an image."""

import math
from dataclasses import dataclass
from typing import NamedTuple

MERGE = 2  # A token is a square of this many patches a side.
MIN_TOKENS = 8  # A smaller image is enlarged.


class Grid(NamedTuple):
    """The rows and columns of an image's tokens."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class VisionConfig:
    """The sizes of Qwen3.5's vision tower."""

    blocks: int
    width: int
    feed_forward: int
    heads: int
    output: int  # The width of a token's row, which is the language model's hidden size.
    patch: int = 16  # Pixels along a patch's side.
    table_side: int = 48  # The learned positions form a square of this many a side.
    epsilon: float = 1e-6

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def token_side(self) -> int:
        """The pixels along a token's side."""
        return MERGE * self.patch

    def grid(self, width: int, height: int, max_tokens: int) -> Grid:
        """Return the grid that is nearest to an image's size, within the limits on tokens."""
        side = self.token_side
        grid = Grid(round(height / side), round(width / side))
        if grid.tokens > max_tokens:
            shrink = math.sqrt(height * width / (side * side * max_tokens))
            return Grid(*(max(1, math.floor(size / shrink / side)) for size in (height, width)))
        if grid.tokens < MIN_TOKENS:
            grow = math.sqrt(side * side * MIN_TOKENS / (height * width))
            return Grid(*(math.ceil(size * grow / side) for size in (height, width)))
        return grid
