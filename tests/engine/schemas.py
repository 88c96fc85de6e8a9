"""Types and JSON Schemas that several tests hold replies to."""

from pathlib import Path
from typing import Annotated, Literal

import pydantic
from pydantic import Field


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    good: bool = True


class Tree(pydantic.BaseModel, extra="forbid"):
    left: "Tree | None" = None


TYPES = [
    Path,
    pydantic.SecretStr,
    Tree,
    dict[Literal["a", "b"], bool],
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    Annotated[float, Field(ge=-1.7976931348623157e308, le=1.7976931348623157e308)],
]


def chain(links):
    defs = {
        str(n): {"type": "object", "properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}}
        for n in range(links)
    }
    return {"$defs": defs | {str(links): {"type": "null"}}, "$ref": "#/$defs/0"}


def random_schema(rng, depth=0):
    match rng.randrange(7 if depth < 2 else 4):
        case 0:
            return {"enum": rng.sample(["a b", "é", 3, None, "<|im_end|>", "</think>", '"'], 3)}
        case 1:
            return {"type": "integer", "minimum": -rng.randrange(99), "maximum": rng.randrange(99)}
        case 2:
            return {"type": "string", "maxLength": rng.randrange(6)}
        case 3:
            return rng.choice(
                [{"type": "boolean"}, {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"}]
            )
        case 4:
            return {"type": "array", "items": random_schema(rng, depth + 1), "maxItems": 3}
        case 5:
            return {"anyOf": [random_schema(rng, depth + 1) for _ in range(2)]}
    fields = {name: random_schema(rng, depth + 1) for name in rng.sample("abcd", 2)}
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields)[:1],
        "additionalProperties": False,
    }
