"""A regex, or a grammar in Lark or GBNF, as the Lark that llguidance reads."""

import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from bonsai_mlx.base.errors import InputError

MAX_OPTIONAL = 3000  # Parts that may be empty. A run of them takes llguidance quadratic time.

_OPTIONAL = re.compile(r"[*?]|\{0?,|\(\||\|\)")
_GBNF_PART = re.compile(
    r"""(?P<text> "(?:\\.|[^"\\])*+" | \[(?:\\.|[^\]\\])*+\] ) | (?P<name> [\w-]+ ) | (?P<dot> \. )
    | \#[^\r\n]* | \{[\d\s,]*+\} | ["\[][\s\S]*""",
    re.VERBOSE,
)
_GBNF_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|[\t&~]")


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
    if not re.search(r"(?m)^[ \t]*root[ \t]*::=", grammar):
        raise InputError(
            "A grammar needs a rule `start:` in Lark, or `root ::=` in GBNF. "
            "In Python, a grammar's file is given as a Path."
        )
    try:
        return gbnf_to_lark(_plain_gbnf(grammar))
    except Exception as cause:  # It raises plain Exceptions.
        reason = re.sub(r"\br\d+--", "", str(cause))
        raise InputError(f"The grammar is not valid GBNF: {reason:.300}") from None


def _within_limit(text: str, form: str) -> str:
    if len(_OPTIONAL.findall(text)) > MAX_OPTIONAL:
        raise InputError(
            f"A {form} may have up to {MAX_OPTIONAL:,} optional parts, as with * or ?."
        )
    return text


def _plain_gbnf(grammar: str) -> str:
    """Restate what llguidance's converter would read otherwise than llama.cpp does.

    Its names ignore case, so ours are numbered. Under a new root, a grammar with no recursion
    becomes one terminal, in which no part can swallow the start of the next.
    """
    numbers = {"root": 0}

    def restated(part: re.Match[str]) -> str:
        if name := part["name"]:
            return f"r{numbers.setdefault(name, len(numbers))}--{name}"
        if text := part["text"]:
            return _GBNF_ESCAPE.sub(lambda found: _character(found, text[0] == "["), text)
        return r'([^\n] | "\n")' if part["dot"] else part[0]

    return f"{_GBNF_PART.sub(restated, grammar)}\nroot ::= r0--root\n"


def _character(found: re.Match[str], in_class: bool) -> str:
    escape = found[1] or ""
    if len(escape) > 1:
        code = int(escape[1:], 16)
    elif escape in ("", "-") or (escape in "[]" and not in_class):
        code = ord(found[0][-1])
    else:
        return found[0]
    return chr(code) if code > 0x7F else f"\\x{code:02x}"
