"""The settings that choose each token, and the presets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

PRESETS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "precise": {"temperature": 0.1, "top_k": 10, "top_p": 0.5},
    "balanced": {"temperature": 0.7, "top_k": 40, "top_p": 0.9},
    "creative": {"temperature": 1, "top_k": 0, "top_p": 0.95},
    "code": {"temperature": 0.2, "top_k": 10, "top_p": 0.8},
}


@dataclass(frozen=True)
class SamplingParams:
    """The defaults are PrismML's."""

    max_tokens: int = 2048
    temperature: float = 0.5
    top_k: int = 20
    top_p: float = 0.85
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    repeat_last_n: int = 64  # Its window, the prompt included, as in llama.cpp. -1 is all.
    recent_penalty: float = 0.0  # A model's own presence penalty, which covers that window.
    presence_penalty: float = 0.0  # The user's covers the reply, and takes the other's place.
    frequency_penalty: float = 0.0
    # As in mlx-lm, a penalty can be given a window of its own, the prompt included.
    presence_context_size: int | None = None
    frequency_context_size: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
