"""A JSON schema as a plain list of the kinds of value that it allows.

Such a kind is an *alternative*: a schema with one `type`, and no reference or choice at its top.
XML calls need them, since they write a string bare: only the schema tells "7" from 7.
"""

from collections.abc import Iterator
from typing import Any

from bonsai_mlx.text.schemas import ANNOTATIONS, listed, target
from bonsai_mlx.text.tools.definitions import Schema

TYPES = ("string", "null", "boolean", "integer", "number", "array", "object")
INEXACT = "x-inexact"  # Marks an alternative that allows more than the schema does.

_MAX_WORK = 50_000  # References can loop, and choices multiply.
_JOINING = {"$ref", "allOf", "anyOf", "oneOf", "$defs", "definitions", *ANNOTATIONS}


def type_of(value: object) -> str:
    """A value's type in JSON Schema's words."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object"}
    return names.get(type(value), "null")


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Expand a schema's references and choices. An `enum` gives a `const` for each value."""
    found: list[Schema] = []
    # What is known of an alternative, and the schemas that it has yet to meet.
    waiting: list[tuple[Schema, list[Any]]] = [({}, [schema])]
    work = 0
    while waiting and work + len(found) < _MAX_WORK:
        known, rest = waiting.pop()
        if not rest:
            found += _of_one_type(known)
        elif isinstance(node := rest[0], dict):
            known = _merged(known, {k: v for k, v in node.items() if k not in _JOINING})
            rest = rest[1:] + _list(node.get("allOf"))
            if (referred := target(node, root)) is not node:
                rest.append(referred)
            if "anyOf" in node and "oneOf" in node:
                rest.append({"oneOf": node["oneOf"]})
            choices = _list(node.get("anyOf", node.get("oneOf"))) or [True]
            work += len(choices) * (1 + len(rest)) + _width(known)
            if work < _MAX_WORK:
                waiting += [(known, [choice, *rest]) for choice in reversed(choices)]
        elif node is not False:
            waiting.append((known, rest[1:]))
    return found if work + len(found) < _MAX_WORK else list(_of_one_type({INEXACT: True}))


def properties_of(shape: Schema) -> dict[str, Any]:
    """The schema of each key that an alternative of the type `object` names."""
    if "const" in shape:
        return {key: {"const": value} for key, value in shape["const"].items()}
    return _named(shape)


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _width(node: Schema) -> int:
    return sum(len(value) for value in node.values() if isinstance(value, list | dict))


def _types(node: Schema) -> list[str]:
    named = _list(node.get("type")) or [node.get("type")]
    if "number" in named:
        named = [*named, "integer"]
    return [kind for kind in TYPES if kind in named] or list(TYPES)


def _merged(outer: Schema, inner: Schema) -> Schema:
    """The schema of the values that meet both, marked `INEXACT` if it allows more."""
    merged = outer | inner
    for key in outer.keys() & inner.keys():
        match key, outer[key], inner[key]:
            case "type", _, _:
                merged[key] = [kind for kind in _types(outer) if kind in _types(inner)]
                if not merged[key]:
                    merged["enum"] = []
            case "required", list(first), list(second):
                merged[key] = first + second
            case "properties", dict(), dict():
                pass
            case _, first, second if first != second:
                merged[INEXACT] = True
    if all(node.keys() & {"properties", "additionalProperties"} for node in (outer, inner)):
        keys = _named(outer) | _named(inner)
        merged["properties"] = {k: _both(_of_key(outer, k), _of_key(inner, k)) for k in keys}
    return merged


def _named(node: Schema) -> dict[str, Any]:
    return node["properties"] if isinstance(node.get("properties"), dict) else {}


def _of_key(node: Schema, key: str) -> object:
    """The schema for a key's value, which is `additionalProperties` if the key is not named."""
    others = True if "patternProperties" in node else node.get("additionalProperties", True)
    return _named(node).get(key, others)


def _both(first: object, second: object) -> object:
    if first is True or second is True:
        return second if first is True else first
    return {"allOf": [first, second]}


def _of_one_type(node: Schema) -> Iterator[Schema]:
    kinds, rest = _types(node), {key: value for key, value in node.items() if key != "enum"}
    if "enum" in node or "const" in node:
        values = (value for value in listed(node) if type_of(value) in kinds)
        return (rest | {"type": type_of(value), "const": value} for value in values)
    return (rest | {"type": kind} for kind in kinds)
