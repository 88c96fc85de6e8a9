"""JSON schemas on their way to llguidance: their limits, and plainer ways to say them."""

import json
from collections.abc import Iterator, Sized
from typing import Any
from urllib.parse import unquote

from bonsai_mlx.text.schema_bounds import LARGEST, is_too_far_out, restate_bounds
from bonsai_mlx.text.tools.definitions import Schema

MAX_DEPTH = 1000  # Schemas within schemas. Following a $ref is one more level.
MAX_OPTIONAL_KEYS = 1000
MAX_PATTERN = 10_000

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}

_BY_NAME = ("$defs", "definitions", "properties", "patternProperties")
_INNER = ("additionalProperties", "items", "prefixItems", "allOf", "anyOf", "oneOf")

_TIME_FORMATS = ("date-time", "time", "date", "duration")
_ENFORCED_FORMATS = (*_TIME_FORMATS, "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NO_STRAY_DOTS = r"(?!\.)(?!.*\.\.)"  # In zod's pattern for email. The format says as much.


def excess(schema: Schema) -> str:
    """The limit that a schema passes, if any. llguidance would take seconds only to give up."""
    for node, depth in _walk(schema, schema):
        if depth > MAX_DEPTH:
            return f"it nests over {MAX_DEPTH:,} levels deep, counting each $ref."
        if _size(node, "properties") - _size(node, "required") > MAX_OPTIONAL_KEYS:
            return f"an object has over {MAX_OPTIONAL_KEYS:,} optional keys."
        if _size(node, "pattern") > MAX_PATTERN:
            return f"a pattern has over {MAX_PATTERN:,} characters."
        if is_too_far_out(node):
            return f"its bounds allow only numbers beyond ±{LARGEST:.0e}."
    return ""


def lists_its_keys(schema: Schema) -> bool:
    """Whether `properties` names every key that the schema speaks of."""
    keys, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(keys, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in keys for key in required)
        and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}
    )


def plainer(schema: Schema) -> Schema:
    """A copy without what zod and Pydantic write and llguidance refuses. It allows no more."""
    root: Schema = json.loads(json.dumps(schema))
    for node, _ in list(_walk(root, root)):
        _ease_string(node)
        _ease_names(node, root)
        _ease_choices(node, root)
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
    return root


def with_sound_bounds(schema: Schema) -> Schema:
    """A copy whose numeric bounds llguidance will keep to."""
    root: Schema = json.loads(json.dumps(schema))
    for node, _ in list(_walk(root, root)):
        restate_bounds(node)
    return root


def standalone(part: Schema, root: Schema) -> Schema:
    """A part of a schema, with its own copy of all that it refers to."""
    referring = (node for node, _ in _walk(part, root) if target(node, root) is not node)
    targets = {node["$ref"]: target(node, root) for node in referring}
    names = {pointer: f"part{n}" for n, pointer in enumerate(targets)}
    definitions = {names[pointer]: found for pointer, found in targets.items()}
    copy: Schema = json.loads(json.dumps(part | {"$defs": definitions}))
    for node, _ in list(_walk(copy, {})):
        if isinstance(node.get("$ref"), str) and node["$ref"] in names:
            node["$ref"] = f"#/$defs/{names[node['$ref']]}"
    return copy


def _walk(start: Schema, root: Schema) -> Iterator[tuple[Schema, int]]:
    """Each schema within `start` once, with its depth. A $ref counts as one more level."""
    waiting: list[tuple[Any, int]] = [(start, 1)]
    seen = set()
    while waiting:
        node, depth = waiting.pop()
        if isinstance(node, list):
            waiting += [(item, depth) for item in node]
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node, depth
            named = [list(node[key].values()) for key in _BY_NAME if type(node.get(key)) is dict]
            inner = [*named, *map(node.get, _INNER), target(node, root)]
            waiting.append((inner, depth + 1))


def _size(node: Schema, key: str) -> int:
    return len(node[key]) if isinstance(node.get(key), Sized) else 0


def target(node: Any, root: Schema) -> Any:
    """What a schema's $ref points at, or else the schema itself."""
    pointer = node.get("$ref") if isinstance(node, dict) else None
    if not isinstance(pointer, str) or pointer.partition("/")[0] != "#":
        return node
    found: Any = root
    for part in unquote(pointer).split("/")[1:]:
        name = part.replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(n): item for n, item in enumerate(found)}
        found = found.get(name) if isinstance(found, dict) else None
    return found


def _ease_string(node: Schema) -> None:
    if node.get("format") not in _ENFORCED_FORMATS:
        node.pop("format", None)
    if isinstance(node.get("maxLength"), int):
        node["maxLength"] = min(node["maxLength"], 2**31 - 1)
    if node.get("format") == "email" and isinstance(node.get("pattern"), str):
        node["pattern"] = node["pattern"].replace(_NO_STRAY_DOTS, "")


def _ease_names(node: Schema, root: Schema) -> None:
    """Say `propertyNames` with `properties` or `patternProperties`, where that is the same."""
    names = target(node.get("propertyNames"), root)
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    demands = names.keys() - ANNOTATIONS - {"type", "format"}
    values = node.get("additionalProperties", {})
    if demands and ("properties" in node or "patternProperties" in node):
        return
    if demands == {"pattern"} and isinstance(names["pattern"], str):
        node |= {"patternProperties": {names["pattern"]: values}, "additionalProperties": False}
    elif demands in ({"enum"}, {"const"}) and listed(names):
        keys = [key for key in listed(names) if isinstance(key, str)]
        node |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
    elif demands:
        return
    del node["propertyNames"]


def _ease_choices(node: Schema, root: Schema) -> None:
    """Turn a tagged union's `oneOf` into `anyOf`."""
    if isinstance(node.get("anyOf"), list):  # zod says "may be absent" with a choice of nothing.
        node["anyOf"] = [choice for choice in node["anyOf"] if choice != {"not": {}}]
    if "anyOf" in node or not isinstance(node.get("oneOf"), list):
        return
    choices = [target(choice, root) for choice in node["oneOf"]]
    if tag := _tag(choices, root):
        for choice in choices:  # With its tag written out, a value can fit only one.
            if tag not in choice.setdefault("required", []):
                choice["required"].append(tag)
        node["anyOf"] = node.pop("oneOf")


def _tag(choices: list[Any], root: Schema) -> str | None:
    """The name of a property whose value tells these kinds of object apart."""
    if not choices or not all(map(_is_record, choices)):
        return None
    for name in choices[0]["properties"]:
        each = [listed(target(choice["properties"].get(name), root)) for choice in choices]
        values = [json.dumps(value) for own in each for value in own]
        if all(each) and len(values) == len(set(values)):
            return str(name)
    return None


def _is_record(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and node.get("type") == "object"
        and isinstance(node.get("properties"), dict)
        and isinstance(node.get("required", []), list)
    )


def listed(node: Any) -> list[Any]:
    """The only values that a schema allows, if it lists them."""
    if not isinstance(node, dict):
        return []
    values = [node["const"]] if "const" in node else node.get("enum")
    return values if isinstance(values, list) else []
