"""Checks on the values that a user gives. Each error names the value and what it must be."""

import difflib
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from bonsai_mlx.base.errors import InputError

Number = TypeVar("Number", int, float)

MAX_DEPTH = 64
SURROGATE = re.compile("[\ud800-\udfff]")


def check_number(name: str, value: Any, kind: type[Number], low: float, high: float) -> Number:
    """Return a number from `low` to `high`. As in JSON, 20.0 counts as a whole number."""
    is_number = isinstance(value, Real) and type(value) is not bool
    if not is_number or not low <= value <= high or (kind is int and value % 1 != 0):
        bounds = f"of at least {low:,}" if high == math.inf else f"from {low:,.20g} to {high:,.20g}"
        noun = "a whole number" if kind is int else "a number"
        raise InputError(f"{name} must be {noun} {bounds}, not {value!r:.40}.", options=[name])
    return kind(value)


def check_switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r:.40}.")
    return value


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"{name} must be one of {', '.join(choices)}, not {value!r:.40}.", options=[name]
        )
    return value


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a keyword that is not known, with a guess at what was meant."""
    if unknown := set(given).difference(known):
        name = min(unknown)
        begun = [other for other in known if other.startswith(name)]
        close = begun or difflib.get_close_matches(name, known, 1, 0.7)
        hint = f"Did you mean {close[0]!r}?" if close else f"This call takes {', '.join(known)}."
        raise InputError(f"There is no option {name!r:.40}. {hint}")


def check_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be text, not {type(text).__name__}.")
    if found := SURROGATE.search(text):
        raise InputError(f"{what} is not valid Unicode: see character {found.start():,}.")
    return text


def check_path(name: str, value: object) -> Path:
    """Return a path, with a leading ~ expanded as in a shell."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InputError(f"{name} must be a path, not {value!r:.40}.")
    return Path(os.path.expanduser(value))


def check_depth(value: object, what: str, room: int = MAX_DEPTH) -> None:
    """Refuse data that holds itself, or is nested deeply enough to overflow the stack."""
    if not isinstance(value, Mapping | list | tuple):
        return
    if not room:
        raise InputError(f"{what} is nested more than {MAX_DEPTH} deep.")
    for item in value.values() if isinstance(value, Mapping) else value:
        if not isinstance(item, (str, int, float)):  # Spares a call for each token id.
            check_depth(item, what, room - 1)
