"""Request fields that several dialects share."""

from typing import Any

from bonsai_mlx.engine.sampling import check_choice
from bonsai_mlx.errors import InputError
from bonsai_mlx.server.body import Body
from bonsai_mlx.text.tools import Schema

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty", "ignore_eos")
BOOKKEEPING = (
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
    "prompt_cache_retention", "cache_prompt", "timings_per_token",
)  # fmt: skip

_FORMATS = ["text", "json_object", "json_schema"]
_EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh"]


def schema_of(form: Body) -> Schema | None:
    """Read a response format. Chat completions have the schema one level deeper than the rest."""
    kind = check_choice("The format's type", form.raw("type", "text"), _FORMATS)
    schema = form.child("json_schema").raw("schema", form.raw("schema"))
    if kind == "json_schema" and schema is None:
        raise InputError("A json_schema format needs a schema.")
    if kind == "text" and schema is not None:
        raise InputError("A format with a schema needs the type json_schema.")
    form.finish("name", "description", "strict")
    return None if kind == "text" else {"type": "object"} if schema is None else schema


def tool_choice_of(choice: Any) -> str:
    if isinstance(choice, dict):
        return Body(choice.get("function", choice), "tool_choice").take("name", str)
    return check_choice("tool_choice", choice, ["auto", "none", "required"])


def thinking_of(effort: object) -> bool | None:
    if effort is None:
        return None
    return check_choice("The reasoning effort", effort, _EFFORTS) != "none"
