"""The fields of Ollama's responses, with their JSON types, as its api/types.go declares them.

A name that ends in "?" is one that Ollama leaves out when it is empty. Fields that we never send,
such as `remote_host`, are not listed.
"""

from datetime import datetime

TIME = "an RFC 3339 time"
_METRICS = {
    f"{name}?": int
    for name in (
        "total_duration", "load_duration", "prompt_eval_count", "prompt_eval_duration",
        "eval_count", "eval_duration",
    )
}  # fmt: skip
_TOKEN = {"token": str, "logprob": float, "bytes?": [int]}
_REPLY = {
    "model": str,
    "created_at": TIME,
    "done": bool,
    "done_reason?": str,
    "logprobs?": [_TOKEN | {"top_logprobs?": [_TOKEN]}],
    **_METRICS,
}
_CALL = {"id?": str, "function": {"index": int, "name": str, "arguments": dict}}
_DETAILS = {
    **dict.fromkeys(("parent_model", "format", "family"), str),
    **dict.fromkeys(("parameter_size", "quantization_level"), str),
    "families": [str],
}
_MODEL = {"name": str, "model": str, "size": int, "digest": str, "details": _DETAILS}
SHAPES = {
    "chat": {"message": {"role": str, "content": str, "thinking?": str, "tool_calls?": [_CALL]}}
    | _REPLY,
    "generate": {"response": str, "thinking?": str, "context?": [int]} | _REPLY,
    "embed": {"model": str, "embeddings": [[float]]}
    | dict.fromkeys(("total_duration?", "load_duration?", "prompt_eval_count?"), int),
    "embeddings": {"embedding": [float]},
    "tags": {"models": [_MODEL | {"modified_at": TIME}]},
    "ps": {"models": [_MODEL | {"expires_at": TIME, "size_vram": int, "context_length": int}]},
    "show": {
        "parameters?": str,
        "template?": str,
        "details": _DETAILS,
        "model_info": dict,
        "capabilities?": [str],
        "modified_at": TIME,
    },
    "pull": {"status": str, "digest?": str, "total?": int, "completed?": int},
    "version": {"version": str},
}


def assert_shape(value, shape, where="the response"):
    if isinstance(shape, dict):
        fields = {name.removesuffix("?"): inner for name, inner in shape.items()}
        assert {name for name in shape if name in fields} <= set(value) <= set(fields), where
        for name, item in value.items():
            assert_shape(item, fields[name], name)
    elif isinstance(shape, list):
        assert type(value) is list, where
        for item in value:
            assert_shape(item, shape[0], where)
    elif shape == TIME:
        assert datetime.fromisoformat(value).tzinfo, where
    else:
        assert type(value) is shape, where
