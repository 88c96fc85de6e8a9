"""What the grammars of calls share: named rules, and arguments that come in any order."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.text.schema_alternatives import properties_of
from bonsai_mlx.text.tools.definitions import Schema

MAX_CHARACTERS = 4_000_000  # Of rules. Each parameter repeats the definitions that it refers to.
UNSAID = {"minProperties", "maxProperties", "patternProperties"}  # No list of keys says these.

_BITS = 64  # In the parameter of one of llguidance's rules.


class Value(NamedTuple):
    """The rules for an argument's value together with what follows it."""

    then_more: str  # Up to the next key.
    then_end: str  # Up to the end of the arguments.


Argument = tuple[str, Value]  # The rule for its key, and those for its value.


class CallGrammar(ABC):
    """Writes the Lark rules for one reply's calls."""

    def __init__(self, json_rule: Callable[[Schema], str]) -> None:
        self._json_rule = json_rule
        self._names: dict[str, str] = {}  # Of the rules so far, by their bodies.
        self._rules: list[str] = []
        self._size = 0

    @abstractmethod
    def _key(self, name: str) -> str:
        """The rule for a parameter's name, up to its value."""

    @abstractmethod
    def _other_key(self, unless: str) -> str:
        """As `_key`, for any name that also meets the terminal's conditions in `unless`."""

    @abstractmethod
    def _value(self, schema: object, root: Schema) -> Value | None:
        """The rules for a value of this schema, or None if the schema allows nothing."""

    def _named(self, prefix: str, rule: str) -> str:
        """Define a rule once, and return its name. A `prefix` in capitals makes a terminal."""
        if rule not in self._names:
            self._names[rule] = f"{prefix}{len(self._rules)}"
            self._add(f"{self._names[rule]}: {rule}")
        return self._names[rule]

    def _add(self, rule: str) -> None:
        self._rules.append(rule)
        self._size += len(rule)
        if self._size > MAX_CHARACTERS:
            raise InputError(f"its grammar has over {MAX_CHARACTERS:,} characters.")

    def _arguments(self, shape: Schema, root: Schema, first: str, none: str) -> str:
        """The rule for an object: the text `first` and some arguments, or else the text `none`.

        The rule is empty if no object has that shape.
        """
        fixed, named = "const" in shape, properties_of(shape)
        wanted = dict.fromkeys(named if fixed else shape.get("required", []))
        others = not fixed and shape.get("additionalProperties", True)
        named = named | {key: others for key in wanted if key not in named}
        values = {key: value for key in named if (value := self._value(named[key], root))}
        if wanted.keys() - values.keys():
            return ""
        required = [(self._key(key), values[key]) for key in values if key in wanted]
        optional = [(self._key(key), values[key]) for key in values if key not in wanted]
        unnamed = None
        if others is not False and (value := self._value(others, root)):
            unless = "".join(f" & ~{literal(key)}" for key in named)
            unnamed = self._named("KEY", self._other_key(unless)), value
        choices = [] if required else [literal(none)]
        if values or unnamed:
            choices.append(f"{literal(first)} {self._any_order(required, optional, unnamed)}")
        return f"({' | '.join(choices)})"

    def _any_order(
        self, required: list[Argument], optional: list[Argument], unnamed: Argument | None
    ) -> str:
        """The rule for one or more arguments. Its parameter has a bit for each that was given.

        Where the bits run out, required arguments come first and in order, and optional ones may
        repeat. Keys that the schema does not name come after the required ones.
        """
        leading, required = required[:-_BITS], required[-_BITS:]
        named = required + optional
        if_complete = f" %if is_ones([0:{len(required)}])" if required else ""
        endless = unnamed or len(named) > _BITS
        if_any_is_left = "" if endless else f" %if not(is_ones([0:{len(named)}]))"
        steps = [
            (argument, f"set_bit({n}) %if bit_clear({n})" if n < _BITS else "_")
            for n, argument in enumerate(named)
        ]
        if unnamed:
            steps.append((unnamed, f"_{if_complete}"))
        name, choices = f"arguments{len(self._rules)}", []
        for n, ((key, value), state) in enumerate(steps):
            choices.append(f"{key} {name}_{n}::{state}")
            then_more = f"{value.then_more} {name}::_{if_any_is_left}"
            self._add(f"{name}_{n}::_ : {then_more} | {value.then_end}{if_complete}")
        self._add(f"{name}::_ : {' | '.join(choices)}")
        return " ".join([*(f"{key} {value.then_more}" for key, value in leading), f"{name}::0"])


def literal(text: str) -> str:
    """Text as a string of Lark, or of JSON."""
    return json.dumps(text, ensure_ascii=False)
