"""Parses a call in XML: <function=NAME>, and in it each <parameter=KEY> with its bare value.

Nothing in a value is escaped, and models leave tags out or put them on the wrong line. So a tag is
taken for part of a value unless what stands around it shows otherwise. A call that a grammar has
shaped is parsed with no repairs (`exact`), since a repair could break the schema.
"""

import re
from collections.abc import Collection, Mapping

from bonsai_mlx.text.tools.call_text import CLOSING, GAP, OPENING, ParsedCall, letters
from bonsai_mlx.text.tools.definitions import Schema
from bonsai_mlx.text.tools.xml_values import declared_keys, typed_arguments

FUNCTION = "<function="
NAME = r"[^<>\n]{1,256}"  # Of a function or a parameter.

FORMS = [
    [*before, *letters(FUNCTION), NAME, ">", GAP, *letters(after)]
    for before in ([*letters(OPENING), GAP], [])
    for after in ("<parameter=", "</function>", CLOSING)
]

_START = re.compile(rf"(?:{OPENING}\s*)?{FUNCTION}(?P<name>{NAME})>\s*")
_EMPTY = re.compile(rf"(?:</function>|(?={CLOSING}))(?P<closed>\s*{CLOSING})?")
_PARAMETER = re.compile(rf"(?P<close></parameter>\s*)?<parameter=(?P<key>{NAME})>")
_MAX_INDENT = 32
_FILLS_ITS_LINE = re.compile(r"\n|[^\n]*</parameter>")
_INDENT_OF_A_TAG = re.compile(r"(?<=\n)[ \t]+\Z")
_OPENING_ALONE = re.compile(rf"\n*{OPENING}\n")
_BLANK_TO_THE_END = re.compile(r"\s*\Z")
# A run of closing tags, of which any may be missing, or the start of another call.
_END_OR_NEXT_CALL = re.compile(
    rf"(?=</(?:parameter|function|tool_call)>)(?P<parameter></parameter>)?"
    rf"(?P<function>\s*</function>)*(?P<call>\s*{CLOSING})?"
    rf"|(?P<next>{OPENING}\s*|){FUNCTION}{NAME}>\s*(?=<parameter=|</function>)"
)
_FULL_END = re.compile(rf"</parameter>(?:\s*</function>)+\s*{CLOSING}")
_EXACT_END = re.compile(
    rf"</parameter>\n</function>(?P<call>\n{CLOSING})|</parameter>\n</function>\s*\Z"
)


def closes(parts: list[str], exact: bool) -> bool:
    """Whether the last closing tag ends the call beyond doubt."""
    start = _START.match(parts[0])
    if start and _EMPTY.match(parts[0], start.end()):
        return True
    return bool((_EXACT_END if exact else _FULL_END).search(parts[-1]))


def parse(
    text: str, at: int, tools: Mapping[str, Schema], whole: bool, exact: bool
) -> ParsedCall | None:
    if not (start := _START.match(text, at)):
        return None
    name, inside = start["name"], start.end()
    if empty := _EMPTY.match(text, inside):
        return ParsedCall(name, {}, empty.end()) if whole or empty["closed"] else None
    end = _EXACT_END.search(text, inside) if exact else _end(text, start, whole)
    if not end or (exact and not (whole or end["call"])):
        return None
    parameters = tools.get(name, {})
    texts = _values(text[inside : end.start()], declared_keys(parameters), exact)
    return ParsedCall(name, typed_arguments(texts, parameters), end.end()) if texts else None


def _end(text: str, start: re.Match[str], whole: bool) -> re.Match[str] | None:
    """Find the run of closing tags that ends a call.

    </parameter></function></tool_call> always does. A run that lacks some of those is only a
    candidate: a later </parameter> shows that it was part of a value, while the next call, or the
    end of a `whole` reply, confirms it.
    """
    found, wrapped = None, start[0].startswith(OPENING)
    for mark in _END_OR_NEXT_CALL.finditer(text, start.end()):
        if mark["next"] is not None:
            if found and _is_end_before(mark, found, wrapped):
                return found
        elif _tags(mark) == 3:
            return mark
        elif mark["parameter"] or not found or _tags(found) == 1:
            found = mark
    if whole and found and (_tags(found) > 1 or _BLANK_TO_THE_END.match(text, found.end())):
        return found
    return None


def _is_end_before(following: re.Match[str], run: re.Match[str], wrapped: bool) -> bool:
    """Whether a run of closing tags ends its call, now that another call seems to begin."""
    if _tags(run) > 1 or (run["function"] and not wrapped):
        return True
    return bool(_OPENING_ALONE.fullmatch(run.string, run.end(), following.end("next")))


def _tags(run: re.Match[str]) -> int:
    """How many of the three closing tags a run has."""
    return sum(map(bool, run.group("parameter", "function", "call")))


def _values(text: str, declared: Collection[str], exact: bool) -> dict[str, str]:
    """Split the inside of a function into each parameter's text.

    A <parameter=KEY> in the wrong place may be part of a value. It begins a parameter only if the
    call would otherwise lack that key.
    """
    tags = list(_PARAMETER.finditer(text))
    if not tags or tags[0].start():
        return {}
    possible = set(declared) or {tag["key"] for tag in tags}
    lacking = possible - {tag["key"] for tag in tags if tag is tags[0] or _is_plain(tag)}
    values, current = {}, tags[0]
    for tag in tags[1:]:
        inline = not text.startswith("\n", current.end())  # The template never writes it so.
        if exact:
            begins = tag["close"] == "</parameter>\n"
        elif tag["close"]:
            begins = _is_plain(tag) or inline or tag["key"] in lacking
        else:
            begins = tag["key"] in lacking and (inline or _has_its_own_line(tag))
        if begins:
            values[current["key"]] = text[current.end() : tag.start()]
            lacking.discard(tag["key"])
            current = tag
    values[current["key"]] = text[current.end() :]
    if not exact:
        values = {key: _INDENT_OF_A_TAG.sub("", value) for key, value in values.items()}
    return {key: value.removeprefix("\n").removesuffix("\n") for key, value in values.items()}


def _is_plain(tag: re.Match[str]) -> bool:
    """Whether a parameter's tag follows a </parameter>, with a line break beside either."""
    around = tag.string[max(tag.start() - 1, 0) : tag.end() + 1]
    return bool(tag["close"]) and "\n" in around


def _has_its_own_line(tag: re.Match[str]) -> bool:
    before = tag.string[max(tag.start() - _MAX_INDENT, 0) : tag.start()].rstrip(" \t")
    return before.endswith("\n") and bool(_FILLS_ITS_LINE.match(tag.string, tag.end()))
