"""From the bare text of an XML call's arguments to values of the types that its schema wants."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bonsai_mlx.text.schema_alternatives import alternatives, properties_of, type_of
from bonsai_mlx.text.tools.definitions import Schema, check_sendable

PYTHON_WORDS = {"True": True, "False": False, "None": None}  # The small models write these.


def typed_arguments(texts: dict[str, str], parameters: Schema) -> dict[str, Any]:
    shapes = _shapes(parameters)
    return {
        key: _typed(text, alternatives({"anyOf": _schemas_of(key, shapes)}, parameters))
        for key, text in texts.items()
    }


def declared_keys(parameters: Schema) -> set[str]:
    return {key for shape in _shapes(parameters) for key in properties_of(shape)}


def _shapes(parameters: Schema) -> list[Schema]:
    return [shape for shape in alternatives(parameters, parameters) if shape["type"] == "object"]


def _schemas_of(key: str, shapes: list[Schema]) -> list[Any]:
    named = [own[key] for own in map(properties_of, shapes) if key in own]
    return named or [shape.get("additionalProperties") or True for shape in shapes]


def _typed(text: str, allowed: list[Schema]) -> Any:
    kinds = {each["type"] for each in allowed}
    if kinds == {"string"} or any(each.get("const") == text for each in allowed):
        return text
    for value in _readings(text.strip()):
        if type_of(value) in kinds:
            return int(value) if isinstance(value, float) and "number" not in kinds else value
    return text


def _readings(text: str) -> Iterator[Any]:
    """The values that a text could spell, in JSON or in Python."""
    if text in PYTHON_WORDS:
        yield PYTHON_WORDS[text]
    with suppress(ValueError, RecursionError):
        yield check_sendable(json.loads(text, strict=False))
    if text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError, TypeError, SyntaxError, MemoryError):
            yield json.loads(json.dumps(check_sendable(ast.literal_eval(text))))
