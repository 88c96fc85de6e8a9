"""Tools and JSON schemas as callers give them, checked."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bonsai_mlx.base.checks import check_text
from bonsai_mlx.base.errors import InputError

Schema = dict[str, Any]
Function = dict[str, Any]  # A checked tool: its name, and perhaps parameters, strict and more.
Tool = Mapping[str, Any] | Callable[..., object]  # As in OpenAI's API, or a typed function.

MAX_SCHEMA = 100_000  # Characters of JSON.
MAX_TOOLS = 256
IN_HISTORY = "described_in_history"  # Marks a function that the template need not list.


@dataclass(frozen=True)
class Tools:
    """The tools of one request, after its tool_choice."""

    offered: list[dict[str, Any]]  # For the template, in OpenAI's form.
    callable: list[Function]  # The functions that this reply may call.
    required: bool
    parallel: bool


def check_schema(schema: object) -> Schema:
    """A checked copy of a JSON Schema, or of a Pydantic model's schema."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise InputError("A schema must be a JSON Schema object or a Pydantic model.")
    try:
        text = json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as cause:
        raise InputError(f"The schema is not JSON: {cause}.") from None
    if len(text) > MAX_SCHEMA:
        raise InputError(f"The schema has {len(text):,} characters; the limit is {MAX_SCHEMA:,}.")
    return dict(json.loads(text))


def check_sendable(value: Any) -> Any:
    """Raise ValueError for NaN and lone surrogates, which Python parses and clients cannot."""
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


def check_functions(tools: object) -> list[Function]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise InputError(f"tools must be a list of at most {MAX_TOOLS} functions.")
    return [_function(tool) for tool in tools]


def choose_tools(functions: list[Function], choice: object, parallel: bool) -> Tools:
    """Apply a tool_choice: auto, none, required, or one tool, by name or as it was given."""
    if choice in ("auto", "none", "required"):
        usable = [] if choice == "none" else functions
    else:
        is_tool = isinstance(choice, Mapping) or callable(choice)
        name = _function(choice)["name"] if is_tool else choice
        usable, parallel = [function for function in functions if function["name"] == name], False
    required = choice not in ("auto", "none")
    if required and not usable:
        raise InputError(f"tool_choice is {choice!r:.40}, but there is no such tool.")
    offered = [{"type": "function", "function": f} for f in functions if not f.get(IN_HISTORY)]
    return Tools(offered, usable, required, parallel)


def _function(tool: object) -> Function:
    if callable(tool):
        from bonsai_mlx.text.tools.functions import describe  # Pydantic is slow to import.

        tool = describe(tool)
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not check_text(function.get("name"), "A tool's name"):
        raise InputError("A tool must be a function, or an object with a name as in OpenAI's API.")
    if function.get("parameters") is None:
        return dict(function)
    return {**function, "parameters": check_schema(function["parameters"])}
