"""The levels of reasoning effort that clients ask for, and those that a template takes."""

from collections.abc import Collection

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def nearest_effort(wanted: str, taken: Collection[str]) -> str:
    """Between two that are as near, the higher."""
    place = EFFORTS.index
    return min(taken, key=lambda level: (abs(place(level) - place(wanted)), -place(level)))
