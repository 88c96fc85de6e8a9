"""A model's own sampling settings, which for Qwen3.5's family depend on whether it is thinking."""

import re
from collections.abc import Mapping, Sequence

from bonsai_mlx.models.checkpoint import Checkpoint
from bonsai_mlx.text.parser import THINK, THINK_END
from bonsai_mlx.text.tokenizer import Codec

# PrismML's, but for max_tokens: reasoning often runs to many thousands.
_PLAIN = {"temperature": 1.0, "top_p": 0.95, "top_k": 20}
_THINKING = {"recent_penalty": 1.0, "max_tokens": 32_768}
_DIRECT = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "recent_penalty": 1.5}

_BONSAI_2_5 = re.compile(r"bonsai[-_ ]?2[._]5(?![\db])", re.IGNORECASE)


def sampling_defaults(
    checkpoint: Checkpoint, codec: Codec, prompt: Sequence[int]
) -> Mapping[str, float]:
    """The prompt's last tag shows the mode, so a prompt rendered elsewhere is sampled alike.

    The settings in such a model's file are those for thinking. Text with no tag has no penalty.
    """
    if checkpoint.config.architecture != "qwen35":
        return checkpoint.sampling
    opening, closing = codec.markers.get(THINK), codec.markers.get(THINK_END)
    last = next((token for token in reversed(prompt) if token in (opening, closing)), -1)
    own = {**_PLAIN, **checkpoint.sampling}
    if last != opening:
        return own | _DIRECT if last == closing else own
    retrained = _BONSAI_2_5.search(f"{checkpoint.name}, {checkpoint.title}")
    return own | _THINKING | ({"recent_penalty": 0.0} if retrained else {})
