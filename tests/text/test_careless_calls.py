"""Tool calls as models really write them, and prose that only looks like them."""

import json
import random
import re

import pytest

import bonsai_mlx
from bonsai_mlx.text.parser import ReplyParser
from bonsai_mlx.text.tools.syntax import JsonSyntax, XmlSyntax
from tests import checkpoints
from tests.text.oracles import oracle_for
from tests.text.scripted import SMALL, saying, write_model, xml_call

FIELDS = {"pattern": {"type": "string"}, "limit": {"type": "integer"}}
GREP = {"name": "grep", "parameters": {"properties": FIELDS}}
BOTH = [("grep", {"pattern": "TODO", "limit": 3})]
CALL = xml_call("grep", pattern="TODO", limit="3")
BARE = CALL.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")
JSON_CALL = (
    '<tool_call>\n{"name": "grep", "arguments": {"pattern": "TODO", "limit": 3}}\n</tool_call>'
)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("hybrid"), SMALL)
    return bonsai_mlx.load(path, backend="cpu", threads=1)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    source = checkpoints.write_folder(
        tmp_path_factory.mktemp("dense"), max_position_embeddings=4096
    )
    return bonsai_mlx.load(source, backend="cpu", threads=1)


def outcome(model, said, tool=GREP, **options):
    reply = model.generate("Hi", tools=[tool], logits_processors=[saying(said)], **options)
    return reply.reasoning or "", reply.text, [(c.name, c.arguments) for c in reply.tool_calls]


def parse(pieces, syntax=None, fields=FIELDS, whole=True, **state):
    parser = ReplyParser(syntax or XmlSyntax(), (), {"grep": {"properties": fields}}, **state)
    parts = [*map(parser.feed, pieces), parser.feed(b"", last=True, whole=whole)]
    calls = [(call.name, call.arguments) for part in parts for call in part.tool_calls]
    return "".join(p.reasoning for p in parts), "".join(p.text for p in parts), calls


CARELESS = {
    "a close on the value's line": CALL.replace("TODO\n", "TODO"),
    "both closes on their values' lines": CALL.replace("\n</parameter>", "</parameter>"),
    "no line break at all": CALL.replace("\n", ""),
    "no line break after a value": CALL.replace("\n</parameter>\n", "</parameter>"),
    "indented tags": CALL.replace("\n<p", "\n    <p").replace("\n</f", "\n  </f"),
    "the first close missing": CALL.replace("TODO\n</parameter>", "TODO"),
    "the last close missing": CALL.replace("3\n</parameter>", "3"),
    "every close missing": CALL.replace("\n</parameter>", ""),
    "the function's close missing": CALL.replace("</function>\n", ""),
    "the function's close twice": CALL.replace("</function>\n", "</function>\n" * 2),
    "a close missing before an indent": CALL.replace("TODO\n</parameter>\n", "TODO\n  "),
    "indented closes": CALL.replace("\n</p", "\n  </p"),
    "only the call's close": CALL.replace("</parameter>\n</function>\n", ""),
    "only the parameter's close": CALL.removesuffix("\n</function>\n</tool_call>"),
    "no opening tag": CALL.removeprefix("<tool_call>\n"),
    "no outer tags": BARE,
    "JSON in place of XML": JSON_CALL,
}


@pytest.mark.parametrize("fault", CARELESS)
def test_a_careless_call_is_read_alone_after_prose_and_twice(fault):
    said = CARELESS[fault]
    assert parse([said.encode()]) == ("", "", BOTH)
    assert parse([f"Looking.\n\n{said}\n".encode()]) == ("", "Looking.", BOTH)
    assert parse([f"{said}\n{said}".encode()]) == ("", "", BOTH * 2)


@pytest.mark.parametrize("fault", ["a close on the value's line", "no outer tags"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_model_s_careless_call_is_a_call(hybrid, fault, strict):
    assert outcome(hybrid, CARELESS[fault], GREP | {"strict": strict}, think=False)[1:] == (
        "",
        BOTH,
    )


def test_a_call_that_escapes_the_grammar_is_no_call_unless_it_fits_a_strict_tool(hybrid):
    said = BARE.replace("3", "many")
    assert outcome(hybrid, said, GREP | {"strict": True}, think=False) == ("", said, [])


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (f"<tool_call>\n{BARE}\n{BARE}\n</tool_call>", ("", BOTH * 2)),
        (f"{BARE}\nAnd:\n{CALL}\nDone.", ("And:Done.", BOTH * 2)),
        (f"I use <tool_call> for it.\n{CALL}", ("I use <tool_call> for it.", BOTH)),
        (xml_call("find", name="a"), ("", [("find", {"name": "a"})])),
        (
            xml_call("find", a="y", b="x").replace("</parameter>\n", "", 1),
            ("", [("find", {"a": "y", "b": "x"})]),
        ),
        ("<tool_call>\n<function=now>\n</tool_call>", ("", [("now", {})])),
        (f"{BARE}\nUnlike {BARE}", (f"Unlike {BARE}", BOTH)),
        (f"I run `grep`{CALL}", ("I run `grep`", BOTH)),
        (f"```\nx\n```{JSON_CALL}", ("```\nx\n```", BOTH)),
    ],
)
def test_calls_are_found_among_others_and_under_any_name(said, expected):
    assert parse([said.encode()])[1:] == expected


@pytest.mark.parametrize(
    "prose",
    [
        "Wrap <function=grep> and its <parameter=limit> in <tool_call> and </tool_call>.",
        "<function=grep> opens a call, and\n</function> ends it.",
        f"It looks like this: {BARE}",
        f"For example:\n```xml\n{BARE}\n```\nSee?",
        f"For example:\n```\n{xml_call('name', key='value')}\n```",
        "As in <tool_call><function=name></function></tool_call>.",
        "Write `<tool_call><function=grep></function></tool_call>`.",
        "<tool_call>\n<function=grep>\n...\n</function>\n</tool_call>",
        BARE.replace("grep", "name"),
        CALL.partition("DO")[0] + " and </function> and so on",
    ],
)
def test_prose_that_mentions_the_tags_stays_prose(prose):
    assert parse([prose.encode()]) == ("", prose, [])


def test_a_call_that_the_limit_cut_is_never_mended():
    for size in range(len(CALL)):
        assert parse([CALL[:size].encode()], whole=False) == ("", CALL[:size], [])


@pytest.mark.parametrize(
    "said",
    [
        JSON_CALL.replace("arguments", "parameters"),
        JSON_CALL.removesuffix("\n</tool_call>"),
        JSON_CALL.replace(json.dumps(BOTH[0][1]), json.dumps(json.dumps(BOTH[0][1]))),
    ],
)
def test_a_careless_json_call_is_read(said):
    assert parse([f"{said}\n{said}".encode()], JsonSyntax()) == ("", "", BOTH * 2)


def test_a_json_call_may_lack_arguments_or_name_another_tool():
    said = '<tool_call>\n{"name": "now"}\n</tool_call>'
    assert parse([said.encode()], JsonSyntax()) == ("", "", [("now", {})])


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (f"Hm.\n{CALL}\n</think>\n\n", ("Hm.", "", BOTH)),
        (f"Hm.\n</think>\n\n{CALL}\n</think>\n", ("Hm.", "", BOTH)),
        (f"Hm.\n{CALL}\nThat will do.\n</think>\n\nOK.", ("Hm.\nThat will do.", "OK.", BOTH)),
        (f"Hm.\n{CALL}\n</think>\n\n{CALL}", ("Hm.", "", BOTH)),
        (f"Hm.\n{CALL.removesuffix('</tool_call>')}</think>\n\nOK.", ("Hm.", "OK.", BOTH)),
        (f"Hm.\n{CALL[:50]}, no.\n</think>\n\nOK.", (f"Hm.\n{CALL[:50]}, no.", "OK.", [])),
    ],
)
def test_no_tag_or_thought_follows_a_call_into_the_answer(hybrid, said, expected):
    assert outcome(hybrid, said) == expected


@pytest.mark.parametrize("end", ["\n", "\n</think>\n\n"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_what_a_model_ends_a_strict_call_with_forces_no_second_call(hybrid, choice, end):
    strict, said = GREP | {"strict": True}, f"Hm.\n{CALL}{end}"
    assert outcome(hybrid, said, strict, tool_choice=choice, max_tokens=150) == ("Hm.", "", BOTH)


def test_what_follows_a_call_in_the_reasoning_is_a_thought_if_the_limit_cuts_it():
    found = parse([f"Hm.\n{CALL}\nOr else".encode()], thinking=True, whole=False)
    assert found == ("Hm.\nOr else", "", BOTH)


@pytest.mark.parametrize("budget", [6, 20, 60])
def test_a_budget_waits_for_the_end_of_a_call(dense, budget):
    said = f"<think>\nHm.\n{JSON_CALL}"
    assert outcome(dense, said, think=True, thinking_budget=budget) == ("Hm.", "", BOTH)


def test_a_budget_that_waited_ends_the_thoughts_after_the_call(dense):
    said = f"<think>\nHm.\n{JSON_CALL} or {'so ' * 30}"
    reasoning, _, _ = outcome(dense, said, think=True, thinking_budget=20)
    assert reasoning.startswith(f"Hm.\n{JSON_CALL}") and "so" not in reasoning


def test_only_the_first_of_several_calls_is_made_if_one_is_wanted(hybrid):
    assert outcome(hybrid, f"{BARE}\n{BARE}", think=False, parallel_tool_calls=False)[2] == BOTH


@pytest.mark.parametrize("others", [0, 70])
def test_arguments_that_are_held_to_a_schema_come_in_any_order_and_once(hybrid, dense, others):
    fields = {f"k{n}": {"const": n} for n in range(others)} | FIELDS | {"path": {"const": "a"}}
    parameters = {"properties": fields, "required": ["path"]}
    tool = {"name": "grep", "parameters": parameters, "described_in_history": True}
    options = {"tools": [{"name": "first"}, tool], "tool_choice": "grep", "think": False}

    def arguments(model, said):
        say = [saying(said)]
        (call,) = model.generate("Hi", logits_processors=say, seed=0, **options).tool_calls
        return list(call.arguments.items())

    wanted = {"limit": 3, "path": "a", "pattern": "TODO"}
    in_json = f"<tool_call>\n{json.dumps({'name': 'grep', 'arguments': wanted})}\n</tool_call>"
    assert arguments(hybrid, xml_call("grep", **wanted)) == list(wanted.items())
    assert arguments(dense, in_json) == list(wanted.items())
    assert ("path", "a") in arguments(dense, in_json.replace('"path": "a", ', "")[:-14])


@pytest.mark.parametrize(
    "joined",
    [
        {"allOf": [{"properties": FIELDS}]},
        {"anyOf": [{"properties": FIELDS, "required": ["limit"]}, {"required": ["pattern"]}]},
    ],
    ids=["allOf", "anyOf"],
)
def test_a_strict_call_has_no_key_that_one_part_of_its_schema_forbids(hybrid, dense, joined):
    closed = {"properties": {"pattern": {"const": "TODO"}}, "additionalProperties": False}
    tool = {"name": "grep", "parameters": closed | joined, "strict": True}
    for model, said in [(hybrid, CALL), (dense, JSON_CALL)]:
        found = outcome(model, said, tool, think=False, tool_choice="grep", seed=0, max_tokens=99)
        assert found[2][0] == ("grep", {"pattern": "TODO"})


PIECES = [
    *("\n", "\n", "\n\n", " ", "a", "盆", "<", ">", '"', "</", "</param", "</think>"),
    *("<tool_call>", "</tool_call>", "<function=grep>", "</function>", "</parameter>"),
    *("<parameter=a>", "<parameter=b>", "<parameter=other>", "<parameter="),
]
# A value with one of these reads just as a call with more arguments, or more calls, would.
AMBIGUOUS = re.compile(
    r"</parameter>\s*<parameter=[^<>\n]+>|</parameter>\s*</function>\s*</tool_call>"
    r"|(</\w+>\s*){2}(?s:.*)<function=grep>"
)


def test_a_rendered_call_parses_back_however_it_is_cut():
    rng, oracle, tried = random.Random(0), oracle_for(SMALL), 0
    fields = {key: {"type": "string"} for key in "ab"}
    for _ in range(600):
        values = {key: "".join(rng.choices(PIECES, k=rng.randrange(8))) for key in "ab"}
        if any(map(AMBIGUOUS.search, values.values())):
            continue
        calls = [{"function": {"name": "grep", "arguments": values}}] * rng.randint(1, 2)
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": calls}]
        text = oracle.apply_chat_template(turns, tokenize=False)
        data = text.partition("<think>\n")[2].removesuffix("<|im_end|>\n").encode()
        cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(30)))
        pieces = [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parse(pieces, fields=fields, thinking=True) == (
            "",
            "",
            [("grep", values)] * len(calls),
        )
        tried += 1
    assert tried > 500
