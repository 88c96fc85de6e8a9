"""The official clients, against a real server on the demo model."""

import json

import anthropic
import openai
import pydantic
import pytest

from tests.helpers import WEATHER, reports_the_weather
from tests.serving import Server

QUESTION = [{"role": "user", "content": "What is the weather in Paris and Tokyo?"}]
CITIES, SKIES = [{"city": "Paris"}, {"city": "Tokyo"}], ["sunny", "rainy"]
SUM = [{"role": "user", "content": "What is 2 + 3?"}]
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


class City(pydantic.BaseModel):
    name: str
    country: str


@pytest.fixture(scope="module")
def server():
    with Server("--api-key", "sesame", "--temp", 0) as running:
        yield running


@pytest.fixture(scope="module")
def gpt(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0)


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="sesame", max_retries=0)


def ask(api, streamed, final, **request):
    if not streamed:
        return api.create(model="any", **request)
    with api.stream(model="any", **request) as stream:
        return getattr(stream, final)()


@both_ways
def test_chat_completions_make_a_tool_round_trip(gpt, streamed):
    def complete(messages):
        tools = [{"type": "function", "function": WEATHER}]
        return ask(
            gpt.chat.completions, streamed, "get_final_completion", messages=messages, tools=tools
        ).choices[0]

    first = complete(QUESTION)
    calls = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and len({call.id for call in calls}) == 2
    assert [json.loads(call.function.arguments) for call in calls] == CITIES
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": s}
        for c, s in zip(calls, SKIES, strict=True)
    ]
    assert reports_the_weather(complete([*QUESTION, first.message, *results]).message.content)


@both_ways
def test_responses_make_a_tool_round_trip(gpt, streamed):
    def respond(items):
        tools = [{"type": "function", **WEATHER}, {"type": "web_search"}]
        return ask(
            gpt.responses,
            streamed,
            "get_final_response",
            input=items,
            tools=tools,
            reasoning={"effort": "low"},
            store=False,
        )

    thought, *calls = respond(QUESTION).output
    assert thought.type == "reasoning" and [json.loads(call.arguments) for call in calls] == CITIES
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": s}
        for c, s in zip(calls, SKIES, strict=True)
    ]
    second = respond([*QUESTION, thought, *calls, *results])
    assert reports_the_weather(second.output_text) and second.status == "completed"
    assert second.usage.input_tokens_details.cached_tokens > 0


@both_ways
def test_messages_make_a_tool_round_trip(claude, streamed):
    def send(messages):
        tools = [{"name": "get_weather", "input_schema": WEATHER["parameters"]}]
        return ask(
            claude.messages,
            streamed,
            "get_final_message",
            messages=messages,
            tools=tools,
            max_tokens=200,
            thinking={"type": "adaptive"},
        )

    first = send(QUESTION)
    thought, *calls = first.content
    assert (first.stop_reason, thought.type, [call.input for call in calls]) == (
        "tool_use",
        "thinking",
        CITIES,
    )
    results = [
        {"type": "tool_result", "tool_use_id": c.id, "content": s}
        for c, s in zip(calls, SKIES, strict=True)
    ]
    second = send(
        [
            *QUESTION,
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": results},
        ]
    )
    assert reports_the_weather(second.content[-1].text) and second.stop_reason == "end_turn"


def test_formats_are_enforced(gpt, claude):
    asked = [{"role": "user", "content": "Name a city in JSON."}]
    assert {
        gpt.chat.completions.parse(model="m", messages=asked, response_format=City)
        .choices[0]
        .message.parsed.name,
        gpt.responses.parse(model="m", input=asked, text_format=City).output_parsed.name,
        claude.messages.parse(
            model="m", messages=asked, max_tokens=99, output_format=City
        ).parsed_output.name,
    } == {"Paris"}


def test_a_stream_carries_reasoning_logprobs_split_characters_and_usage(gpt, demo):
    asked = [{"role": "user", "content": "Say bonsai in Japanese."}]
    extras = {"logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    *chunks, last = gpt.chat.completions.create(
        model="m", messages=asked, stream=True, extra_body=thinking, **extras
    )
    choices, expected = (
        [chunk.choices[0] for chunk in chunks],
        demo.generate(asked, think=True, temperature=0),
    )
    assert (
        "".join(choice.delta.content or "" for choice in choices)
        == expected.text
        == "In Japanese it is 盆栽 🌳"
    )
    assert (
        "".join(getattr(choice.delta, "reasoning_content", "") for choice in choices)
        == expected.reasoning
    )
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert bytes(b for entry in entries for b in entry.bytes).decode() == demo.tokenizer.decode(
        expected.token_ids
    )
    assert (last.choices, last.usage.completion_tokens) == ([], expected.generated_tokens)


def test_completions_take_lists_seeds_biases_and_stops(gpt, demo):
    def texts(**request):
        return [
            choice.text
            for choice in gpt.completions.create(model="m", max_tokens=8, **request).choices
        ]

    wild = {"temperature": 50, "top_p": 1, "extra_body": {"ignore_eos": True}}
    seeded = texts(prompt=["a", "b"], n=2, seed=1, **wild)
    assert seeded == texts(prompt=["a", "b"], n=2, seed=1, **wild) and len(set(seeded)) == 4
    (x,) = demo.tokenizer.encode("x")
    assert texts(prompt=[[1, 2]], logit_bias={str(x): 100}) == ["x" * 8]
    assert texts(prompt="a", logit_bias={str(x): 100}, stop="xxx") == [""]


def test_stop_reasons_and_token_counts(claude, gpt, server):
    stopped = claude.messages.create(model="m", messages=SUM, max_tokens=50, stop_sequences=["="])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "2 + 3 ",
        "stop_sequence",
        "=",
    )
    counted = claude.messages.count_tokens(model="m", messages=SUM).input_tokens
    assert counted == stopped.usage.input_tokens + stopped.usage.cache_read_input_tokens
    assert gpt.responses.create(model="m", input=SUM, max_output_tokens=2).status == "incomplete"
    assert [model.id for model in gpt.models.list()] == ["demo"]
    tokens = server.ask("/tokenize", {"content": "Héllo"}, x_api_key="sesame")[1]["tokens"]
    assert server.ask("/detokenize", {"tokens": tokens}, x_api_key="sesame")[1] == {
        "content": "Héllo"
    }


def test_claude_code_s_changing_header_and_late_system_message_keep_the_cache(claude, demo):
    def send(turn, messages):
        texts = [f"x-anthropic-billing-header: cch={turn}", "You are an agent. " * 30]
        system = [{"type": "text", "text": text} for text in texts]
        return claude.messages.create(
            model="m", system=system, messages=messages, max_tokens=9
        ).usage

    first = send(1, SUM)
    second = send(
        2,
        [
            *SUM,
            {"role": "assistant", "content": "5"},
            *SUM,
            {"role": "system", "content": "Hurry."},
        ],
    )
    shared = (
        first.input_tokens
        + first.cache_read_input_tokens
        - len(demo.tokenizer.encode("<think>\n\n</think>\n\n"))
    )
    assert second.cache_read_input_tokens == shared


def test_a_wrong_key_is_refused_in_each_dialect(gpt, claude):
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="sésame".encode().hex()).messages.create(
            model="m", messages=SUM, max_tokens=1
        )
