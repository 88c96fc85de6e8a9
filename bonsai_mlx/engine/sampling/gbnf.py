"""Reads a grammar in llama.cpp's GBNF into flat rules, in which each group is a rule too."""

import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from bonsai_mlx.base.errors import InputError

MAX_COUNT = 100_000  # In a repetition such as {2,5}.

_BLANK = r"(?:\s|\#[^\r\n]*+)*+"
_SKIPPED = re.compile(_BLANK)
_TOKEN = re.compile(
    rf"""(?P<head> [\w-]++ ) {_BLANK} ::= | (?P<name> [\w-]+ )
    | "(?P<text> (?:\\.|[^"\\])*+ )" | \[(?P<set> (?:\\.|[^\]\\])*+ )\]
    | \{{ \s* (?P<least> [0-9]+ ) \s* (?: (?P<comma> , ) \s* (?P<most> [0-9]* ) \s* )? \}}
    | (?P<sign> [.()|*+?] )""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_SURROGATES = (0xD800, 0xDFFF)
_UNREADABLE = {
    '"': "this text has no closing quote",
    "[": "this set has no closing bracket",
    **dict.fromkeys("<!", "references to tokens are not supported"),
}

Characters = tuple[tuple[int, int], ...]  # Ranges of code points, sorted and inclusive.


class Item(NamedTuple):
    """A repeated symbol: a set of characters, or a rule by its number."""

    symbol: Characters | int
    least: int = 1
    most: int | None = 1


Rule = list[list[Item]]  # Alternatives, each a sequence of items.


def parse(grammar: str) -> list[Rule]:
    """Return a grammar's rules, with the root first."""
    return _Reader(grammar).rules()


class _Reader:
    """A GBNF parser. A rule ends where the next begins, so line ends have no meaning."""

    def __init__(self, grammar: str) -> None:
        self._grammar = grammar
        self._rules: list[Rule] = [[]]
        self._numbers = {"root": 0}
        self._first_uses = {"root": 0}
        self._open: list[tuple[Rule, int]] = []  # The rule, then its open groups, with offsets.

    def rules(self) -> list[Rule]:
        for token in self._tokens():
            if name := token["head"]:
                self._check_closed()
                number = self._number(name)
                self._rules[number] = [[]]  # The last definition holds.
                self._open = [(self._rules[number], token.start())]
            elif not self._open:
                raise self._error(token.start(), "a rule must begin with its name and ::=")
            else:
                self._take(token)
        self._check_closed()
        for name, offset in self._first_uses.items():
            if not self._rules[self._numbers[name]]:
                raise self._error(offset, f"the rule {name!r:.60} is not defined")
        return self._rules

    def _tokens(self) -> Iterator[re.Match[str]]:
        at = 0
        while (blank := _SKIPPED.match(self._grammar, at)) and blank.end() < len(self._grammar):
            if not (token := _TOKEN.match(self._grammar, at := blank.end())):
                found = self._grammar[at]
                raise self._error(at, _UNREADABLE.get(found, f"{found!r} has no meaning here"))
            yield token
            at = token.end()

    def _take(self, token: re.Match[str]) -> None:
        """Add a token of a rule's body to the innermost open group."""
        alternatives, offset = self._open[-1][0], token.start()
        sequence = alternatives[-1]
        if name := token["name"]:
            self._first_uses.setdefault(name, offset)
            sequence.append(Item(self._number(name)))
        elif token["text"] is not None:
            codes = (self._code(c, offset) for c in re.findall(_CHARACTER, token["text"], re.S))
            letters = [Item(_characters([(code, code)])) for code in codes]
            sequence.append(letters[0] if len(letters) == 1 else self._group([letters]))
        elif token["set"] is not None:
            sequence.append(self._set(token["set"], offset))
        elif token["sign"] == ".":
            sequence.append(Item(_characters([(0, sys.maxunicode)])))
        elif token["sign"] == "|":
            alternatives.append([])
        elif token["sign"] == "(":
            sequence.append(self._group([[]]))
            self._open.append((self._rules[-1], offset))
        elif token["sign"] == ")":
            if len(self._open) == 1:
                raise self._error(offset, "this ) closes no group")
            self._open.pop()
        elif not sequence:
            raise self._error(offset, f"{token[0]} follows nothing that it could repeat")
        else:
            last = sequence.pop()
            once = last if (last.least, last.most) == (1, 1) else self._group([[last]])
            sequence.append(Item(once.symbol, *self._counts(token)))

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            self._numbers[name] = len(self._rules)
            self._rules.append([])
        return self._numbers[name]

    def _group(self, rule: Rule) -> Item:
        self._rules.append(rule)
        return Item(len(self._rules) - 1)

    def _set(self, inside: str, offset: int) -> Item:
        ranges = [
            (self._code(first, offset), self._code(last or first, offset))
            for first, last in _RANGE.findall(inside.removeprefix("^"))
        ]
        if not ranges:  # llama.cpp reads [] and [^] as no text at all.
            return self._group([[]])
        return Item(_complement(ranges) if inside.startswith("^") else _characters(ranges))

    def _code(self, spelling: str, offset: int) -> int:
        if len(spelling) > 2:
            return int(spelling[2:], 16)
        if len(spelling) == 2 and spelling[1].isalnum() and spelling[1] not in _ESCAPES:
            raise self._error(offset, f"{spelling} is not an escape")
        return ord(_ESCAPES.get(spelling[1:], spelling[-1]))

    def _counts(self, token: re.Match[str]) -> tuple[int, int | None]:
        if token["sign"]:
            return _COUNTS[token["sign"]]
        least, most = token["least"], token["most"] if token["comma"] else token["least"]
        if not float(least) <= float(most or MAX_COUNT) <= MAX_COUNT:
            raise self._error(token.start(), f"counts must rise, and be at most {MAX_COUNT:,}")
        return int(least), int(most) if most else None

    def _check_closed(self) -> None:
        if len(self._open) > 1:
            raise self._error(self._open[-1][1], "this ( is never closed")

    def _error(self, offset: int, cause: str) -> InputError:
        lines = re.split(r"\r\n?|\n", self._grammar[:offset])
        where = f"line {len(lines):,}, column {len(lines[-1]) + 1:,}"
        return InputError(f"The grammar is not valid GBNF: at {where}, {cause}.")


def _complement(ranges: list[tuple[int, int]]) -> Characters:
    """Every character that is in none of the ranges."""
    gaps, start = [], 0
    for first, last in sorted([*ranges, _SURROGATES, (sys.maxunicode + 1, sys.maxsize)]):
        if first <= last:
            if start < first:
                gaps.append((start, first - 1))
            start = max(start, last + 1)
    return tuple(gaps)


def _characters(ranges: list[tuple[int, int]]) -> Characters:
    """The ranges sorted, merged and without surrogates, which two complements achieve."""
    return _complement(list(_complement(ranges)))
