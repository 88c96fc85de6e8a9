"""How Qwen3.5's family is chatted with: its sampling defaults, and the markers of its turns."""

import re
from collections.abc import Mapping
from enum import Enum, auto

from bonsai_mlx.models.config import Config, TurnMarkers

TURN_MARKERS = TurnMarkers("<|im_start|>", "<tool_response>", ("</think>", "<tool_call>"))


class _Family(Enum):
    """The hybrids that PrismML samples alike."""

    SMALL = auto()  # Bonsai 2 2B, 4B and 9B, and any that we do not know.
    LARGE = auto()  # Bonsai 2 27B, and Bonsai 2.5.
    FIRST_27B = auto()


# These are PrismML's, except max_tokens: reasoning often runs to many thousands of tokens.
_USUAL = {"temperature": 1.0, "top_p": 0.95, "top_k": 20}
_FIRST_27B = _USUAL | {"temperature": 0.7}
_THINKING: dict[_Family, dict[str, float]] = {
    _Family.SMALL: {"max_tokens": 32_768, "recent_penalty": 1.0},
    _Family.LARGE: {"max_tokens": 32_768, "min_p": 0.05},
    _Family.FIRST_27B: {"max_tokens": 32_768},
}
_DIRECT = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "recent_penalty": 1.5}

_NAMES = {
    _Family.LARGE: r"bonsai[-_ ]?2([._]5(?![\db])|[-_ ]27b)",
    _Family.FIRST_27B: r"bonsai[-_ ]?27b",
}


def sampling_defaults(
    config: Config, stored: Mapping[str, float], name: str, rotated: bool, thinking: bool | None
) -> Mapping[str, float]:
    """See `Config.sampling_defaults`. The settings in such a model's file are those for thinking.

    Plain text, which neither opens nor closes the reasoning, gets no penalty.
    """
    family = _family_of(config, name, rotated)
    own = {**(_FIRST_27B if family is _Family.FIRST_27B else _USUAL), **stored}
    if thinking:
        return _THINKING[family] | own
    return own if thinking is None or family is _Family.FIRST_27B else own | _DIRECT


def _family_of(config: Config, name: str, rotated: bool) -> _Family:
    """Tell the family by the model's shape, and where that leaves a doubt, by its name."""
    from bonsai_mlx.models.published_shapes import (
        HYBRID_SHAPES,  # That module imports the architecture.
    )

    size = config.layers, config.hidden
    shapes = [key for key, shape in HYBRID_SHAPES.items() if (shape.layers, shape.hidden) == size]
    if shapes and "27b" not in shapes:
        return _Family.SMALL
    for family, pattern in _NAMES.items():
        if re.search(pattern, name, re.IGNORECASE):
            return family
    if shapes:
        return _Family.LARGE if rotated else _Family.FIRST_27B
    return _Family.SMALL
