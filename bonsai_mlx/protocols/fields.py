"""Readers for the request fields that several protocols share."""

import re
import secrets
import sys
from typing import Any, cast

from bonsai_mlx.base.checks import check_choice, check_number
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import parse_json
from bonsai_mlx.engine.option_checks import MAX_BIAS
from bonsai_mlx.engine.reply import TokenLogprob
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.request import Json
from bonsai_mlx.text.thinking import EFFORTS
from bonsai_mlx.text.tokenizer import Tokenizer
from bonsai_mlx.text.tools.definitions import Schema

MAX_INPUTS = 2048  # Texts to embed in one request, as at OpenAI.

_SAMPLING = (
    "temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "ignore_eos",
)  # fmt: skip
# Samplers of llama.cpp and vLLM that we lack, with the values that turn each off.
_OFF = {
    "typical_p": (1,), "tfs_z": (1,), "top_a": (0,), "top_n_sigma": (-1, 0), "mirostat": (0,),
    "dynatemp_range": (0,), "xtc_probability": (0,), "dry_multiplier": (0,), "min_keep": (0, 1),
    "n_probs": (0,), "min_tokens": (0,), "length_penalty": (1,), "use_beam_search": (False,),
}  # fmt: skip
# Parameters of those samplers, which have no effect while the sampler is off.
_TUNING = (
    "mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base",
    "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers",
)  # fmt: skip
_BOOKKEEPING = (
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
    "prompt_cache_retention", "cache_prompt", "timings_per_token", "keep_alive",
    "return_progress", "id_slot",
)  # fmt: skip
# How Ollama should load a model. Ours load by the server's flags.
LOADING = (
    "num_ctx", "num_keep", "num_batch", "num_gpu", "num_thread", "main_gpu", "low_vram", "numa",
    "use_mmap", "use_mlock", "f16_kv",
)  # fmt: skip

_ID = re.compile("-?[0-9]{1,20}")
_FORMATS = ["text", "json_object", "json_schema"]
_LABELS = ("name", "description", "strict")
_BUDGETS = ("thinking_token_budget", "thinking_budget_tokens", "thinking_budget")
# The constraints in vLLM's structured_outputs, each with the top-level fields that mean the same.
_CONSTRAINTS = {
    "json": ("guided_json", "json_schema"),
    "regex": ("guided_regex", "regex"),
    "grammar": ("guided_grammar", "grammar"),
    "choice": ("guided_choice",),
}


def read_sampling(body: Body, *length_fields: str) -> Json:
    """Read the sampling options. Of the `length_fields` that are present, the last one holds."""
    renamed = dict.fromkeys(length_fields, "max_tokens") | dict.fromkeys(
        _BUDGETS, "thinking_budget"
    )
    options = body.options(*_SAMPLING, repeat_penalty="repetition_penalty", **renamed)
    # In llama.cpp and vLLM, -1 turns these off. An explicit value overrides the server's default.
    unlimited = dict.fromkeys(("max_tokens", "thinking_budget"), sys.maxsize)
    for name, value in (unlimited | {"top_k": 0, "seed": secrets.randbits(63)}).items():
        if options.get(name) == -1:
            options[name] = value
    for name, values in _OFF.items():
        body.accept_off(name, *values)
    body.ignore(*_TUNING)
    return options


def read_logit_bias(body: Body, tokenizer: Tokenizer) -> Json:
    """Read logit_bias, as OpenAI's map from ids or as llama.cpp's list of pairs.

    As in llama.cpp, a text stands for its tokens, and a bias of false rules a token out.
    """
    given = body.raw("logit_bias", {})
    if isinstance(given, dict):  # JSON spells the ids as strings.
        given = [[int(k) if _ID.fullmatch(str(k)) else k, v] for k, v in given.items()]
    if not isinstance(given, list) or not all(type(p) is list and len(p) == 2 for p in given):
        raise InputError("logit_bias must map tokens to numbers, or list them in pairs.")
    biases: dict[int, object] = {}
    for target, bias in given:
        if isinstance(target, str):
            tokens = tokenizer.encode(target)
        else:
            tokens = [check_number("A logit_bias id", target, int, 0, tokenizer.size - 1)]
        biases |= dict.fromkeys(tokens, -MAX_BIAS if bias is False else bias)
    return {"logit_bias": biases} if biases else {}


def read_logprobs(body: Body) -> Json:
    """Read the `logprobs` switch, and the number of alternatives in `top_logprobs`."""
    alternatives = body.take("top_logprobs", int, 0)
    if body.take("logprobs", bool, False):
        return {"logprobs": alternatives}
    if alternatives:
        raise InputError("top_logprobs needs logprobs to be true.")
    return {}


def logprobs_as_json(entries: list[TokenLogprob], tokenizer: Tokenizer) -> list[Json]:
    def as_json(entry: TokenLogprob) -> Json:
        data = list(tokenizer.token_bytes(entry.token_id))
        return {"token": entry.text, "logprob": entry.logprob, "bytes": data}

    return [as_json(e) | {"top_logprobs": list(map(as_json, e.top))} for e in entries]


def read_constraint(body: Body, response_format: Body) -> Json:
    """Read the schema, regex or grammar that constrains the reply.

    The constraint comes from the API's own `response_format`, or from a field of vLLM or llama.cpp.
    """
    structured = body.child("structured_outputs")
    asked: list[tuple[str, Any]] = [("json", _read_schema(response_format))]
    if structured.take("json_object", bool, False):
        asked.append(("json", {"type": "object"}))
    for kind, names in _CONSTRAINTS.items():
        asked.append((kind, structured.raw(kind)))
        asked += [(kind, body.raw(name)) for name in names]
    structured.finish()
    match [(kind, value) for kind, value in asked if value not in (None, "")]:
        case []:
            return {}
        case [("json", schema)]:
            return {"schema": parse_json(schema, "The schema") if type(schema) is str else schema}
        case [("choice", choices)]:
            if type(choices) is not list or set(map(type, choices)) != {str}:
                raise InputError("A choice must be an array of one or more strings.")
            return {"regex": "|".join(map(re.escape, choices))}
        case [(kind, text)]:
            return {kind: text}
    raise InputError("A reply can be held to only one schema, regex, grammar or choice.")


def _read_schema(form: Body) -> Schema | None:
    """Read a response format. Chat completions have the schema one level deeper than the rest."""
    kind = check_choice("The format's type", form.raw("type", "text"), _FORMATS)
    schema = form.child("json_schema", *_LABELS).raw("schema", form.raw("schema"))
    if kind == "json_schema" and schema is None:
        raise InputError("A json_schema format needs a schema.")
    if kind == "text" and schema is not None:
        raise InputError("A format with a schema needs the type json_schema.")
    form.finish(*_LABELS)
    return {"type": "object"} if kind == "json_object" and schema is None else schema


def one_or_many(prompt: object) -> list[Any]:
    """Return a list of prompts, given a text, its token ids, or a list of either."""
    many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return cast(list[Any], prompt) if many else [prompt]


def functions_in(tools: list[Any]) -> list[Json]:
    """The function tools. The model cannot run hosted tools such as web_search."""
    return [
        tool for tool in tools if Body(tool, "A tool").take("type", str, "function") == "function"
    ]


def function_name(mention: Json) -> str:
    """The name by which the model knows the function in a tool, a tool choice or a call."""
    function = Body(mention.get("function", mention), "A function")
    name, namespace = function.take("name", str), function.take("namespace", str, "")
    # Codex keeps its own tools in "functions", and its prompt calls them by their bare names.
    return name if namespace in ("", "functions") else f"{namespace}__{name}"


def tool_options(functions: list[Json], choice: Any) -> Json:
    """Read OpenAI's tool_choice: a mode, one function, or a mode with the functions it allows."""
    if not isinstance(choice, dict):
        choice = check_choice("tool_choice", choice, ["auto", "none", "required"])
    elif choice.get("type") == "allowed_tools":
        allowed = Body(choice.get("allowed_tools", choice), "tool_choice")
        names = set(map(function_name, functions_in(allowed.take("tools", list))))
        functions = [function for function in functions if function_name(function) in names]
        choice = check_choice("tool_choice's mode", allowed.raw("mode"), ["auto", "required"])
    elif choice.get("type", "function") == "function":
        choice = {"name": function_name(choice)}
    else:
        raise InputError(f"tool_choice can name only a function, not {choice['type']!r:.40}.")
    return {"tools": functions, "tool_choice": choice}


def thinking_options(effort: object, switch: object = None) -> Json:
    """The thinking options for a reasoning effort and an on/off switch, either of which may be
    None.

    Without a switch, an effort turns thinking on, and the effort "none" turns it off.
    """
    if effort is not None:
        effort = check_choice("The reasoning effort", effort, EFFORTS)
    implied = None if effort is None else effort != "none"
    return {"think": implied if switch is None else switch, "reasoning_effort": effort}


def accept_verbosity(body: Body) -> None:
    """Check and drop `verbosity`, a hint that no local model was trained to take."""
    check_choice("verbosity", body.raw("verbosity", "medium"), ["low", "medium", "high"])


def finish_openai(body: Body, *harmless: str) -> None:
    """Accept the bookkeeping that any of OpenAI's routes may carry, and refuse the rest."""
    body.child("prompt_cache_options", "mode", "ttl").accept_only("prewarm", False)
    body.finish(*_BOOKKEEPING, *LOADING, *harmless)
