"""Qwen3.5's tool calls: read, typed by their schema, and enforced."""

import datetime
import ipaddress
import json
import random
import uuid

import jsonschema
import pydantic
import pytest

import bonsai_mlx
from bonsai_mlx import InputError, ToolCall
from bonsai_mlx.text.parser import ReplyParser
from bonsai_mlx.text.tools.definitions import IN_HISTORY, check_schema
from bonsai_mlx.text.tools.syntax import XmlSyntax
from tests.checkpoints import tokenizer
from tests.engine.schemas import TYPES, random_schema
from tests.helpers import mutated
from tests.text.scripted import SMALL, saying, write_model, xml_call

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
OPTIONAL = {"anyOf": [STRING, {"type": "null"}]}
WILD = {"temperature": 2, "top_k": 0, "max_tokens": 600, "think": False}
CLOSE = "\n</parameter>"


def parameters_with(schema):
    definitions = {"count": INTEGER, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, INTEGER]}}
    return {"properties": {"x": schema}, "required": ["x"], "$defs": definitions}


def parse(pieces, schema=STRING, whole=True, **state):
    parser = ReplyParser(XmlSyntax(), (), {"f": parameters_with(schema)}, **state)
    parts = [*map(parser.feed, pieces), parser.feed(b"", last=True, whole=whole)]
    calls = [call.arguments for part in parts for call in part.tool_calls]
    return "".join(p.reasoning for p in parts), "".join(p.text for p in parts), calls


# The model's text fits its schema in these, so a grammar must let it through as well.
FITTING = [
    *((STRING, text, text) for text in ("null", "007", "True", '"a"', "", " a\n\nb\n", "[1]")),
    (STRING, "a</parameter>\n</function>", "a</parameter>\n</function>"),
    (INTEGER, "-7", -7),
    ({"type": "number"}, "2.5", 2.5),
    *(({"type": "boolean"}, text, True) for text in ("true", "True")),
    *((OPTIONAL, text, None) for text in ("null", "None")),
    *((OPTIONAL, text, text) for text in ("7", "None of them", '"""Hi."""\n')),
    ({"type": ["string", "integer"], "minimum": 3}, "7", 7),
    ({"type": ["string", "integer"], "minimum": 3}, "007 b", "007 b"),
    ({"type": ["string", "integer"], "minimum": 3}, "2024-01-15", "2024-01-15"),
    ({"anyOf": [{"type": "string", "maxLength": 9}, {"type": "null"}]}, "None", None),
    ({"$ref": "#/$defs/count"}, "7", 7),
    ({"allOf": [{"$ref": "#/$defs/count"}], "description": "How many"}, "7", 7),
    ({"enum": ["1", 2]}, "1", "1"),
    ({"enum": ["1", 2]}, "2", 2),
    ({"type": "string", "maxLength": 100_000}, "a\n</b>", "a\n</b>"),
    ({"type": ["string", "null"], "minLength": 1, "maxLength": 100_000}, "None", None),
    ({"type": ["string", "array"], "maxLength": 100_000}, '["a", 1]', ["a", 1]),
    ({"type": ["string", "array"], "maxLength": 100_000}, "a [1]", "a [1]"),
    ({"enum": [f"v{n}" for n in range(3000)]}, "v77", "v77"),
    ({"type": "string", "pattern": "^https://"}, "https://a.b", "https://a.b"),
    ({"type": "string", "format": "date"}, "2024-02-29", "2024-02-29"),
    ({"type": "array"}, '["a", null]', ["a", None]),
    ({"type": "object"}, '{"a": "é\\n"}', {"a": "é\n"}),
    ({}, "7", 7),
    ({}, "[seven]", "[seven]"),
]
CARELESS = [
    (STRING, "</tool_call>", "</tool_call>"),
    *((INTEGER, text, text) for text in ("2024-01-15", "007", "true", "1.5", "9" * 5000)),
    (INTEGER, " 3.0", 3),
    *(({"type": "number"}, text, text) for text in ("NaN", "1e999")),
    (OPTIONAL, '"a"', "a"),
    ({"type": "object"}, "{'a': [True, None]}", {"a": [True, None]}),
    *(({"type": "array"}, text, text) for text in ("[1", '["\\ud800"]', "[{1}]", "[" * 5000)),
    ({"$ref": "#/$defs/loop"}, "7", 7),
    ({"allOf": [{"$ref": "#/properties/x"}] * 3000, "anyOf": [{}] * 3000}, "7", 7),
    ({"type": 3, "anyOf": 4, "enum": None, "$ref": []}, "a", "a"),
]


def same(a, b):
    return json.dumps(a) == json.dumps(b)  # To Python, 1 equals True.


@pytest.mark.parametrize(("schema", "text", "value"), FITTING + CARELESS, ids=lambda v: f"{v}"[:30])
def test_an_argument_has_the_type_that_its_schema_wants(schema, text, value):
    assert same(parse([xml_call(x=text).encode()], schema), ("", "", [{"x": value}]))


CALL = xml_call(x="a")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Hm.\n</think>\n\nSure.\n\n{CALL}\n{xml_call()}", ("Hm.", "Sure.", [{"x": "a"}, {}])),
        (f"Hm.\n{CALL}\nDone.", ("Hm.", "Done.", [{"x": "a"}])),
        ("Use <tool_call>?\n</think>\n\nNo.", ("Use <tool_call>?", "No.", [])),
        ("Use <tool_call></think>No.", ("Use <tool_call>", "No.", [])),
        ("Use <tool_call>", ("Use <tool_call>", "", [])),
        (CALL.removesuffix("\n</tool_call>"), ("", "", [{"x": "a"}])),
        (CALL.replace("\n", ""), ("", "", [{"x": "a"}])),
        (CALL.replace("\na\n", "\n"), ("", "", [{"x": ""}])),
        (CALL[:41], ("", CALL[:41], [])),
    ],
)
def test_what_a_reply_parses_to(text, expected):
    assert parse([text.encode()], thinking=True) == expected


def test_however_a_reply_is_cut_it_parses_the_same():
    rng = random.Random(0)
    parts = [CALL, *CALL.splitlines(keepends=True), "</think>", "\n", " ", "盆", "<"]
    for _ in range(1000):
        data = "".join(rng.choices(parts, k=rng.randrange(12))).encode()
        state = {"thinking": rng.random() < 0.5, "whole": rng.random() < 0.5}
        assert parse([bytes([byte]) for byte in data], **state) == parse([data], **state)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return bonsai_mlx.load(
        write_model(tmp_path_factory.mktemp("xml"), SMALL), backend="cpu", threads=1
    )


def forced(model, parameters, **options):
    tool = {"name": "f", "parameters": parameters, "strict": True, IN_HISTORY: True}  # No prompt.
    return model.generate("Hi", tools=[{"name": "first"}, tool], tool_choice="f", **options)


def hurried(tokens, logits):
    """Random weights would hardly ever spell the tag that ends a string."""
    spelled = tokenizer().decode(tokens[-14:])
    size = max(n for n in range(len(CLOSE)) if spelled.endswith(CLOSE[:n]))
    size *= not spelled.endswith(">\n")  # The newline that opens a value does not count.
    (token,) = tokenizer().encode(CLOSE[size]).ids
    logits[token] += 99 if size else 8
    return logits


@pytest.mark.parametrize(("schema", "text", "value"), FITTING, ids=lambda v: f"{v}"[:30])
def test_the_grammar_leaves_a_good_call_as_it_is(model, schema, text, value):
    say = [saying(xml_call(x=text))]
    reply = forced(model, parameters_with(schema), think=False, logits_processors=say)
    assert model.tokenizer.decode(reply.token_ids) == xml_call(x=text)
    assert same(reply.tool_calls[0].arguments, {"x": value})


def wild_arguments(model, parameters, seed):
    reply = forced(model, parameters, seed=seed, logits_processors=[hurried], **WILD)
    assert reply.finish_reason == "length" or (reply.text, len(reply.tool_calls)) == ("", 1)
    return [call.arguments for call in reply.tool_calls]


def test_a_required_call_fits_its_schema_on_random_weights(model):
    rng, count = random.Random(1), 0
    for seed in range(40):
        fields = {name: random_schema(rng) for name in ("x", "y y")}
        parameters = {"properties": fields, "required": ["x"]}
        for arguments in wild_arguments(model, parameters, seed):
            jsonschema.validate(arguments, parameters | {"additionalProperties": False})
            count += 1
    assert count > 35


FORMATS = [datetime.date, datetime.datetime, datetime.time, uuid.UUID, ipaddress.IPv4Address]


@pytest.mark.parametrize("kind", [*TYPES, *FORMATS, ipaddress.IPv6Address, int | str], ids=str)
def test_a_required_call_fits_what_pydantic_asks_for(model, kind):
    asked = pydantic.create_model("Asked", x=(kind, ...), y=(kind | None, None))
    made = [a for seed in range(3) for a in wild_arguments(model, asked.model_json_schema(), seed)]
    assert [asked.model_validate(arguments) for arguments in made]


@pytest.mark.parametrize(
    "parameters",
    [
        {"const": {"n": 1, "s": "1"}},
        {"properties": {"a": INTEGER, "b": STRING}, "anyOf": [{"required": [k]} for k in "ab"]},
        {"required": ["a"], "additionalProperties": {"enum": ["1", True]}},
        {"properties": {"a": {"enum": [1]}, "b": {"$ref": "#/properties/a"}}, "required": ["b"]},
    ],
    ids=str,
)
def test_parameters_need_not_be_a_plain_list(model, parameters):
    made = [a for seed in range(6) for a in wild_arguments(model, parameters, seed)]
    assert made
    for arguments in made:
        jsonschema.validate(arguments, parameters)


def test_no_schema_is_too_odd_to_be_typed_by_or_refused(model):
    rng, outcomes = random.Random(2), set()
    for _ in range(150):
        schema, text, _ = rng.choice([case for case in FITTING if len(str(case)) < 200])
        try:
            parameters = check_schema(mutated(parameters_with(schema), rng))
            ReplyParser(XmlSyntax(), (), {"f": parameters}).feed(xml_call(x=text).encode())
            outcomes.add(forced(model, parameters, think=False, max_tokens=1).finish_reason)
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"length", "refused"}


def test_a_call_that_ends_the_reasoning_is_enforced_too(model):
    tools = [{"name": "f", "parameters": parameters_with({"const": "b"}), "strict": True}]
    reply = model.generate("Hi", tools=tools, logits_processors=[saying(f"Hm.\n{CALL}")])
    assert (reply.reasoning, reply.tool_calls) == ("Hm.", [ToolCall("f", {"x": "b"})])


@pytest.mark.parametrize(
    ("fields", "cause"), [({"a>b": STRING}, "a>b"), ({"x": STRING | {"minLength": 50_000}}, "fuel")]
)
def test_what_xml_cannot_say_is_refused_only_for_a_strict_tool(model, fields, cause):
    tool = {"name": "f", "parameters": {"properties": fields}}
    options = {"tool_choice": "f", "think": False, "logits_processors": [saying(CALL)]}
    assert model.generate("Hi", tools=[tool], **options).tool_calls == [ToolCall("f", {"x": "a"})]
    with pytest.raises(InputError, match=f"tool 'f' cannot be enforced.*{cause}"):
        model.generate("Hi", tools=[tool | {"strict": True}], **options)


def test_a_required_call_to_a_name_that_xml_cannot_spell_is_refused(model):
    with pytest.raises(InputError, match=r"^A call to these tools cannot be enforced.*'a>b'"):
        model.generate("Hi", tools=[{"name": "a>b"}], tool_choice="required")
