"""A regex, or a grammar in Lark or GBNF, as the Lark that llguidance reads."""

import re

from llguidance import regex_to_lark

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.sampling import gbnf, gbnf_lark

MAX_OPTIONAL = 3000  # Parts that may be empty. A run of them takes llguidance quadratic time.

_OPTIONAL = re.compile(r"[*?]|\{0?,|\(\||\|\)")


def regex_as_lark(regex: str) -> str:
    if "\n" in regex and re.search(r"\(\?[a-z]*x", regex):
        raise InputError("A verbose regex must be on one line.")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it in silence.
        raise InputError("The regex ends with a lone backslash.")
    return _within_limit(f"start: /{regex_to_lark(regex)}/", "regex")


def as_lark(grammar: str) -> str:
    _within_limit(grammar, "grammar")
    if re.search(r"(?m)^[ \t]*[?!]?start[ \t]*(\[[^\]\n]*\])?:(?!:=)", grammar):
        return grammar
    if not re.search(r"(?:^|[\r\n])[ \t]*root[ \t]*::=", grammar):
        raise InputError(
            "A grammar needs a rule `start:` in Lark, or `root ::=` in GBNF. "
            "In Python, a grammar's file is given as a Path."
        )
    return gbnf_lark.as_lark(gbnf.parse(grammar))


def _within_limit(text: str, form: str) -> str:
    if len(_OPTIONAL.findall(text)) > MAX_OPTIONAL:
        raise InputError(
            f"A {form} may have up to {MAX_OPTIONAL:,} optional parts, as with * or ?."
        )
    return text
