"""The many ways in which a chat completion asks for reasoning, and other servers' fields."""

import json

import pytest

from tests.serving import Server

CHAT = "/v1/chat/completions"
SUM = {"messages": [{"role": "user", "content": "What is 2 + 2?"}]}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with Server("--temp", 0, "--think") as running:
        yield running


def said(server, **fields):
    status, body, _ = server.ask(CHAT, SUM | fields)
    assert status == 200, body
    message = body["choices"][0]["message"]
    return message.get("reasoning_content", ""), message["content"]


@pytest.mark.parametrize(
    ("off", "on"),
    [
        ({"enable_thinking": False, "presence_context_size": 64}, {"enable_thinking": True}),
        ({"reasoning": {"enabled": False}}, {"reasoning": {"effort": "high", "summary": "auto"}}),
        ({"reasoning": {"effort": "none"}}, {"reasoning": {"enabled": True}}),
        ({"reasoning": "off"}, {"reasoning": True}),
    ],
    ids=str,
)
def test_each_server_s_switch_turns_thinking_off_and_on(server, off, on):
    assert not said(server, **off)[0] and "I add" in said(server, **on)[0]


def test_reasoning_takes_a_budget(server):
    assert said(server, reasoning={"max_tokens": 3})[0] == "I add"


@pytest.mark.parametrize(
    ("fields", "in_field", "in_tags"),
    [
        ({"reasoning_format": "deepseek", "include_reasoning": True}, True, False),
        ({"reasoning_format": "none"}, False, True),
        ({"reasoning_format": "deepseek-legacy"}, True, True),
        ({"reasoning_format": "hidden"}, False, False),
        ({"include_reasoning": False}, False, False),
        ({"reasoning": {"exclude": True}}, False, False),
    ],
    ids=str,
)
def test_the_reasoning_goes_where_it_is_wanted_streamed_or_not(server, fields, in_field, in_tags):
    thought, text = said(server)
    expected = thought * in_field, f"<think>\n{thought}\n</think>\n\n" * in_tags + text
    assert said(server, **fields) == expected
    lines = server.ask(CHAT, SUM | fields | {"stream": True})[1].splitlines()
    deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines if "delta" in line]
    streamed = ("".join(d.get(key, "") for d in deltas) for key in ("reasoning_content", "content"))
    assert tuple(streamed) == expected


def test_hints_change_nothing_and_ollama_s_options_are_honoured(server):
    hints = {"return_progress": True, "id_slot": 0, "num_ctx": 8192, "options": {"num_gpu": 1}}
    assert said(server, **hints) == said(server)
    wild = {"temperature": 5, "top_k": 0, "top_p": 1, "seed": 3}
    assert said(server, options=wild | {"num_predict": 9}) == said(server, **wild, max_tokens=9)
    assert server.ask(CHAT, SUM | {"options": {"mirostat": 2}})[0] == 400


def test_a_bias_may_be_a_list_of_pairs_name_a_text_or_rule_a_token_out(server):
    (four,) = server.ask("/tokenize", {"content": "4"})[1]["tokens"]
    short = {"think": False, "max_tokens": 12}
    for bias in ([[four, 100]], [["4", 100]]):
        assert said(server, logit_bias=bias, **short)[1] == "4" * 12
    assert "4" in said(server, logit_bias=[], **short)[1]
    assert "4" not in said(server, logit_bias=[[four, False]], **short)[1]
    assert server.ask(CHAT, SUM | {"logit_bias": [[four]]})[0] == 400
