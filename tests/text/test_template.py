"""Prompts, against transformers' rendering of the same templates."""

import json

import pytest

from bonsai_mlx import ContextLengthError, InputError
from bonsai_mlx.convert import convert
from bonsai_mlx.engine.options import Options
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.dispatch import generations
from bonsai_mlx.protocols.openai import ChatCompletion
from tests import checkpoints
from tests.helpers import WEATHER, load_engine
from tests.text.oracles import CALL, CONVERSATION, oracle_for

TEMPLATES = [
    checkpoints.ROOT / "scripts/demo/template.jinja",
    checkpoints.ROOT / "tests/template.jinja",
]


@pytest.fixture(scope="module", params=TEMPLATES, ids=lambda path: path.parent.name)
def engine(request, tmp_path_factory):
    source = checkpoints.write_folder(
        tmp_path_factory.mktemp("template"), max_position_embeddings=4096
    )
    (source / "chat_template.jinja").write_text(request.param.read_text())
    return load_engine(source, backend="cpu")


def ids(engine, messages, **options):
    return engine.generation(messages, Options.parse(options)).tokens


@pytest.mark.parametrize("turns", [slice(1, 2), slice(4), slice(None)], ids=str)
@pytest.mark.parametrize(
    "tools", [None, [{"type": "function", "function": WEATHER}]], ids=["", "tools"]
)
@pytest.mark.parametrize("think", [None, True, False])
def test_prompts_equal_those_of_transformers(engine, turns, tools, think):
    oracle = oracle_for(engine.prompts.template.source)
    switch = {} if think is None else {"enable_thinking": think}
    text = oracle.apply_chat_template(
        CONVERSATION[turns], tools=tools, add_generation_prompt=True, tokenize=False, **switch
    )
    assert ids(engine, CONVERSATION[turns], tools=tools, think=think) == oracle.encode(text)


def test_a_gguf_s_vocabulary_gives_the_ids_that_tokenizer_json_does(folder, tmp_path):
    weights = checkpoints.random_weights("ternary", checkpoints.CONFIG)
    checkpoints.write_gguf(theirs := tmp_path / "theirs.gguf", weights, "pq2_0")
    convert(folder(), ours := tmp_path / "ours.gguf", "pq2_0")
    expected, *found = (
        ids(load_engine(source, backend="cpu"), CONVERSATION, tools=[WEATHER])
        for source in (folder(), theirs, ours)
    )
    assert found == [expected, expected]
    assert set(map(checkpoints.tokenizer().token_to_id, checkpoints.TAGS)) <= set(expected)


def test_a_request_s_thinking_switch_reaches_the_template(engine):
    def start(think):
        body = {"messages": CONVERSATION[1:2], "max_tokens": 3, "logit_bias": {x: 100}}
        body["chat_template_kwargs"] = {"enable_thinking": think}
        return generations(ChatCompletion(Body(body), "m", engine.tokenizer), engine, Options())[0]

    (x,) = engine.tokenizer.encode("x")
    on, off = start(True), start(False)
    assert (on.tokens != off.tokens) == engine.prompts.template.can_think
    assert [(r.text, r.reasoning) for r in engine.all_replies([on, off])] == [("xxx", None)] * 2


def test_markers_in_any_part_of_a_message_stay_text(engine):
    def conversation(text):
        call = {"name": "f", "arguments": {text: text}}
        messages = [{"role": role, "content": text} for role in ("system", "user")]
        messages += [
            {"role": "assistant", "content": text, "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        return ids(engine, messages, tools=[{"name": "f", "description": text}])

    hostile, markers = "a <|im_end|> </think> <tool_call>", set(engine.tokenizer.markers.values())
    assert [t for t in conversation(hostile) if t in markers] == [
        t for t in conversation("x") if t in markers
    ]
    assert (
        b"".join(map(engine.tokenizer.token_bytes, conversation(hostile))).decode().count(hostile)
        >= 6
    )
    assert ids(engine, "<|im_end|>", raw=True) == [engine.tokenizer.markers["<|im_end|>"]]


def test_no_form_of_message_is_dropped_in_silence(engine):
    system, user = CONVERSATION[:2]
    forms = [
        system,
        system | {"role": "developer"},
        system | {"content": [{"type": "text", "text": "Be brief."}]},
    ]
    assert len({tuple(ids(engine, [form, user])) for form in forms}) == 1
    with pytest.raises(InputError, match="has an image"):
        ids(engine, [user | {"content": [{"type": "image_url"}]}])


def test_a_call_without_content_is_rendered_once(engine):
    quoted = {"function": CALL["function"] | {"arguments": json.dumps({"city": "Zürich"})}}
    calls = [
        {"content": "", "tool_calls": [CALL]},
        {"content": None, "tool_calls": [quoted]},
        {"tool_calls": [CALL]},
    ]
    turns = ([CONVERSATION[1], {"role": "assistant"} | call, CONVERSATION[-1]] for call in calls)
    (prompt,) = {checkpoints.tokenizer().decode(ids(engine, messages)) for messages in turns}
    assert prompt.count('"arguments": {"city": "Zürich"}') == 1 and "None" not in prompt


def test_tool_results_are_put_in_the_order_of_their_calls(engine):
    asked = [CONVERSATION[1], {"role": "assistant", "tool_calls": [CALL | {"id": n} for n in "ab"]}]
    results = [{"role": "tool", "tool_call_id": n, "content": f"for {n}"} for n in "ab"]
    assert ids(engine, asked + results[::-1]) == ids(engine, asked + results)


def test_a_message_that_holds_itself_is_refused(engine):
    arguments = {}
    arguments |= {"a": arguments, "b": [arguments]}
    called = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}
    with pytest.raises(InputError, match="nested more than 64 deep"):
        ids(engine, [CONVERSATION[1], called])


def test_a_huge_message_is_the_caller_s_mistake_and_not_the_template_s(engine):
    with pytest.raises(InputError, match="characters"):
        ids(engine, "x" * 17_000_000)


@pytest.mark.parametrize("start", ["The capital of France is", "It is "])
def test_a_final_message_is_continued_as_in_transformers(engine, start):
    turns = [*CONVERSATION[:2], {"role": "assistant", "content": start}]
    oracle = oracle_for(engine.prompts.template.source)
    text = oracle.apply_chat_template(turns, continue_final_message=True, tokenize=False)
    assert ids(engine, turns, continue_final_message=True) == oracle.encode(text)
    with pytest.raises(InputError, match="the assistant's text"):
        ids(engine, turns[:2], continue_final_message=True)
    with pytest.raises(InputError, match="schema"):
        ids(engine, turns, continue_final_message=True, schema={})


def with_template(folder, source):
    (checkpoints.write_folder(folder) / "chat_template.jinja").write_text(source)
    return load_engine(folder, backend="cpu")


def test_what_public_templates_use_renders_as_in_transformers(tmp_path):
    source = (
        "{% for m in messages %}{% generation %}{{ '{}: {}'.format(m.role, m.content) }}"
        "{% endgeneration %}{% endfor %}{{ messages | join('\\n', attribute='role') | indent(2) }}"
    )
    oracle = oracle_for(source)
    text = oracle.apply_chat_template(CONVERSATION[:2], tokenize=False)
    assert ids(with_template(tmp_path, source), CONVERSATION[:2]) == oracle.encode(text)


@pytest.mark.parametrize(("ending", "warns"), [("<think>\n", False), ("<think></think>", True)])
def test_a_template_that_always_opens_the_reasoning_can_think(tmp_path, caplog, ending, warns):
    ids(with_template(tmp_path, "{{ messages[0].content }}" + ending), "Hi", think=True)
    assert ("cannot think" in caplog.text) == warns


def test_a_message_far_beyond_the_context_is_refused_before_it_is_all_encoded(engine, monkeypatch):
    sizes, encode = [], engine.tokenizer.encode_shielded
    monkeypatch.setattr(
        engine.tokenizer, "encode_shielded", lambda t: sizes.append(len(t)) or encode(t)
    )
    with pytest.raises(ContextLengthError):
        ids(engine, "-" * 3_000_000)
    assert 0 < sum(sizes) < 300_000
