"""A typed Python function, described as a tool."""

import inspect
from collections.abc import Callable
from typing import Any

import docstring_parser
from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from bonsai_mlx.base.errors import InputError


class _Untitled(GenerateJsonSchema):
    """Pydantic's schemas without titles, which only repeat names and lengthen every prompt."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def describe(function: Callable[..., object]) -> dict[str, Any]:
    """A function as a tool. The hints give the schema, and the docstring the descriptions."""
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise InputError(f"A tool needs a name, which {function!r:.60} lacks. Define it with def.")
    try:
        typed: Any = function if isinstance(function, type) else _stand_in(function)
        parameters = TypeAdapter(typed).json_schema(schema_generator=_Untitled)
    except (PydanticUserError, AttributeError, NameError, TypeError, ValueError) as cause:
        reason = str(cause).splitlines()[0].partition(". ")[0]
        raise InputError(f"The parameters of {name} cannot be put as JSON: {reason}") from None
    if parameters.get("type") == "array":
        raise InputError(f"To be a tool, {name} must take all its arguments by name.")

    docstring = docstring_parser.parse(function.__doc__ or "")
    for documented in docstring.params:
        if documented.description and documented.arg_name in parameters.get("properties", {}):
            own = parameters["properties"][documented.arg_name]
            own.setdefault("description", " ".join(documented.description.split()))
    summary = inspect.cleandoc(docstring.description or "")
    return {"name": name, **({"description": summary} if summary else {}), "parameters": parameters}


def _stand_in(function: Callable[..., object]) -> Callable[..., object]:
    """A plain function with the same parameters, since Pydantic cannot read a method's hints."""

    def same() -> None: ...

    signature = inspect.signature(function, eval_str=True)
    same.__signature__ = signature  # type: ignore[attr-defined]
    hinted = (p for p in signature.parameters.values() if p.annotation is not p.empty)
    same.__annotations__ = {parameter.name: parameter.annotation for parameter in hinted}
    return same
