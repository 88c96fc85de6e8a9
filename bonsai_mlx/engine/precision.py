"""The precision of the KV cache that a new request is given."""

KV_BITS = {"f16": 16, "q8": 8, "q4": 4}
KV_NAMES = {bits: name for name, bits in KV_BITS.items()}

# For each step down, the share of KV memory in use that takes it, and the share that undoes it.
# The gap keeps requests from alternating between precisions, which cannot share a step or a page.
_THRESHOLDS = [(0.6, 0.4), (0.8, 0.6)]


class Precision:
    def __init__(self, setting: str) -> None:
        self._fixed = KV_BITS.get(setting)
        self._steps_down = 0

    def choose(self, pressure: float) -> int:
        down = sum(pressure > taken for taken, _ in _THRESHOLDS)
        not_undone = sum(pressure >= undone for _, undone in _THRESHOLDS)
        self._steps_down = max(down, min(self._steps_down, not_undone))
        return self._fixed or 16 >> self._steps_down
