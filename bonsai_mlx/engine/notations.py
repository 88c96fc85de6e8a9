"""A regex, or a grammar in Lark or GBNF, as the Lark that llguidance reads."""

import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from bonsai_mlx.base.errors import InputError


def regex_as_lark(regex: str) -> str:
    return f"start: /{regex_to_lark(regex)}/"


def as_lark(grammar: str) -> str:
    if re.search(r"(?m)^[ \t]*[?!]?start[ \t]*(\[.*\])?:(?!:=)", grammar):
        return grammar
    if "::=" not in grammar:
        raise InputError(
            "A grammar needs a rule `start:` in Lark, or `root ::=` in GBNF. "
            "In Python, a grammar's file is given as a Path."
        )
    try:
        return gbnf_to_lark(grammar)
    except Exception as cause:  # It raises plain Exceptions.
        raise InputError(f"The grammar is not valid GBNF: {cause!s:.300}") from None
