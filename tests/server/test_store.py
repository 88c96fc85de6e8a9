"""Responses that later requests refer to."""

import json
import random
import re

import openai
import pytest
from openai.types.responses import Response

from bonsai_mlx import InputError
from bonsai_mlx.protocols.store import NotStoredError, ResponseStore
from tests.helpers import WEATHER
from tests.serving import Server, eventually

RESPONSES = "/v1/responses"
FIRST, SECOND = ({"role": "user", "content": f"What is {n} + 3?"} for n in (2, 4))


@pytest.fixture(scope="module")
def server():
    with Server("--temp", 0) as running:
        yield running


@pytest.fixture(scope="module")
def gpt(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0).responses


def create(gpt, streamed=False, **fields):
    if streamed:
        return list(gpt.create(model="m", stream=True, **fields))[-1].response
    return gpt.create(model="m", **fields)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reference_gives_the_prompt_that_resending_gives(gpt, streamed):
    thinking = {"reasoning": {"effort": "low"}}
    first = create(gpt, streamed, input=[FIRST], instructions="Be brief.", **thinking)
    assert [item.type for item in first.output] == ["reasoning", "message"]
    resent = create(gpt, input=[FIRST, *first.output, SECOND], store=False)
    typed = [{"type": "item_reference", "id": item.id} for item in first.output]
    for referring in (
        {"input": [SECOND], "previous_response_id": first.id},  # Instructions do not carry over.
        {"input": [FIRST, *typed, SECOND]},
        {"input": [FIRST, *({"id": item.id} for item in first.output), SECOND]},
    ):
        second = create(gpt, streamed, **referring)
        assert second.output_text == resent.output_text == "4 + 3 = 7."
        assert second.usage.input_tokens == resent.usage.input_tokens
        assert second.usage.input_tokens_details.cached_tokens == resent.usage.input_tokens - 1
        assert second.previous_response_id == referring.get("previous_response_id")


def test_the_vercel_ai_sdk_s_two_turns(server):
    def user(text):
        return {"role": "user", "content": [{"type": "input_text", "text": text}]}

    turns = [user("What is 2 + 3?")]
    events = server.events(RESPONSES, {"model": "bonsai", "input": turns})
    (added,) = [event["item"] for event in events if event["type"].endswith("output_item.added")]
    turns += [{"type": "item_reference", "id": added["id"]}, user("What is 4 + 3?")]
    *_, last = server.events(RESPONSES, {"model": "bonsai", "input": turns})
    assert last["response"]["output"][0]["content"][0]["text"] == "4 + 3 = 7."


def test_a_tool_s_result_follows_a_stored_call(gpt):
    tools = [{"type": "function", **WEATHER}]
    called = create(gpt, input="What is the weather in Oslo?", tools=tools)
    result = {"type": "function_call_output", "call_id": called.output[0].call_id}
    following = {"tools": tools, "previous_response_id": called.id}
    answer = create(gpt, input=[result | {"output": "snowy"}], **following)
    assert answer.output_text == "It is snowy in Oslo."


def test_a_response_is_read_back_and_deleted_and_those_after_it_live_on(server, gpt):
    first = create(gpt, input=[FIRST], metadata={"mine": "1"})
    second = create(gpt, input=[SECOND], previous_response_id=first.id)
    assert gpt.retrieve(first.id) == first and first.metadata == {"mine": "1"}
    Response.model_validate(server.ask(f"/responses/{first.id}")[1])
    third = create(gpt, input=[FIRST], previous_response_id=second.id)
    gpt.delete(first.id)
    assert create(gpt, input=[FIRST], previous_response_id=second.id).usage.total_tokens == (
        third.usage.total_tokens
    )
    for gone in (first, create(gpt, input=[FIRST], store=False)):
        item = {"type": "item_reference", "id": gone.output[0].id}
        for use in (gpt.retrieve, gpt.delete, lambda _, item=item: create(gpt, input=[item])):
            with pytest.raises(openai.NotFoundError, match="not found"):
                use(gone.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            create(gpt, input="Hi", previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"


def test_a_reply_that_was_stopped_can_still_be_referred_to(server, gpt):
    body = {"input": "Hi", "ignore_eos": True, "max_output_tokens": 4000, "stream": True}
    connection, seen = server.send(RESPONSES, body), ""
    stream = connection.getresponse()
    while "output_text.delta" not in seen:
        seen += stream.readline().decode()
    stream.close()
    connection.close()
    response, item = (re.search(rf"{prefix}_\w+", seen)[0] for prefix in ("resp", "msg"))
    eventually(lambda: server.ask(f"{RESPONSES}/{response}")[0] == 200)
    assert gpt.retrieve(response).status == "cancelled"
    turns = [{"role": "user", "content": "Hi"}, {"type": "item_reference", "id": item}, FIRST]
    assert create(gpt, input=turns, max_output_tokens=1).output


def turn(store, name, previous="", size=1000):
    answered = store.conversation(previous, [{"content": name * size}])
    store.add({"id": name, "output": [{"id": f"msg_{name}"}]}, answered)


def test_the_least_recently_used_makes_way():
    store = ResponseStore(7000)
    for name in "abc":
        turn(store, name)
    store.conversation("", [{"id": "msg_a"}])
    turn(store, "d")
    assert [json.loads(store.response(name))["id"] for name in "acd"] == list("acd")
    with pytest.raises(NotStoredError):
        store.response("b")


def test_a_long_conversation_is_kept_once():
    store = ResponseStore()
    for n in range(100):
        turn(store, f"{n:02}", f"{n - 1:02}" * bool(n), size=5000)
    assert len(store.conversation("99", [])) == 200
    assert 1e6 < store.size < 1.25e6


def test_the_store_keeps_within_its_size_and_gives_everything_back():
    rng, store, kept = random.Random(0), ResponseStore(50_000), []

    def is_there(name):
        try:
            return bool(store.response(name))
        except NotStoredError:
            return False

    for n in range(300):
        turn(store, f"r{n}", rng.choice(["", *kept]), rng.choice([1, 500, 20_000]))
        kept = list(filter(is_there, [*kept, f"r{n}"]))
        assert store.size <= 50_000
    turn(store, "last")
    for name in filter(is_there, [*kept, "last"]):
        store.delete(name)
    assert store.size == 0


def test_references_cannot_make_an_input_larger_than_a_body():
    store = ResponseStore()
    store.add({"id": "r", "output": [{"id": "big", "text": "x" * 10**6}]}, [])
    with pytest.raises(InputError, match="over 128,000,000 bytes"):
        store.conversation("", [{"id": "big"}] * 100_000)
