"""Ollama's API, through Ollama's own Python client, and byte for byte."""

import json
import os
import re
import time

import numpy as np
import ollama
import pytest

from bonsai_mlx.engine.options import Options
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.dispatch import generations
from bonsai_mlx.protocols.ollama import OllamaChat, OllamaGenerate
from tests.checkpoints import ROOT
from tests.helpers import WEATHER, engine_of, reports_the_weather
from tests.hub.mock import REPO, Hub
from tests.image_files import red_circle
from tests.isolation import only_loopback
from tests.server.ollama_shapes import SHAPES, assert_shape
from tests.serving import Server
from tests.towers import SEEING

KEY = {"authorization": "Bearer sesame"}
SUM = [{"role": "user", "content": "What is 2 + 3?"}]
TOOLS = [{"type": "function", "function": WEATHER}]
WEATHER_IN_TWO = [{"role": "user", "content": "What is the weather in Paris and Tokyo?"}]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server():
    flags = ["--api-key", "sesame", "--temp", 0, "--context", 512, "--threads", 1]
    with only_loopback(), Server("demo", SEEING, *flags, model=None) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return ollama.Client(server.url, headers=KEY, trust_env=False)


def chat(client, stream, **request):
    """Return the reply as one message, and its last part."""
    answer = client.chat(stream=stream, **{"model": "demo"} | request)
    parts = list(answer) if stream else [answer]
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    messages = [part.message for part in parts]
    return ollama.Message(
        role="assistant",
        content="".join(message.content for message in messages),
        thinking="".join(message.thinking or "" for message in messages),
        tool_calls=[call for message in messages for call in message.tool_calls or ()],
    ), parts[-1]


def lines(server, route, body=None):
    status, answer, _ = server.ask(f"/api/{route}", body, **KEY)
    assert status == 200, answer
    return [answer] if isinstance(answer, dict) else list(map(json.loads, answer.splitlines()))


def test_list_and_show_describe_models_that_are_not_loaded(client):
    assert [model.model for model in client.list().models] == ["demo:latest", "toy_vision:latest"]
    shown = client.show("toy_vision:latest")
    assert shown.capabilities == ["completion", "tools", "thinking", "vision"]
    assert shown.modelinfo["general.architecture"] == shown.details.family == "qwen35"
    assert shown.modelinfo["qwen35.context_length"] == 512
    assert "vision" not in client.show("demo").capabilities
    assert ".Suffix" not in shown.template


@both_ways
def test_a_chat_thinks_and_counts_as_python_does(client, demo, stream):
    expected = demo.generate(SUM, think=True, temperature=0)
    message, last = chat(client, stream, messages=SUM, think=True, model="demo:latest")
    assert (message.content, message.thinking) == (expected.text, expected.reasoning)
    assert (last.model, last.done_reason) == ("demo:latest", "stop")
    assert last.prompt_eval_count == expected.prompt_tokens
    assert last.eval_count == expected.generated_tokens
    assert last.total_duration > last.load_duration + last.eval_duration


@both_ways
def test_tools_make_a_round_trip(client, stream):
    message, last = chat(client, stream, messages=WEATHER_IN_TWO, tools=TOOLS)
    arguments = [call.function.arguments for call in message.tool_calls]
    assert arguments == [{"city": "Paris"}, {"city": "Tokyo"}] and last.done_reason == "stop"
    results = [
        {"role": "tool", "tool_name": "get_weather", "content": s} for s in ("sunny", "rainy")
    ]
    history = [*WEATHER_IN_TWO, message, *results]
    assert reports_the_weather(chat(client, stream, messages=history, tools=TOOLS)[0].content)


def test_an_image_is_seen_in_chat_and_in_generate(client):
    shown = {"role": "user", "content": "What is this?", "images": [red_circle()]}
    assert "red circle" in client.chat("toy_vision", [shown], think=False).message.content
    answer = client.generate("toy_vision", "What is this?", images=[red_circle()], think=False)
    assert "red circle" in answer.response


def test_a_format_holds_the_reply_to_its_schema(client):
    schema = {"properties": {"tree": {"enum": ["oak"]}}, "required": ["tree"], "type": "object"}
    answer = client.chat("demo", SUM, format=schema | {"additionalProperties": False}, think=False)
    assert json.loads(answer.message.content) == {"tree": "oak"}
    answer = client.chat("demo", SUM, format="json", think=False, options={"num_predict": 3})
    assert answer.message.content.startswith("{") and answer.done_reason == "length"


def test_options_reach_the_sampler(client, demo):
    same = {"temperature": 3, "top_k": 9, "seed": 7, "stop": ["zz"]}
    expected = demo.generate("Hi", **same, max_tokens=12, repetition_penalty=1.5, system="Be odd.")
    options = same | {"num_predict": 12, "repeat_penalty": 1.5, "num_ctx": 9, "vocab_only": False}
    answer = client.generate("demo", "Hi", system="Be odd.", options=options)
    assert (answer.response, answer.thinking) == (expected.text, expected.reasoning)


def test_embeddings_are_python_s_and_a_long_text_loses_its_end(client, demo):
    answer = client.embed("demo", ["oak", "elm"], dimensions=16)
    assert np.array_equal(answer.embeddings, demo.embed(["oak", "elm"], dimensions=16))
    assert np.array_equal(client.embeddings("demo", "oak").embedding, demo.embed(["oak"])[0])
    long = "An oak and an elm. " * 20_000
    first = demo.tokenizer.encode(long[:9000])[:512]
    assert np.array_equal(client.embed("demo", long).embeddings, demo.embed([first]))
    with pytest.raises(ollama.ResponseError, match="more tokens than the context"):
        client.embed("demo", long, truncate=False)


def test_an_empty_request_loads_or_unloads(client):
    def expiry():
        return {model.model: model.expires_at.timestamp() for model in client.ps().models}

    assert client.generate("demo", keep_alive=0).done_reason == "unload"
    assert "demo:latest" not in expiry()
    assert client.chat("demo", keep_alive="2h").done_reason == "load"
    assert abs(expiry()["demo:latest"] - time.time() - 7200) < 600
    assert client.embed("demo", [], keep_alive=-1).embeddings == []
    assert expiry()["demo:latest"] > time.time() + 1e9
    assert client.chat("demo", keep_alive="0s").done_reason == "unload"
    assert "demo:latest" not in expiry()


SCORED = {"logprobs": True, "top_logprobs": 2, "think": True}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat", {"messages": WEATHER_IN_TWO, "tools": TOOLS, **SCORED}),
        ("chat", {"messages": WEATHER_IN_TWO, "tools": TOOLS, "stream": False, **SCORED}),
        ("chat", {}),
        ("generate", {"prompt": "Hi", **SCORED}),
        ("generate", {"prompt": "Hi", "stream": False, **SCORED}),
        ("generate", {}),
        ("embed", {"input": "oak"}),
        ("embeddings", {"prompt": "oak"}),
        ("show", {}),
        ("tags", None),
        ("ps", None),
        ("version", None),
    ],
)
def test_responses_have_ollama_s_fields_and_no_others(server, route, body):
    for part in lines(server, route, None if body is None else body | {"model": "demo"}):
        assert_shape(part, SHAPES[route])


def test_a_reply_streams_by_default_and_numbers_its_calls(server):
    body = {"model": "demo", "messages": WEATHER_IN_TWO, "tools": TOOLS}
    assert server.ask("/api/chat", body, **KEY)[2]["content-type"] == "application/x-ndjson"
    calls = [c for p in lines(server, "chat", body) for c in p["message"].get("tool_calls", ())]
    assert [call["function"]["index"] for call in calls] == [0, 1]
    assert re.fullmatch(r"\d+\.\d+\.\d+", lines(server, "version")[0]["version"])


@pytest.mark.parametrize(
    ("route", "body", "status", "reason"),
    [
        ("chat", {"model": "absent", "messages": SUM}, 404, "no model 'absent'"),
        ("chat", {"messages": "Hi"}, 400, "messages as an array"),
        ("chat", {"messages": SUM, "format": "yaml"}, 400, "format must be"),
        ("chat", {"messages": SUM, "keep_alive": "soon"}, 400, "keep_alive must be"),
        ("chat", {"messages": SUM, "options": {"top_p": 2}}, 400, "top_p"),
        ("generate", {"prompt": "a", "suffix": "b"}, 400, "no FIM tokens"),
        ("generate", {"prompt": "a", "raw": True, "system": "b"}, 400, "cannot go with"),
        ("generate", {"prompt": "a", "context": [-1]}, 400, "not a token id"),
        ("generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "template"),
        ("embed", {"input": [[1, 2]]}, 400, "input must be"),
        ("show", {"model": str(SEEING)}, 404, "no model"),
        ("pull", {"model": "ternary-1.7b"}, 403, "serve --all"),
        ("create", {}, 404, "no such route"),
    ],
)
def test_an_error_is_a_status_and_a_string(server, route, body, status, reason):
    answered, answer, _ = server.ask(f"/api/{route}", {"model": "demo"} | body, **KEY)
    assert (answered, list(answer)) == (status, ["error"]) and reason in answer["error"]


def test_the_key_and_the_origin_check_cover_the_new_routes(server):
    ollama_routes = [f"/api/{route}" for route in (*SHAPES, "delete")]
    for path in [*ollama_routes, "/completion", "/infill", "/props"]:
        assert server.ask(path, {})[0] == 401
        assert server.ask(path, {}, origin="http://example.com", **KEY)[0] == 403


def test_llama_server_s_routes_choose_a_model_and_give_timings(server):
    props = server.ask("/props?model=toy_vision", **KEY)[1]
    assert props["modalities"]["vision"] and props["default_generation_settings"]["n_ctx"] == 512
    body = {"model": "demo", "max_tokens": 3, "ignore_eos": True}
    for path, prompt in [
        ("/completion", {"prompt": "A"}),
        ("/chat/completions", {"messages": SUM}),
    ]:
        assert server.ask(path, body | prompt, **KEY)[1]["timings"]["predicted_n"] == 3
        assert server.events(path, body | prompt, **KEY)[-1]["timings"]["predicted_n"] == 3
    code = {"input_prefix": "a", "input_suffix": "b"}
    assert server.ask("/infill", body | code, **KEY)[1]["error"]["code"] == 400


def prompt_of(demo, protocol, **body):
    request = protocol(Body(body), "demo", demo.tokenizer)
    return demo.tokenizer.decode(generations(request, engine_of(demo), Options())[0].tokens)


def test_results_are_paired_with_calls_by_the_tool_s_name(demo):
    calls = [{"function": {"name": name, "arguments": {}}} for name in "aba"]
    results = [
        {"role": "tool", "tool_name": text[0], "content": text} for text in ("b1", "a1", "a2")
    ]
    history = [*SUM, {"role": "assistant", "tool_calls": calls}, *results]
    assert re.findall(r"[ab]\d", prompt_of(demo, OllamaChat, messages=history)) == [
        "a1",
        "b1",
        "a2",
    ]


def test_a_final_assistant_message_is_continued(demo):
    history = [*SUM, {"role": "assistant", "content": "It is"}]
    assert prompt_of(demo, OllamaChat, messages=history).endswith("It is")


def test_a_long_chat_loses_its_oldest_turns_unless_truncate_is_false(client, server):
    old = [{"role": "user", "content": "Hi! " * 600}, {"role": "assistant", "content": "Hello."}]
    assert "5" in client.chat("demo", [*old, *SUM]).message.content
    body = {"model": "demo", "messages": [*old, *SUM], "truncate": False}
    assert server.ask("/api/chat", body, **KEY)[0] == 400


def test_context_carries_a_conversation_on(client, demo):
    first = client.generate("demo", "Hi", think=False)
    ending = f"{first.response}<|im_end|>\n"
    assert prompt_of(demo, OllamaGenerate, prompt="Again", context=first.context) == (
        demo.render("Hi", think=False) + ending + demo.render("Again")
    )


def test_a_stream_s_keep_alive_and_error_are_lines_of_json(demo):
    request = OllamaChat(Body({"messages": SUM}), "demo", demo.tokenizer)
    assert_shape(json.loads(request.keep_alive_event()), SHAPES["chat"])
    assert request.error_event(504, "Late.") == '{"error": "Late."}\n'


@pytest.mark.slow
def test_pull_and_delete_take_only_short_names(tmp_path):
    with only_loopback():
        hub = Hub(tmp_path)
        variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
        with Server("--all", env=variables | hub.variables) as server:
            client = ollama.Client(server.url, trust_env=False)
            for action in (client.pull, client.delete):
                for name in (REPO, "demo", str(SEEING)):
                    with pytest.raises(ollama.ResponseError, match="not a short name"):
                        action(name)
            assert hub.requests == 0
            with pytest.raises(ollama.ResponseError):  # The stand-in lacks this model.
                list(client.pull("ternary-4b", stream=True))

            progress = lines(server, "pull", {"model": "ternary-1.7b:latest"})
            assert_shape(progress, [SHAPES["pull"]])
            assert progress[-2]["completed"] == progress[-2]["total"]
            assert progress[-1]["status"] == client.pull("ternary-1.7b").status == "success"
            assert "5" in client.chat("ternary-1.7b", SUM, options={"top_k": 1}).message.content

            assert client.delete("ternary-1.7b").status == "success"
            assert [model.model for model in client.list().models] == ["demo:latest"]
            assert not client.ps().models and not hub.held()
        hub.stop()
