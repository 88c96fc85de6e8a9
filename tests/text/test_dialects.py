"""Qwen3.5's reasoning and XML calls, through the three official clients and a real server."""

import json
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.checkpoints import ROOT, tokenizer
from tests.serving import Server, patched
from tests.text.oracles import oracle_for
from tests.text.scripted import LARGE, write_model, xml_call

TEXTS = {"note": "null", "code": "007", "on": "True", "day": "2024-01-15", "ids": "[1, 2]"}
VALUES = {"note": "null", "code": "007", "on": True, "day": "2024-01-15", "ids": [1, 2]}
TYPES = {"note": "string", "code": "string", "on": "boolean", "day": "integer", "ids": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOL = {"name": "f", "parameters": SCHEMA}
SAID = f"Hm.\n</think>\n\nWait.\n\n{xml_call(**TEXTS)}\n{xml_call(note='a')}"
USER, NOTE = {"role": "user", "content": "Hi"}, "Be kind."
IMAGE = "data:image/png;base64,AAAA"

SCRIPTED = f"""
import dataclasses, sys
sys.path.append({str(ROOT)!r})
from bonsai_mlx.engine.prompts import PromptBuilder
from tests.text.scripted import saying
build = PromptBuilder.build
PromptBuilder.build = lambda self, prompt, options: build(
    self, prompt, dataclasses.replace(options, logits_processors=[saying({SAID!r})])
)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    source = write_model(tmp_path_factory.mktemp("large"), LARGE)
    with Server("--threads", 1, model=source, command=patched(SCRIPTED)) as running:
        yield running


def final(api, streamed, getter, **request):
    if not streamed:
        return api.create(model="any", **request)
    with api.stream(model="any", **request) as stream:
        events = list(stream)
        # The helper has no final response for one that is incomplete.
        return events[-1].response if getter is None else getattr(stream, getter)()


def chat(url, streamed, messages, effort, limit):
    api = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0).chat.completions
    request = {"messages": messages, "max_tokens": limit, "reasoning_effort": effort}
    request["tools"] = [{"type": "function", "function": TOOL}]
    if streamed:
        request["stream_options"] = {"include_usage": True}
        with api.stream(model="any", **request) as stream:
            done = stream.until_done().current_completion_snapshot
    else:
        done = api.create(model="any", **request)
    said = done.choices[0].message
    calls = said.tool_calls or []
    return SimpleNamespace(
        parts=(said.reasoning_content, said.content or ""),
        calls=[json.loads(call.function.arguments) for call in calls],
        cut=done.choices[0].finish_reason == "length",
        prompt_tokens=done.usage.prompt_tokens,
        history=[said.model_dump(include={"role", "content", "reasoning_content", "tool_calls"})]
        + [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in calls],
    )


def responses(url, streamed, messages, effort, limit):
    api = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0).responses
    request = {"input": messages, "max_output_tokens": limit, "reasoning": {"effort": effort}}
    done = final(api, streamed, None, tools=[{"type": "function", **TOOL}], **request)
    calls = [item for item in done.output if item.type == "function_call"]
    result = {"type": "function_call_output", "output": "ok"}
    return SimpleNamespace(
        parts=(done.output[0].content[0].text, done.output_text),
        calls=[json.loads(call.arguments) for call in calls],
        cut=done.status == "incomplete",
        prompt_tokens=done.usage.input_tokens,
        history=done.output + [result | {"call_id": call.call_id} for call in calls],
    )


def messages(url, streamed, messages, effort, limit):
    api = anthropic.Anthropic(base_url=url, api_key="-", max_retries=0).messages
    turns = [m | {"role": m["role"].replace("developer", "system")} for m in messages]
    request = {"messages": turns, "max_tokens": limit, "output_config": {"effort": effort}}
    request |= {"thinking": {"type": "adaptive"}, "tools": [{"name": "f", "input_schema": SCHEMA}]}
    done = final(api, streamed, "get_final_message", **request)
    calls = [block for block in done.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
    return SimpleNamespace(
        parts=(done.content[0].thinking, "".join(b.text for b in done.content if b.type == "text")),
        calls=[call.input for call in calls],
        cut=done.stop_reason == "max_tokens",
        prompt_tokens=done.usage.input_tokens + done.usage.cache_read_input_tokens,
        history=[
            {"role": "assistant", "content": done.content},
            {"role": "user", "content": results},
        ],
    )


def length(turns, effort):
    tools = [{"type": "function", "function": TOOL}]
    text = oracle_for(LARGE).apply_chat_template(
        turns, tools=tools, reasoning_effort=effort, add_generation_prompt=True, tokenize=False
    )
    return len(tokenizer().encode(text))


each_dialect = pytest.mark.parametrize("ask", [chat, responses, messages])
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@each_dialect
@both_ways
def test_calls_come_typed_and_go_back_as_they_were_written(server, ask, streamed):
    first = ask(server.url, streamed, [USER], "high", 500)
    assert json.dumps(first.calls) == json.dumps([VALUES, {"note": "a"}])
    assert (first.parts, first.cut) == (("Hm.", "Wait."), False)
    assert first.prompt_tokens == length([USER], "xhigh")

    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in first.calls]
    said = {
        "role": "assistant",
        "reasoning_content": "Hm.",
        "content": "Wait.",
        "tool_calls": calls,
    }
    second = ask(server.url, streamed, [USER, *first.history], "low", 1)
    turns = [USER, said, *[{"role": "tool", "content": "ok"}] * 2]
    assert second.prompt_tokens == length(turns, "low")


@each_dialect
@both_ways
def test_a_small_limit_returns_the_reasoning_after_a_later_system_message(server, ask, streamed):
    answer = ask(server.url, streamed, [USER, {"role": "developer", "content": NOTE}], "medium", 2)
    assert (answer.parts, answer.cut) == (("Hm", ""), True)
    assert answer.prompt_tokens == length([USER, USER | {"content": NOTE}], "medium")


@pytest.mark.parametrize(
    ("ask", "part"),
    [
        (chat, {"type": "image_url", "image_url": {"url": IMAGE}}),
        (responses, {"type": "input_image", "image_url": IMAGE}),
        (messages, {"type": "image", "source": {"type": "url", "url": IMAGE}}),
    ],
)
def test_a_picture_is_refused_with_400(server, ask, part):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="only text"):
        ask(server.url, False, [USER | {"content": [part]}], "low", 1)


def test_an_effort_among_the_template_s_own_variables_is_mapped_too(server):
    body = {"messages": [USER], "chat_template_kwargs": {"reasoning_effort": "high"}}
    assert "Effort: xhigh" in server.ask("/apply-template", body)[1]["prompt"]
