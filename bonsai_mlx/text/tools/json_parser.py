"""Parses a call in JSON: {"name": ..., "arguments": {...}} between the tags."""

import json
import re

from bonsai_mlx.text.tools.call_text import CLOSING, GAP, OPENING, ParsedCall, letters
from bonsai_mlx.text.tools.definitions import check_sendable

FORM = [*letters(OPENING), GAP, r"\{"]

START = re.compile("".join(FORM))
_END = re.compile(rf"\s*(?:(?P<closed>{CLOSING}|(?={OPENING}))|\Z)")
_ESCAPE = re.compile(r"(?s)\\.")
_DECODER = json.JSONDecoder(strict=False)  # Models write line breaks raw.


def closes(parts: list[str]) -> bool:
    """Whether the last closing tag is outside any string. Every earlier one was inside one."""
    began_in_a_string = len(parts) > 1
    has_odd_quotes = _ESCAPE.sub("", parts[-1]).count('"') % 2 == 1
    return has_odd_quotes == began_in_a_string


def parse(text: str, at: int, whole: bool) -> ParsedCall | None:
    if not (start := START.match(text, at)):
        return None
    try:
        call, stop = _DECODER.raw_decode(text, start.end() - 1)
        arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        if isinstance(arguments, str):  # As OpenAI's API has them.
            arguments = _DECODER.decode(arguments)
        name, arguments = check_sendable([call.get("name"), arguments])
    except (ValueError, RecursionError):
        return None
    end = _END.match(text, stop)
    if not end or (end["closed"] is None and not whole):
        return None
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        return None
    return ParsedCall(name, arguments, end.end())
