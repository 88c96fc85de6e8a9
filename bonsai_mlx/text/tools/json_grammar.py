"""Lark rules for JSON calls. llguidance's own rule for an object fixes the order of its keys."""

from collections.abc import Sequence

from bonsai_mlx.text.schema_alternatives import INEXACT, alternatives, properties_of
from bonsai_mlx.text.schemas import standalone
from bonsai_mlx.text.tools.call_grammar import UNSAID, CallGrammar, Value, literal
from bonsai_mlx.text.tools.definitions import Schema


class JsonGrammar(CallGrammar):
    """Writes the Lark rules for calls in JSON."""

    def rules(self, functions: Sequence[tuple[str, Schema]]) -> list[str]:
        calls = []
        for name, parameters in functions:
            start = literal(f'{{"name": {literal(name)}, "arguments": ')
            calls.append(f"{start} {self._object(parameters)}")
        return [f'body: "\\n" ({" | ".join(calls)}) "}}\\n"', *self._rules]

    def _object(self, parameters: Schema) -> str:
        shapes = alternatives(parameters, parameters)
        if all(properties_of(s) and not s.keys() & {INEXACT, *UNSAID} for s in shapes):
            rules = (self._arguments(shape, parameters, "{", "{}") for shape in shapes)
            return f"({' | '.join(filter(None, rules))})"
        return self._named("json", self._json_rule(parameters))

    def _key(self, name: str) -> str:
        return literal(f"{literal(name)}: ")

    def _other_key(self, unless: str) -> str:
        return rf'"\"" (/[^"\\\x00-\x1f]*/{unless}) "\": "'

    def _value(self, schema: object, root: Schema) -> Value | None:
        if not alternatives(schema, root):
            return None
        rule = self._named("json", self._json_rule(standalone({"anyOf": [schema]}, root)))
        return Value(f'{rule} ", "', f'{rule} "}}"')
