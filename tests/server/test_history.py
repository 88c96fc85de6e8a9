"""An agent resends its whole history, so whatever has got into it must be taken."""

import pytest

from bonsai_mlx.base.errors import ContextLengthError, InputError
from bonsai_mlx.engine.options import Options
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.dispatch import PROTOCOLS, generations
from tests import checkpoints
from tests.helpers import engine_of, load_engine

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI, HELLO = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
PIXELS = "data:image/png;base64,iVBORw0KGgo"
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": PIXELS}},
    RESPONSES: {"type": "input_image", "image_url": PIXELS},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": PIXELS}},
}
NOTE = "[An image was left out here: you can read only text.]"
each_protocol = pytest.mark.parametrize("path", IMAGES)


@pytest.fixture(scope="module")
def prompt(folder):
    engine = load_engine(folder(), backend="cpu")

    def text(path, *history, **fields):
        body = Body({"input" if path == RESPONSES else "messages": list(history), **fields})
        (made,) = generations(PROTOCOLS[path](body, "m", engine.tokenizer), engine, Options())
        return checkpoints.tokenizer().decode(made.tokens, skip_special_tokens=False)

    return text


def user(*parts):
    return {"role": "user", "content": list(parts)}


def exchange(path, result, arguments="{}"):
    """A call of `look`, and its result."""
    if path == CHAT:
        call = {"id": "1", "function": {"name": "look", "arguments": arguments}}
        answer = {"role": "tool", "tool_call_id": "1", "content": result}
        return [{"role": "assistant", "tool_calls": [call]}, answer]
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": arguments}
        return [call, {"type": "function_call_output", "call_id": "1", "output": result}]
    call = {"type": "tool_use", "id": "1", "name": "look", "input": arguments}
    answer = {"type": "tool_result", "tool_use_id": "1", "content": result}
    return [{"role": "assistant", "content": [call]}, user(answer)]


@each_protocol
def test_an_image_in_the_history_leaves_a_note(prompt, path):
    def prompts(part):
        histories = (
            [HI, *exchange(path, [part])],
            [user(part), HELLO, HI],
            [user(part), *exchange(path, "x")],
            [HI, *exchange(path, "x"), user(part)],
        )
        return [prompt(path, *history) for history in histories]

    assert prompts(IMAGES[path]) == prompts({"type": "text", "text": NOTE})


@each_protocol
def test_an_image_in_a_new_question_is_refused(prompt, path):
    for before in ([], [HI, *exchange(path, "x"), HELLO]):
        with pytest.raises(InputError, match="this model reads only text"):
            prompt(path, *before, user(IMAGES[path]), {"role": "system", "content": "Hurry."})


@each_protocol
def test_a_call_that_was_cut_off_and_a_result_of_nothing_are_shown_as_they_are(prompt, path):
    text = prompt(path, HI, *exchange(path, None, '{"city": "Os'))
    assert '"arguments": {"city": "Os}' in text and "<tool_response>\n\n</tool_response>" in text


def test_a_tool_that_a_search_found_is_described_there_and_can_be_called(prompt, folder):
    fetch = {"name": "WebFetch", "description": "Gets a page.", "defer_loading": True}
    history = [HI, *exchange(MESSAGES, [{"type": "tool_reference", "tool_name": "WebFetch"}])]
    before = prompt(MESSAGES, HI, tools=[{"name": "look"}]).partition("<think>")[0]
    after = prompt(MESSAGES, *history, tools=[fetch, {"name": "look"}])
    assert after.startswith(before) and after.count("Gets a page.") == 1
    assert "Tools: WebFetch<" in prompt(MESSAGES, HI, tools=[fetch])  # No search has found it.

    engine = load_engine(folder(), backend="cpu")
    closed = {"input_schema": {"type": "object", "additionalProperties": False}}
    body = {"messages": history, "tools": [fetch | closed], "tool_choice": {"type": "any"}}
    request = PROTOCOLS[MESSAGES](Body(body | {"temperature": 0}), "m", engine.tokenizer)
    (reply,) = engine.all_replies(generations(request, engine, Options(max_tokens=99)))
    assert reply.tool_calls[0].name == "WebFetch"


def test_blocks_that_hold_text_are_read(prompt):
    document = {"type": "document", "source": {"type": "text", "data": "Prune in May."}}
    hit = {"type": "search_result", "title": "Care", "source": "a.txt", "content": "Water it."}
    text = prompt(MESSAGES, user(document), *exchange(MESSAGES, [hit]))
    assert "user\nPrune in May.<" in text and "Care (a.txt)\nWater it." in text
    refusal = HELLO | {"content": [{"type": "refusal", "refusal": "Hello"}]}
    for refused in (refusal, HELLO | {"content": None, "refusal": "Hello"}):
        assert prompt(CHAT, HI, refused, HI) == prompt(CHAT, HI, HELLO, HI)
    blocks = {"type": "content", "content": [{"type": "text", "text": "Hi"}]}
    assert prompt(MESSAGES, user({"type": "document", "source": blocks})) == prompt(MESSAGES, HI)


def test_a_turn_in_several_items_keeps_all_its_text(demo):
    def thought(*texts):
        return {"type": "reasoning", "content": [{"text": text} for text in texts]}

    items = [thought("A."), HELLO, thought("B."), thought(), HELLO]
    request = PROTOCOLS[RESPONSES](
        Body({"input": [HI, *items, HI]}), "m", engine_of(demo).tokenizer
    )
    whole = HELLO | {"content": "Hello\n\nHello", "reasoning_content": "A.\n\nB."}
    assert request.prompts == [[HI, whole, HI]]


def test_a_conversation_that_began_on_a_hosted_model_goes_on(prompt):
    plain = prompt(CHAT, HI, HELLO, HI)
    blocks = [{"type": "server_tool_use"}, {"type": "web_search_tool_result"}]
    searched = HELLO | {"content": [*blocks, {"type": "text", "text": "Hello"}]}
    assert prompt(MESSAGES, HI, searched, HI) == plain
    for hosted in ("web_search_call", "tool_search_output", "mcp_approval_request"):
        assert prompt(RESPONSES, HI, {"type": hosted}, HELLO, HI) == plain
    call = {"type": "custom_tool_call", "call_id": "1", "name": "look", "input": "up"}
    result = {"type": "custom_tool_call_output", "call_id": "1", "output": "x"}
    as_function = exchange(CHAT, "x", '{"input": "up"}')
    assert prompt(RESPONSES, HI, call, result) == prompt(CHAT, HI, *as_function)
    custom = {"id": "1", "type": "custom", "custom": {"name": "look", "input": "up"}}
    as_custom = [as_function[0] | {"tool_calls": [custom]}, as_function[1]]
    assert prompt(CHAT, HI, *as_custom) == prompt(CHAT, HI, *as_function)


@each_protocol
def test_old_reasoning_is_dropped_even_without_its_opening_tag(prompt, path):
    for content in ("Hm.</think>Hello", "Hm.\n</think>\n\nHello", "\n<think>Hm.</think>Hello"):
        assert prompt(path, HI, HELLO | {"content": content}, HI) == prompt(path, HI, HELLO, HI)
    about = "It goes between <think> and </think>."
    assert about in prompt(path, HI, HELLO | {"content": about}, HI)


def test_a_final_message_that_cannot_be_continued_is_followed_by_a_new_turn(prompt):
    def turns(last, **fields):
        return prompt(MESSAGES, HI, last, **fields).count("<|im_start|>assistant")

    start, form = {"role": "assistant", "content": "It is"}, {"type": "json_schema", "schema": {}}
    assert turns(start) == 1
    assert turns(start, output_format=form) == 2
    assert turns(start, tools=[{"name": "look"}], tool_choice={"type": "any"}) == 2
    assert turns(exchange(MESSAGES, "")[0]) == 2


def test_automatic_truncation_leaves_out_the_oldest_turns(prompt):
    turns = [turn for n in range(300) for turn in ({"role": "user", "content": f"#{n}."}, HELLO)]
    text = prompt(RESPONSES, *turns[:-1], instructions="Be brief.", truncation="auto")
    assert "Be brief." in text and "#290." in text and "#299." in text and "#0." not in text
    with pytest.raises(ContextLengthError):
        prompt(RESPONSES, *turns[:-1])
