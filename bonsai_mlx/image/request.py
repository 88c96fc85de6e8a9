"""The settings of a picture, checked in one place for Python, the commands and the server."""

import re
import secrets
from dataclasses import dataclass
from typing import Any, Self

from bonsai_mlx.base.checks import check_number, check_text
from bonsai_mlx.base.errors import InputError

CELL = 16  # Pixels along a token's side.
MAX_SIDE, MAX_STEPS, MAX_PROMPT, MAX_SEED = 2048, 100, 32_000, 2**64 - 1
SIDE, STEPS = 512, 4  # Unless a user says otherwise.


@dataclass(frozen=True)
class ImageRequest:
    """A prompt and its checked settings."""

    prompt: str
    seed: int
    steps: int
    width: int
    height: int

    @classmethod
    def parse(
        cls,
        prompt: Any,
        seed: Any = None,
        steps: Any = STEPS,
        width: Any = SIDE,
        height: Any = SIDE,
    ) -> Self:
        """Check a user's values. With no seed, draw one that is short enough to type again."""
        if not check_text(prompt, "The prompt").strip():
            raise InputError("The prompt is empty. Say what the picture should show.")
        if len(prompt) > MAX_PROMPT:
            raise InputError(f"The prompt is over the limit of {MAX_PROMPT:,} characters.")
        return cls(
            prompt,
            secrets.randbits(31) if seed is None else check_number("seed", seed, int, 0, MAX_SEED),
            check_number("steps", steps, int, 1, MAX_STEPS),
            _side("width", width),
            _side("height", height),
        )

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of the picture's tokens."""
        return self.height // CELL, self.width // CELL


def parse_size(text: str) -> dict[str, int]:
    """From "624x416", or "512" for a square, to the keywords `width` and `height`."""
    found = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX×]\s*(\d{1,9})\s*)?", text)
    if not found:
        raise InputError(f"size must be like 512x512 or 512, not {text!r:.40}.")
    return {"width": int(found[1]), "height": int(found[2] or found[1])}


def _side(name: str, value: object) -> int:
    side = check_number(name, value, int, CELL, MAX_SIDE)
    if extra := side % CELL:
        raise InputError(
            f"{name} must be a multiple of {CELL}, not {side}. "
            f"Use {side - extra} or {side - extra + CELL}."
        )
    return side
