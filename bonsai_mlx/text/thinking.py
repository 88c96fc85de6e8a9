"""The tags around a model's reasoning, and the levels of reasoning effort."""

from collections.abc import Collection

THINK, THINK_END = "<think>", "</think>"
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def nearest_effort(wanted: str, taken: Collection[str]) -> str:
    """The level in `taken` that is nearest to `wanted`. A tie goes to the higher level."""
    place = EFFORTS.index
    return min(taken, key=lambda level: (abs(place(level) - place(wanted)), -place(level)))
