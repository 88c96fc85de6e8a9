"""A request with many fields for each route, for the tests and the fuzzer to damage."""

from tests.helpers import WEATHER
from tests.image_files import anthropic_part, chat_part, noise, responses_part, saved

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
CALLED = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
USED = [{"type": "tool_use", "name": "f", "input": {}}, {"type": "thinking", "thinking": "x"}]
PNG = saved(noise(1, 1))
FLAT = {"type": "function", **WEATHER}
SAMPLED = {"temperature": 1, "top_p": 0.9, "seed": 1, "stream": False, "model": "m"}
BODIES = {
    CHAT: {
        "messages": [*HI, CALLED, {"role": "tool", "content": [chat_part(PNG, detail="low")]}],
        "tools": [{"type": "function", "function": WEATHER}],
        "tool_choice": {"function": {"name": "get_weather"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
        "logit_bias": {"1": 1},
        "n": 2,
        "logprobs": True,
        "top_logprobs": 1,
        **SAMPLED,
    },
    TEXT: {"prompt": [[1, 2], "a"], "stop": ["x"], "logprobs": 1, "echo": True, "n": 2, **SAMPLED},
    "/v1/responses": {
        "input": [
            *HI,
            {"type": "function_call", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "output": [responses_part(PNG)]},
            {"type": "reasoning", "content": [{"text": "x"}]},
        ],
        "tools": [FLAT, {"type": "namespace", "name": "n", "tools": [FLAT]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [FLAT]},
        "instructions": "x",
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
        **SAMPLED,
    },
    "/v1/messages": {
        "system": HI[0]["content"],
        "messages": [
            {"role": "assistant", "content": USED},
            {
                "role": "user",
                "content": [{"type": "tool_result", "content": [anthropic_part(PNG)]}],
            },
        ],
        "tools": [{"name": "f", "input_schema": WEATHER["parameters"]}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled"},
        **SAMPLED,
    },
    "/v1/messages/count_tokens": {"messages": HI},
    "/v1/embeddings": {"input": ["Hi", "Ho"], "dimensions": 8, "encoding_format": "base64"},
    "/apply-template": {"messages": HI, "structured_outputs": {"choice": ["a"]}},
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "Hi", "images": []},
            CALLED | {"thinking": "x"},
            {"role": "tool", "tool_name": "f", "content": "x"},
        ],
        "tools": [{"type": "function", "function": WEATHER}],
        "format": {"type": "object"},
        "think": "low",
        "options": {"top_k": 1, "stop": ["x"]},
        "truncate": True,
        **SAMPLED,
    },
    "/api/generate": {"prompt": "Hi", "system": "x", "context": [1], "logprobs": True, **SAMPLED},
    "/api/embed": {"input": ["Hi", "Ho"], "dimensions": 8, "truncate": True},
    "/completion": {"prompt": [1, 2], "n_indent": 1, "response_fields": ["content"], **SAMPLED},
    "/tokenize": {"content": "Hi"},
    "/detokenize": {"tokens": [1, 2]},
}


def assert_refused(path, status, answer):
    assert 400 <= status < 500, answer
    if path.startswith("/api/"):
        assert answer["error"] and isinstance(answer["error"], str)
    else:
        assert answer["error"]["message"] and answer["error"]["type"]
    assert set(answer) == ({"type", "error"} if "messages" in path else {"error"})
