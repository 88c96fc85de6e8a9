"""Parses a keep-alive, which is how long an idle model stays loaded, as Ollama spells it."""

import math
import re

from bonsai_mlx.base.errors import InputError

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = rf"({_NUMBER})({'|'.join(_UNITS)})"
_MAX_LENGTH = 40
_FOREVER = 100 * 365 * 24 * 3600  # Seconds. A longer time has no date to show.


def parse_keep_alive(value: object) -> float:
    """Return the seconds in a number, or in a text such as "1h30m". Negative means `math.inf`."""
    seconds = _seconds_in(value) if isinstance(value, str) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or seconds != seconds:
        raise InputError(
            "keep_alive must be a number of seconds, a duration such as 30s, 5m or 1h30m, "
            f"or -1 for no limit, not {value!r:.40}.",
            options=["keep_alive"],
        )
    return float(seconds) if 0 <= seconds < _FOREVER else math.inf


def _seconds_in(text: str) -> float | None:
    if len(text) > _MAX_LENGTH:
        return None
    if re.fullmatch(rf"[-+]?{_NUMBER}", text, re.A):
        return float(text)
    if not re.fullmatch(rf"[-+]?(?:{_PART})+", text, re.A):
        return None
    seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, text))
    return -seconds if text.startswith("-") else seconds
