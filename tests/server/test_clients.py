"""The official clients, against a real server on the demo model."""

import json
from dataclasses import replace

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from bonsai_mlx.protocols.anthropic import Messages
from bonsai_mlx.protocols.body import Body
from tests.helpers import WEATHER, reports_the_weather
from tests.serving import Server

QUESTION = [{"role": "user", "content": "What is the weather in Paris and Tokyo?"}]
CITIES, SKIES = [{"city": "Paris"}, {"city": "Tokyo"}], ["sunny", "rainy"]
SUM = [{"role": "user", "content": "What is 2 + 3?"}]
KEY = {"x_api_key": "sesame"}
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
FLAT, NESTED = {"type": "function", **WEATHER}, {"type": "function", "function": WEATHER}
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
        tools = [NESTED, {"type": "custom", "custom": {"name": "patch"}}]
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
        tools = [FLAT, {"type": "web_search"}]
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


def kind_of(event):
    match event.to_dict():
        case {"choices": [{"finish_reason": str(reason)}]}:
            return f"finish:{reason}"
        case {"choices": [{"delta": delta}]}:
            return next((key for key, value in delta.items() if value), "logprobs")
        case {"content_block": {"type": kind}} | {"delta": {"type": kind}} | {"type": kind}:
            return kind.removeprefix("response.")


@pytest.mark.parametrize(
    ("path", "body", "whole", "streamed", "kinds"),
    [
        (
            CHAT,
            {"tools": [NESTED], "reasoning_effort": "max", "logprobs": True},
            ChatCompletion,
            ChatCompletionChunk,
            "role reasoning_content content tool_calls finish:tool_calls finish:stop",
        ),
        (
            RESPONSES,
            {"tools": [FLAT], "reasoning": {"effort": "max"}},
            Response,
            ResponseStreamEvent,
            """created in_progress output_item.added output_item.done content_part.added
            content_part.done reasoning_text.delta reasoning_text.done output_text.delta
            output_text.done function_call_arguments.delta function_call_arguments.done
            completed""",
        ),
        (
            MESSAGES,
            {"tools": [{"name": "get_weather"}], "thinking": {"type": "between_tools"}},
            Message,
            RawMessageStreamEvent,
            """message_start thinking text tool_use thinking_delta text_delta input_json_delta
            content_block_stop message_delta message_stop""",
        ),
    ],
    ids=["chat", "responses", "messages"],
)
def test_every_answer_and_event_fits_the_sdk_s_own_type(server, path, body, whole, streamed, kinds):
    """The SDKs do not check what they receive, but stricter clients do."""
    event_type, seen = pydantic.TypeAdapter(streamed), []
    for messages in (QUESTION, SUM):
        asked = body | {"input" if path == RESPONSES else "messages": messages}
        whole.model_validate(server.ask(path, asked, **KEY)[1])
        events = [event_type.validate_python(event) for event in server.events(path, asked, **KEY)]
        seen += map(kind_of, events)
        assert kind_of(events[-1]) in (
            "finish:tool_calls",
            "finish:stop",
            "completed",
            "message_stop",
        )
    assert set(seen) - {"logprobs"} == set(kinds.split())


def test_both_sdks_can_read_the_list_of_models(gpt, claude):
    assert [Model.model_validate(model.to_dict()).id for model in gpt.models.list()] == ["demo"]
    (model,) = claude.models.list()
    assert ModelInfo.model_validate(model.to_dict()).max_input_tokens == 4096


def test_streamed_calls_have_their_own_indexes(server):
    chunks = server.events(CHAT, {"messages": QUESTION, "tools": [NESTED]}, **KEY)
    calls = [
        call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])
    ]
    assert [call["index"] for call in calls] == [0, 1]


def test_a_stop_sequence_is_named_only_when_it_is_the_reason(demo):
    reply = replace(demo.generate(QUESTION, tools=[WEATHER], temperature=0), stop="END")
    message = Messages(Body({"messages": QUESTION}), "m", tokenizer=None).response([reply])
    assert (message["stop_reason"], message["stop_sequence"]) == ("tool_use", None)


def test_allowed_tools_narrow_the_choice(gpt):
    def called(name):
        tools = [{"type": "function", "name": name} for name in ("f", "g")]
        allowed = {"mode": "required", "tools": [{"type": "function", "name": name}]}
        common = {"model": "m", "tools": tools, "parallel_tool_calls": False}
        chat = gpt.chat.completions.create(
            messages=SUM, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}, **common
        )
        response = gpt.responses.create(
            input=SUM, tool_choice={"type": "allowed_tools", **allowed}, **common
        )
        return chat.choices[0].message.tool_calls[0].function.name + response.output[0].name

    assert (called("f"), called("g")) == ("ff", "gg")


@pytest.mark.parametrize(
    ("namespace", "seen"), [("mcp__sky", "mcp__sky__look"), ("functions", "look")]
)
def test_codex_s_namespaced_tools_are_offered_and_called_by_namespace(server, namespace, seen):
    def respond(tool, *later):
        body = {
            "instructions": "You are an agent.",
            "input": [
                {"type": "message", "role": "developer", "content": "Be safe."},
                *SUM,
                *later,
            ],
            "tools": [tool, {"type": "web_search", "external_web_access": False}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "reasoning": None,
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "thread",
            "prompt_cache_options": {"mode": "implicit"},
            "client_metadata": {"origin": "test"},
        }
        return server.events(RESPONSES, body, **KEY)[-1]["response"]

    look = {"type": "function", "name": "look", "strict": False}
    grouped = {"type": "namespace", "name": namespace, "tools": [look, {"type": "custom"}]}
    (call,) = respond(grouped)["output"]
    assert (call["namespace"], call["name"]) == (namespace, "look")

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "5"}
    respond(grouped, call, result)
    usage = respond(look | {"name": seen}, call | {"name": seen, "namespace": None}, result)[
        "usage"
    ]
    assert usage["input_tokens_details"]["cached_tokens"] == usage["input_tokens"] - 1


def test_the_fields_that_claude_code_adds_are_accepted(server):
    body = {
        "messages": [*SUM, {"role": "system", "content": [], "output_config": {"effort": "low"}}],
        "max_tokens": 32000,
        "metadata": {"user_id": "someone"},
        "context_management": {"edits": []},
        "output_config": {"effort": "high", "task_budget": {"type": "tokens", "total": 50000}},
        "safeguards": [{"type": "dangerous_tool_use"}],
        "diagnostics": {"previous_message_id": None},
    }
    assert server.ask(f"{MESSAGES}?beta=true", body, **KEY)[1]["stop_reason"] == "end_turn"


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
    assert all(chunk.to_dict()["usage"] is None for chunk in chunks)
    assert (last.choices, last.usage.completion_tokens) == ([], expected.generated_tokens)


@both_ways
def test_text_that_was_held_back_ends_rightly(gpt, demo, streamed):
    def complete(question, **options):
        messages = [{"role": "user", "content": question}]
        answer = gpt.chat.completions.create(
            model="m", messages=messages, stream=streamed, **options
        )
        choices = [part.choices[0] for part in (answer if streamed else [answer])]
        texts = [(choice.delta if streamed else choice.message).content for choice in choices]
        return "".join(filter(None, texts)), choices[-1].finish_reason

    japanese, sky = "Say bonsai in Japanese.", "Why is the sky blue?"
    length = len(demo.generate(japanese, temperature=0).token_ids)
    assert complete(japanese, max_tokens=length - 1) == ("In Japanese it is 盆栽 \ufffd", "length")

    pieces = [piece.text for piece in demo.stream(sky, temperature=0)]
    whole, at = (
        "".join(pieces),
        next(n for n in range(len(pieces)) if min(map(len, pieces[n : n + 2])) > 2),
    )
    across = pieces[at][1:] + pieces[at + 1][:-1]
    assert complete(sky, stop=across) == ("".join(pieces[:at]) + pieces[at][0], "stop")
    assert complete(sky, stop=whole[-4:] + "!") == (whole, "stop")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The SDK's, of this whole route.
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
    forced = gpt.completions.create(
        model="m", prompt="a", logit_bias={str(x): 100}, logprobs=1, max_tokens=1
    )
    (top,) = forced.choices[0].logprobs.top_logprobs
    assert len(top) == 2 and "x" in top


def test_stop_reasons_and_token_counts(claude, gpt, server):
    stopped = claude.messages.create(model="m", messages=SUM, max_tokens=50, stop_sequences=["="])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "2 + 3 ",
        "stop_sequence",
        "=",
    )
    counted = claude.messages.count_tokens(model="m", messages=SUM).input_tokens
    assert counted == stopped.usage.input_tokens + stopped.usage.cache_read_input_tokens
    beyond = [{"role": "user", "content": "7" * 500_000}]  # Each digit is a token.
    assert 0 < claude.messages.count_tokens(model="m", messages=beyond).input_tokens - 500_000 < 20
    cut = gpt.responses.create(model="m", input=SUM, max_output_tokens=2)
    assert cut.status == cut.output[0].status == "incomplete"
    assert claude.messages.create(model="m", messages=SUM, max_tokens=2).stop_reason == "max_tokens"
    both = gpt.chat.completions.create(
        model="m", messages=SUM, max_tokens=1, max_completion_tokens=2
    )
    assert both.usage.completion_tokens == 2
    tokens = server.ask("/tokenize", {"content": "Héllo"}, **KEY)[1]["tokens"]
    text = server.ask("/detokenize", {"tokens": tokens}, **KEY)[1]
    assert text == {"content": "Héllo", "prompt": "Héllo"}  # llama-server's key, and vLLM's.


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


def test_a_wrong_key_is_refused_in_each_protocol(gpt, claude):
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="sésame".encode().hex()).messages.create(
            model="m", messages=SUM, max_tokens=1
        )
