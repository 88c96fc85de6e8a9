"""The checks that option_declarations.py gives to options.

A check takes an option's name and value, and returns the value in its usual form or raises a
BonsaiError. `--help` imports this module, so the checks import whatever is slow themselves.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from bonsai_mlx.base.checks import check_number, check_text
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import read_text

MAX_STOPS, MAX_STOP_LENGTH, MAX_LOGPROBS = 64, 256, 20
MAX_BIAS = 1e4
MAX_GRAMMAR = 100_000  # Characters, in a regex too.
_REGEX_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x"}

Check = Callable[[str, Any], Any]


def integer(low: float, high: float = math.inf) -> Check:
    return partial(check_number, kind=int, low=low, high=high)


def number(low: float, high: float) -> Check:
    return partial(check_number, kind=float, low=low, high=high)


def stops(name: str, value: object) -> tuple[str, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    checked = tuple(check_text(stop, "A stop string") for stop in given)
    if len(checked) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in checked):
        raise InputError(
            f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters."
        )
    return checked


def logit_bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise InputError("logit_bias must map token ids to numbers.")
    biases = {}
    for token, bias in value.items():  # JSON spells the ids as strings.
        spelled = isinstance(token, str) and token.isdecimal() and len(token) < 10
        index = check_number("A logit_bias id", int(token) if spelled else token, int, 0, math.inf)
        biases[index] = check_number("A logit_bias", bias, float, -MAX_BIAS, MAX_BIAS)
    return biases


def processors(name: str, value: object) -> tuple[object, ...]:
    if not isinstance(value, list | tuple) or not all(map(callable, value)):
        raise InputError(f"{name} must be a list of functions: f(tokens, logits) -> logits.")
    return tuple(value)


def system(name: str, value: object) -> str:
    from bonsai_mlx.text.messages import flatten

    return flatten(value, "The system message")


def images(name: str, value: object) -> tuple[object, ...]:
    """Read the files and check their headers. A lone image counts as a list of one."""
    from bonsai_mlx.text.image_parts import image_file

    return tuple(map(image_file, value if isinstance(value, list | tuple) else [value]))


def schema(name: str, value: object) -> object:
    from bonsai_mlx.text.tools.definitions import check_schema

    return check_schema(value)


def tools(name: str, value: object) -> object:
    from bonsai_mlx.text.tools.definitions import check_functions

    return check_functions(value)


def regex(name: str, value: object) -> str:
    """Return the pattern's text. A compiled pattern's flags are written inline."""
    if not isinstance(value, re.Pattern):
        return _notation(name, value)
    flags = "".join(letter for flag, letter in _REGEX_FLAGS.items() if value.flags & flag)
    return (f"(?{flags})" if flags else "") + _notation(name, value.pattern)


def grammar(name: str, value: object) -> str:
    """Return the grammar's text. A string never names a file, since the server's clients could."""
    text = read_text(Path(value)) if isinstance(value, os.PathLike) else value
    return _notation(name, text)


def _notation(name: str, value: object) -> str:
    text = check_text(value, f"The {name}")
    if not 0 < len(text) <= MAX_GRAMMAR:
        raise InputError(f"A {name} takes 1 to {MAX_GRAMMAR:,} characters, not {len(text):,}.")
    return text


def logprobs(name: str, value: object) -> int:
    """Return how many alternatives to report, or False for no log-probabilities at all."""
    if isinstance(value, bool):
        return 0 if value else False
    return check_number(name, value, int, 0, MAX_LOGPROBS)


def backend(name: str, value: object) -> object:
    from bonsai_mlx.engine.loading.backend_selection import check_backend

    check_backend(value)
    return value


def threads(name: str, value: int) -> int:
    from bonsai_mlx.base.machine import thread_count

    return thread_count(value)
