"""The precision of the KV cache that a new request is given."""

from collections.abc import Sequence

from bonsai_mlx.backends.state import Precision

# For each step down, the share of KV memory in use that takes it, and the share that undoes it.
# The gap keeps requests from alternating between precisions, which cannot share a step or a page.
_THRESHOLDS = [(0.6, 0.4), (0.8, 0.6)]


class PrecisionPolicy:
    def __init__(self, allowed: Sequence[Precision]) -> None:
        """`allowed` is finest first."""
        self._allowed, self._steps_down = allowed, 0

    def choose(self, pressure: float) -> Precision:
        down = sum(pressure > taken for taken, _ in _THRESHOLDS)
        not_undone = sum(pressure >= undone for _, undone in _THRESHOLDS)
        self._steps_down = max(down, min(self._steps_down, not_undone))
        return self._allowed[min(self._steps_down, len(self._allowed) - 1)]
