"""A server on random weights, whose replies show any change in their input or their arithmetic."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing

import pytest

from bonsai_mlx import Piece, ToolCall
from bonsai_mlx.engine.options import Options
from bonsai_mlx.protocols.anthropic import Messages
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.openai import ChatCompletion
from bonsai_mlx.protocols.responses import Responses
from bonsai_mlx.server.metrics import Metrics
from bonsai_mlx.server.worker import EngineWorker, RequestLimit
from tests import checkpoints
from tests.helpers import load_engine, token_ids
from tests.serving import Server, eventually

CHAT, TEXT, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
HI = {"role": "user", "content": "Hi"}
FLAGS = ("--backend", "cpu", "--context", 256, "--temp", 0, "-n", 20)


@pytest.fixture(scope="module")
def server(folder):
    with Server(*FLAGS, "--threads", 1, "--cache-memory", 2, model=folder()) as running:
        yield running


def choice(server, **body):
    status, answer, _ = server.ask(CHAT, {"messages": [HI], **body})
    assert status == 200, answer
    return answer["choices"][0]


def test_a_seed_repeats_a_reply_whatever_runs_alongside(server):
    def text(seed):
        return choice(server, seed=seed, temperature=1, ignore_eos=True)["message"]["content"]

    seeds = (1, 2, 1, 0, 0, None, None)
    texts = list(map(text, seeds))
    assert texts[0] == texts[2] and texts[3] == texts[4] and len(set(texts)) == 5
    with ThreadPoolExecutor(len(seeds)) as threads:
        assert list(threads.map(text, seeds))[:5] == texts[:5]


def test_neither_the_cache_nor_the_thread_count_changes_a_logprob(server, folder):
    body = {"prompt": token_ids(150), "max_tokens": 100, "logprobs": 2, "ignore_eos": True}
    answers = [server.ask(TEXT, body)[1] for _ in range(3)]
    with Server(*FLAGS, "--threads", 3, model=folder()) as fresh:
        answers.append(fresh.ask(TEXT, body)[1])
    cached = [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]
    assert cached == [0, 149, 149, 0]
    assert all(answer["choices"] == answers[0]["choices"] for answer in answers)


def test_conversations_that_share_a_system_message_stay_apart(server):
    system = {"role": "system", "content": "Be brief. " * 10}
    conversations = [[system, {"role": "user", "content": f"Number {n}"}] for n in range(16)]

    def reply(messages):
        return json.dumps(choice(server, messages=messages, logprobs=True, ignore_eos=True))

    solo = list(map(reply, conversations))
    assert len(set(solo)) == 16
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(reply, conversations)) == solo
        left = {"messages": [system, HI], "n": 16, "max_tokens": 200, "ignore_eos": True}
        with closing(server.send(CHAT, left | {"stream": True})) as connection:
            next(line for line in connection.getresponse() if b'{"content"' in line)
        assert list(threads.map(reply, conversations)) == solo


@pytest.mark.parametrize("think", [False, True])
def test_a_schema_binds_the_content_and_not_the_reasoning(server, think):
    thought = map(checkpoints.tokenizer().token_to_id, ("<think>", "x", "</think>"))
    schema = {
        "type": "object",
        "properties": {"sky": {"enum": ["blue"]}},
        "required": ["sky"],
        "additionalProperties": False,
    }
    found = choice(
        server,
        response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
        chat_template_kwargs={"enable_thinking": think},
        logit_bias=dict(zip(thought, (90, 60, 30), strict=True)),
        presence_penalty=100,  # So each biased token comes once, in turn, where it may.
        max_tokens=100,
    )
    assert found["finish_reason"] == "stop"
    assert found["message"].get("reasoning_content") == ("x" if think else None)
    assert json.loads(found["message"]["content"]) == {"sky": "blue"}


def test_what_cannot_be_enforced_or_rendered_gets_400(server):
    form = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}
    for word, body in {
        "uniqueItems": {"messages": [HI], "response_format": form},
        "has an image": {"messages": [HI | {"content": [{"type": "image_url"}]}]},
        "wizard": {"messages": [HI | {"role": "wizard"}]},
    }.items():
        status, answer, _ = server.ask(CHAT, body | {"stream": True})
        assert status == 400 and word in answer["error"]["message"]


def test_every_form_of_a_message_counts_the_same(server):
    def count(*messages):
        return server.ask(CHAT, {"messages": messages})[1]["usage"]["prompt_tokens"]

    system, parts = {"role": "system", "content": "Go."}, [{"type": "text", "text": "Go."}]
    forms = [system, system | {"role": "developer"}, system | {"content": parts}]
    (tokens,) = {count(form, HI) for form in forms}
    assert tokens > count(HI)

    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    result = {"role": "tool", "content": "x"}
    assert count(HI, called, result) == count(HI, called | {"content": None}, result)


def test_the_context_is_never_overrun_in_silence(server):
    answer = server.ask(TEXT, {"prompt": token_ids(255, 1), "ignore_eos": True})[1]
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == (
        "length",
        256,
    )
    for length in (256, 1000):
        status, answer, _ = server.ask(TEXT, {"prompt": token_ids(length), "stream": True})
        assert status == 400
        assert f"{length:,} tokens, but the context holds 256" in answer["error"]["message"]


def test_a_full_context_is_told_in_anthropic_s_words(server):
    answer = server.ask(MESSAGES, {"messages": [HI], "max_tokens": 999, "ignore_eos": True})[1]
    assert answer["stop_reason"] == "model_context_window_exceeded"
    status, answer, _ = server.ask(MESSAGES, {"messages": [HI] * 99, "max_tokens": 1})
    assert status == 400 and answer["error"]["message"].startswith("prompt is too long")


def test_a_stream_that_fails_by_the_caller_s_fault_does_not_invite_a_retry():
    request = Responses(Body({"input": "Hi"}), "m", tokenizer=None)
    assert '"code": "invalid_prompt"' in request.error_event(400, "The schema cannot be enforced.")


@pytest.mark.parametrize("protocol", [ChatCompletion, Responses, Messages])
def test_a_call_s_arguments_keep_their_letters_even_if_its_tool_was_not_offered(demo, protocol):
    body = Body({"input": "Hi"} if protocol is Responses else {"messages": [HI]})
    piece = Piece(tool_calls=[ToolCall("greet", {"name": "Zoë"})])
    events = "".join(protocol(body, "m", demo.tokenizer).piece_events(0, piece))
    assert json.dumps('{"name": "Zoë"}') in events and '"name": "greet"' in events


def test_redacted_thinking_does_not_erase_the_thinking_before_it():
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking", "data": "x"}]
    body = Body({"messages": [HI, {"role": "assistant", "content": blocks}, HI]})
    assert Messages(body, "m", tokenizer=None).prompts[0][1]["reasoning_content"] == "Hm."


def test_memory_levels_off_over_many_distinct_prompts(server):
    def resident_after(seeds):
        for seed in seeds:
            assert server.ask(TEXT, {"prompt": token_ids(66, seed), "max_tokens": 1})[0] == 200
        eventually(lambda: not server.metric("bonsai_kv_used_bytes"))
        assert 1e6 < server.metric("bonsai_kv_cached_bytes") <= 2e6
        return server.resident()

    early = resident_after(range(100, 140))
    assert resident_after(range(140, 300)) - early < 10e6  # Kept, their pages would take 21 MB.


def test_the_step_after_a_client_leaves_goes_to_the_next_request(folder):
    engine = load_engine(folder(), backend="cpu")
    worker = EngineWorker("a", RequestLimit(2), Metrics(by_model=False).of_model("a"))
    worker._model = engine  # With no thread, so that the test takes the steps.
    left, short = (
        engine.generation(token_ids(n, n), Options.parse({"max_tokens": 1})) for n in (900, 5)
    )

    async def one_step(generation):
        async with aclosing(worker.pieces([generation], timeout=0)) as batches:
            assert await anext(batches) == []
            engine.core.step()
            return await anext(batches)

    assert asyncio.run(one_step(left)) == []
    reached = left.computed
    ((_, piece),) = asyncio.run(one_step(short))
    assert piece.reply and 0 < reached < 900 and left.computed <= reached
    assert not engine.core.requests and engine.core.pool.held_bytes == 0
