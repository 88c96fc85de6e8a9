"""What a column means: the prompt, an option, a misspelt option, or the user's own data."""

import difflib
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from bonsai_mlx.base.checks import check_depth
from bonsai_mlx.engine.option_declarations import GENERATE_OPTIONS

PROMPTS = ("prompt", "messages")
OPTIONS = {name: option.types for name, option in GENERATE_OPTIONS.items()}
NAMES = ("id", *PROMPTS, *OPTIONS)

_OTHER_APIS_NAMES = {
    "max_tokens": (
        "max_completion_tokens", "max_output_tokens", "max_length", "n_predict", "num_predict",
    ),
    "temperature": ("temp",),
    "repetition_penalty": ("repeat_penalty",),
    "stop": ("stop_sequences", "stop_strings"),
    "system": ("system_prompt", "system_message"),
    "think": ("thinking", "enable_thinking"),
    "schema": ("json_schema", "response_format"),
}  # fmt: skip
_NEAR = 0.82  # By difflib's ratio, which puts "step" at 0.75 from "stop" and "stops" at 0.89.
# Names that are as near as that, but mean something else.
_ORDINARY = re.compile(
    r"(draw|gamma|hiking|min|predicate|predictor|present|priest|reset|scheme|speed|tempo|thinker"
    r"|top|toolset)s?|ignores|predict(ed|s)?|prompted|resent|see|systemic|thin|tmp|tool"
    r"|.+id|temp(erature)?[cfk]"
)
_IMAGE_FILE = re.compile(r"^(?!.*://).*\.(png|jpe?g|webp|gif|bmp)\b", re.IGNORECASE)
_HOTTEST = 2  # The highest sampling temperature in common use.


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


_SPELLINGS = {
    _letters(spelling): name
    for name in (*PROMPTS, *OPTIONS)
    for spelling in (name, *_OTHER_APIS_NAMES.get(name, ()))
}


def header_name(heading: str) -> str:
    """Our name for a table's heading such as "Max Tokens". Any other heading stays as it is."""
    name = re.sub("[ -]", "_", heading.lower())
    return name if name in NAMES else heading


def near_miss(name: str, value: Any) -> str | None:
    """The option, or the prompt's name, that a column with an unknown name is likely to mean."""
    if name.lower() == "temp":  # Our flag's name, but also a thermometer's reading.
        number = cell_value("temperature", str(value))
        return "temperature" if isinstance(number, float) and 0 <= number <= _HOTTEST else None
    meant = _nearest(name)
    if meant == "images" and not _IMAGE_FILE.search(str(value)):  # Such as a link, or a caption.
        return None
    return meant


@lru_cache(maxsize=4096)
def _nearest(name: str) -> str | None:
    if _ORDINARY.fullmatch(typed := _letters(name)):
        return None
    close = difflib.get_close_matches(typed, _SPELLINGS, 1, _NEAR)
    swapped = (typed[:n] + typed[n + 1] + typed[n] + typed[n + 2 :] for n in range(len(typed) - 1))
    return next((_SPELLINGS[word] for word in (*close, *swapped) if word in _SPELLINGS), None)


def cell_value(name: str, cell: str) -> Any:
    """A table's cell as the JSON value that this column takes, or None if the cell is empty.

    A cell that is no such value stays text, for the option's own check to refuse.
    """
    types, word = OPTIONS.get(name, ()), cell.strip()
    if not word:
        return cell if cell and name == "stop" else None
    if name in ("id", "prompt", "system", "regex", "grammar"):
        return cell
    if word.lower() in ("true", "false") and str not in types:
        return word.lower() == "true"
    # "1.000" and "1,000" are a thousand in one country and one in the next.
    if int in types and (whole := re.fullmatch(r"(-?\d{1,20})([.,]00?)?", word)):
        return int(whole[1])
    with suppress(ValueError, RecursionError):
        if float in types:
            return float(word.replace(",", "."))
        if word.startswith(("[", "{")):
            check_depth(value := json.loads(word), name)
            return value
    return cell if name == "stop" else word
