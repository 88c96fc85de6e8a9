"""Drafts by n-gram lookup in the text so far, also known as prompt lookup."""

from collections.abc import Iterator
from itertools import takewhile

from bonsai_mlx.engine.speculative.drafter import Drafter


class NgramDrafter(Drafter):
    """Proposes that the last 6 tokens, or else the last 3, go on as they did before."""

    _SIZES = (6, 3)

    def __init__(self, image_pad: int | None = None) -> None:
        super().__init__()
        self._image_pad = image_pad
        self._ends: dict[tuple[int, ...], int] = {}  # Where each n-gram last ended.
        self._indexed = 0

    def propose(self, tokens: list[int], count: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._ends.update(dict.fromkeys(self._grams(tokens, end), end))
        self._indexed = len(tokens)
        for gram in self._grams(tokens, len(tokens)):
            if gram in self._ends:  # A match near the end repeats, as a loop would.
                following = (tokens[self._ends[gram] :][:count] * count)[:count]
                return list(takewhile(lambda token: token != self._image_pad, following))
        return []

    def _grams(self, tokens: list[int], end: int) -> Iterator[tuple[int, ...]]:
        return (tuple(tokens[end - size : end]) for size in self._SIZES if size <= end)
