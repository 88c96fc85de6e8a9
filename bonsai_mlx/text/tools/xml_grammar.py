"""The grammar of XML calls. `xml_values` reads all that it allows as values that fit the schema.

llguidance takes any value but a string as JSON. A string is bare, so its rule is written here.
"""

import re
from collections.abc import Sequence
from typing import Any

from llguidance import regex_to_lark

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.text.schema_alternatives import INEXACT, alternatives, type_of
from bonsai_mlx.text.schemas import standalone
from bonsai_mlx.text.tools.call_grammar import UNSAID, CallGrammar, Value, literal
from bonsai_mlx.text.tools.definitions import Schema
from bonsai_mlx.text.tools.xml_parser import FUNCTION, NAME
from bonsai_mlx.text.tools.xml_values import PYTHON_WORDS

_ANY = "(?s:.*)"
_FOLLOWERS = ("<parameter=", "</function>\n")  # Of a function's tag, or of a closed value.
# Unlike _ANY, this takes invalid UTF-8 too. So its negation is plainly empty, where llguidance
# would try every length up to a maxLength to find that out.
_ANY_BYTES = r"~/[^\s\S]/"
_CLOSE_ON_ITS_OWN_LINE = rf"({_ANY}\n)?<\/parameter>"
_CLOSE_AND_FOLLOWER = rf"{_ANY}<\/parameter>\n(<parameter=|<\/function>\n<\/tool_call>)"
_HOLDS_CLOSE = f"(/{_CLOSE_ON_ITS_OWN_LINE}|{_CLOSE_AND_FOLLOWER}/ {_ANY_BYTES})"
_ENDS_IN_MID_LINE = rf"/{_ANY}[^\n]/"

# First lines that would be read as another type. A string is ruled out by its first line alone,
# since llguidance's lexer never goes back: it must give up on the string while JSON is still open.
_LINE_END = rf'/[^\S\n]*/ ("\n" {_ANY_BYTES})?'
_NUMBER = rf"/-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?/ {_LINE_END}"
_LOOKS = {
    "null": f"/null|None/ {_LINE_END}",
    "boolean": f"/true|false|True|False/ {_LINE_END}",
    "integer": _NUMBER,
    "number": _NUMBER,
    "array": f'"[" {_ANY_BYTES}',
    "object": f'"{{" {_ANY_BYTES}',
}

_DAYS = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DATE = rf"([12][0-9]{{3}}-({_DAYS})|([12][0-9]{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_YEARS = r"([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUPS = rf"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,%d}})?"
_URI_PART = rf"([a-zA-Z0-9._~:/?@!$&'()*+,;=-]|%{_HEX}{{2}})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|{_YEARS}({_HOURS})?|{_HOURS})",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join(
        [rf"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}"]
        + [f"{_GROUPS % n}::{_GROUPS % (5 - n)}" for n in range(6)]
    ),
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PART}(#{_URI_PART})?",
}


class XmlGrammar(CallGrammar):
    """Writes the Lark rules for calls in XML."""

    def rules(self, functions: Sequence[tuple[str, Schema]]) -> list[str]:
        calls = [
            f"{literal(FUNCTION + _tag_end(name))} {arguments}"
            for name, parameters in functions
            for shape in _exact(alternatives(parameters, parameters))
            if (arguments := self._object(shape, parameters))
        ]
        return [f'body: "\\n" ({" | ".join(calls)})', *self._rules]

    def _object(self, shape: Schema, root: Schema) -> str:
        if unsaid := shape.keys() & UNSAID:
            raise InputError(f"a call in XML cannot be held to {min(unsaid)}.")
        return self._arguments(shape, root, *_FOLLOWERS)

    def _key(self, name: str) -> str:
        return literal(_tag_end(name))

    def _other_key(self, unless: str) -> str:
        return rf'(/[^<>\s]{{1,256}}/{unless}) ">\n"'

    def _value(self, schema: object, root: Schema) -> Value | None:
        allowed = alternatives(schema, root)
        texts = [each for each in allowed if each["type"] == "string"]
        others = [each for each in allowed if each["type"] != "string"]
        if texts and all(len(each) == 1 for each in allowed):  # However it is read, it will fit.
            others = []
        choices: list[list[str]] = []  # For each way to spell it, a rule for each follower.
        endings = [literal(f"</parameter>\n{follower}") for follower in _FOLLOWERS]
        if texts:
            bare = self._named("BARE", " | ".join(_text(each, others) for each in _exact(texts)))
            # Models also close a string on its last line. Only what follows tells that from text.
            text = f'({bare} "\\n" | ({bare} & {_ENDS_IN_MID_LINE}))'
            choices.append([self._named("TEXT", f"{text} {ending}") for ending in endings])
        if others:
            rest = standalone({"anyOf": _exact(others) if texts else [schema]}, root)
            words = [literal(w) for w, value in PYTHON_WORDS.items() if _allows(others, value)]
            spelled = " | ".join([self._named("json", self._json_rule(rest)), *words])
            closed = (literal(f"\n</parameter>\n{follower}") for follower in _FOLLOWERS)
            choices.append([f"({spelled}) {ending}" for ending in closed])
        rules = [
            self._named("value", " | ".join(each) + ' ""') for each in zip(*choices, strict=True)
        ]
        return Value(*rules) if rules else None


def _tag_end(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InputError(f"a call in XML cannot spell the name {name!r:.40}.")
    return f"{name}>\n"


def _exact(allowed: list[Schema]) -> list[Schema]:
    """Refuse alternatives that allow more than their schema does."""
    if any(INEXACT in each for each in allowed):
        raise InputError("its choices are too many, or restate each other, for a call in XML.")
    return allowed


def _allows(allowed: list[Schema], word: Any) -> bool:
    return any(
        each["type"] == type_of(word) and each.get("const", word) == word for each in allowed
    )


def _text(schema: Schema, others: list[Schema]) -> str:
    """A terminal for the strings that fit, less those that would be read as something else."""
    fixed, demands = schema.get("const"), []
    if fixed is not None:
        demands.append(literal(fixed))
    if fixed is None or "</parameter>" in fixed:
        demands += [f"/{_ANY}/", f"~{_HOLDS_CLOSE}"]
    if schema.keys() & {"minLength", "maxLength"}:
        demands.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if spelling := _FORMATS.get(str(schema.get("format"))):
        demands.append(_regex(spelling))
    if pattern := schema.get("pattern"):  # It may match anywhere, unless it has anchors.
        before = "" if re.search(r"(?<![\[\\])\^", pattern) else f"/{_ANY}/"
        after = "" if re.search(r"(?<!\\)\$", pattern) else f"/{_ANY}/"
        demands.append(f"({before} {_regex(pattern)} {after})")
    if others and fixed is None:
        looks = " | ".join(sorted({_LOOKS[each["type"]] for each in others}))
        demands.append(rf"~(/\s*/ ({looks}))")
        if len(schema) > 1:  # It might not fit without its quotes.
            demands.append(rf'~/\s*"{_ANY}"\s*/')
    return f"({' & '.join(demands)})"


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"
