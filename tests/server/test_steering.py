"""Budgets, efforts, regexes and grammars, in each API's spellings; and llama-server's routes."""

import re

import pytest

from bonsai_mlx.engine.options import Options
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.dispatch import PROTOCOLS, options_for
from tests.helpers import engine_of
from tests.serving import Server

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SUM = [{"role": "user", "content": "What is 2 + 3?"}]
BODIES = {
    CHAT: {"messages": SUM},
    TEXT: {"prompt": "Hi"},
    RESPONSES: {"input": SUM},
    MESSAGES: {"messages": SUM},
}
KEY = {"authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def server():
    with Server("--temp", 0, "--api-key", "sesame") as running:
        yield running


def said(server, path, fields):
    """The reasoning, if there is any, and then the text."""
    status, body, _ = server.ask(path, BODIES[path] | fields, **KEY)
    assert status == 200, body
    match body:
        case {"choices": [{"message": message}]}:
            return [message[key] for key in ("reasoning_content", "content") if key in message]
        case {"output": items}:
            return [item["content"][0]["text"] for item in items]
    return [part.get("thinking") or part["text"] for part in body.get("content") or body["choices"]]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, lambda n: {"reasoning_effort": "low", "thinking_budget": n}),
        (CHAT, lambda n: {"think": True, "thinking_budget_tokens": n}),
        (CHAT, lambda n: {"think": "high", "thinking_token_budget": n}),
        (RESPONSES, lambda n: {"reasoning": {"effort": "low"}, "thinking_budget": n}),
        (MESSAGES, lambda n: {"thinking": {"type": "enabled", "budget_tokens": n}}),
    ],
)
def test_a_budget_closes_the_reasoning(server, demo, path, fields):
    cut = demo.generate(SUM, think=True, thinking_budget=4, temperature=0)
    whole = said(server, path, fields(1000 if path == MESSAGES else -1))
    assert whole == ["I add 2 and 3, and get 5.", "2 + 3 = 5."] and cut.reasoning != whole[0]
    assert said(server, path, fields(4))[0] == cut.reasoning


@pytest.mark.parametrize(
    ("path", "fields", "think"),
    [
        (CHAT, {"reasoning_effort": "xhigh"}, True),
        (CHAT, {"think": "xhigh"}, True),
        (
            CHAT,
            {"reasoning_effort": "xhigh", "chat_template_kwargs": {"enable_thinking": False}},
            False,
        ),
        (RESPONSES, {"reasoning": {"effort": "xhigh"}}, True),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "xhigh"}}, True),
        (MESSAGES, {"output_config": {"effort": "xhigh"}}, False),
    ],
)
def test_an_effort_reaches_the_engine_and_beats_the_server_s_flags(demo, path, fields, think):
    request = PROTOCOLS[path](Body(BODIES[path] | fields), "demo", engine_of(demo).tokenizer)
    options = options_for(
        request, engine_of(demo), Options(think=not think, reasoning_effort="low")
    )
    assert (options.think, options.reasoning_effort) == (think, "xhigh")


@pytest.mark.parametrize(
    ("path", "thinking"),
    [
        (CHAT, {"reasoning_effort": "high"}),
        (RESPONSES, {"reasoning": {"effort": "high"}}),
        (MESSAGES, {"thinking": {"type": "adaptive"}}),
    ],
)
def test_enable_thinking_has_the_last_word_in_each_protocol(server, path, thinking):
    thought, answer = "I add 2 and 3, and get 5.", "2 + 3 = 5."
    assert said(server, path, {"enable_thinking": True}) == [thought, answer]
    assert said(server, path, thinking | {"enable_thinking": False}) == [answer]
    assert server.ask(path, BODIES[path] | {"enable_thinking": "no"}, **KEY)[0] == 400


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": r"\d{3}-x"}, r"\d{3}-x"),
        ({"guided_regex": "[a-c]{4}", "grammar": ""}, "[a-c]{4}"),
        ({"structured_outputs": {"regex": "[a-c]{4}"}}, "[a-c]{4}"),
        ({"grammar": 'root ::= "oak" | "elm" [0-9]'}, r"oak|elm\d"),
        ({"guided_grammar": 'start: "oak" | "elm"'}, "oak|elm"),
        ({"structured_outputs": {"grammar": 'root ::= "yew"'}}, "yew"),
        ({"guided_choice": ["a.b (c) #&~/-\n", "盆|栽"]}, r"a\.b \(c\) #&~/-\n|盆\|栽"),
        ({"structured_outputs": {"choice": ["[x]"]}}, r"\[x\]"),
        ({"json_schema": {"enum": [7]}}, r"\s*7"),
        ({"guided_json": '{"enum": [8]}'}, r"\s*8"),
    ],
    ids=str,
)
def test_a_reply_is_held_to_the_form_that_another_server_s_client_sends(
    server, path, fields, pattern
):
    assert re.fullmatch(pattern, said(server, path, fields)[-1])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"regex": "("}, "regex"),
        ({"grammar": "root ::= missing"}, "grammar"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "only one"),
        ({"guided_choice": []}, "one or more strings"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structural_tag"),
        ({"thinking_budget": -2}, "thinking_budget"),
    ],
    ids=str,
)
def test_what_cannot_be_applied_is_refused_before_any_stream(server, fields, message):
    status, answer, _ = server.ask(CHAT, BODIES[CHAT] | fields | {"stream": True}, **KEY)
    assert status == 400 and message in answer["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, TEXT, RESPONSES, "/v1/models"])
def test_a_route_without_v1_is_the_same_route_under_the_same_guards(server, path):
    bare, body = path.removeprefix("/v1"), BODIES.get(path)
    assert server.ask(bare, body, **KEY)[1].keys() == server.ask(path, body, **KEY)[1].keys()
    assert server.ask(bare, body, **KEY)[0] == 200
    assert server.ask(bare, body)[0] == 401
    assert server.ask(bare, body, origin="http://other.example", **KEY)[0] == 403


def test_an_applied_template_completes_as_the_chat_does(server):
    prompt = server.ask("/apply-template", BODIES[CHAT], **KEY)[1]["prompt"]
    assert prompt.startswith("<|im_start|>user\nWhat is 2 + 3?<|im_end|>")
    assert said(server, TEXT, {"prompt": prompt}) == said(server, CHAT, {}) == ["2 + 3 = 5."]


def test_lm_eval_finds_the_tokenizer_that_it_looks_for(server, demo):
    end = server.ask("/tokenizer_info", **KEY)[1]["eos_token"]
    ids = server.ask("/tokenize", {"prompt": end, "add_special_tokens": False}, **KEY)[1]["tokens"]
    assert len(ids) == 1 and ids[0] in demo.tokenizer.end_ids
    assert server.ask("/detokenize", {"tokens": ids}, **KEY)[1]["prompt"] == end
