"""A model's own sampling settings, which for Qwen3.5's family depend on whether it is thinking."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.published import HYBRID_SHAPES
from bonsai_mlx.text.thinking import THINK, THINK_END
from bonsai_mlx.text.tokenizer import Tokenizer


class _Family(Enum):
    """The hybrids that PrismML samples alike."""

    SMALL = auto()  # Bonsai 2 2B, 4B and 9B, and any that we do not know.
    LARGE = auto()  # Bonsai 2 27B, and Bonsai 2.5.
    FIRST_27B = auto()


# PrismML's, but for max_tokens: reasoning often runs to many thousands.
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
    checkpoint: Checkpoint, tokenizer: Tokenizer, prompt: Sequence[int]
) -> Mapping[str, float]:
    """The prompt's last tag shows the mode, so a prompt rendered elsewhere is sampled alike.

    The settings in such a model's file are those for thinking. Text with no tag has no penalty.
    """
    if checkpoint.config.architecture != "qwen35":
        return checkpoint.sampling
    opening, closing = tokenizer.markers.get(THINK), tokenizer.markers.get(THINK_END)
    last = next((token for token in reversed(prompt) if token in (opening, closing)), -1)
    family = _family_of(checkpoint)
    own = {**(_FIRST_27B if family is _Family.FIRST_27B else _USUAL), **checkpoint.sampling}
    if last == opening:
        return _THINKING[family] | own
    return own | _DIRECT if last == closing and family is not _Family.FIRST_27B else own


def _family_of(checkpoint: Checkpoint) -> _Family:
    """By its shape, and where that leaves a doubt, by the name of its file or in its metadata."""
    size = checkpoint.config.layers, checkpoint.config.hidden
    shapes = [name for name, shape in HYBRID_SHAPES.items() if (shape.layers, shape.hidden) == size]
    if shapes and "27b" not in shapes:
        return _Family.SMALL
    for family, pattern in _NAMES.items():
        if re.search(pattern, f"{checkpoint.name}, {checkpoint.title}", re.IGNORECASE):
            return family
    if shapes:
        return _Family.LARGE if checkpoint.rotations else _Family.FIRST_27B
    return _Family.SMALL
