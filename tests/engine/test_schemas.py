"""Schemas as zod and Pydantic write them, and schemas that would harm the process."""

import json

import jsonschema
import pydantic
import pytest

import bonsai_mlx
from bonsai_mlx import InputError
from bonsai_mlx.text.schemas import MAX_DEPTH
from tests.engine.schemas import TYPES, chain

WILD = {"temperature": 2, "top_k": 0, "max_tokens": 400}
EMAIL = r"^(?!\.)(?!.*\.\.)([a-z.]{0,3})[a-z]@[a-z]\.[a-z]{2}$"
FROM_ZOD = [
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}},
    {
        "type": "object",
        "propertyNames": {"pattern": "^[a-c]$"},
        "additionalProperties": {"const": 1},
    },
    {"type": "string", "format": "nanoid", "pattern": "^[a-z]{3}$"},
    {"type": "string", "format": "email", "pattern": EMAIL},
    {"anyOf": [{"not": {}}, {"type": "boolean"}]},
    {"type": "array", "uniqueItems": False, "items": {"type": "boolean"}},
    {"type": "string", "maxLength": 2**53 - 1},
    {"enum": ["cafe\u0301.txt"]},
]
UNENFORCEABLE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.fixture(scope="module")
def noise(folder):
    return bonsai_mlx.load(folder(), backend="cpu")


def whole_replies(model, schema):
    closers = {model.tokenizer.encode(text)[0]: 5 for text in '"}]'}
    replies = (
        model.generate("Hi", schema=schema, seed=n, logit_bias=closers, **WILD) for n in range(5)
    )
    texts = [reply.text for reply in replies if reply.finish_reason == "stop"]
    assert texts
    return texts


@pytest.mark.parametrize("kind", TYPES, ids=range(len(TYPES)))
def test_pydantic_reads_back_a_reply_to_its_own_schema(noise, kind):
    adapter = pydantic.TypeAdapter(kind)
    for text in whole_replies(noise, adapter.json_schema()):
        adapter.validate_json(text)


@pytest.mark.parametrize("schema", FROM_ZOD, ids=range(len(FROM_ZOD)))
def test_a_reply_to_zod_s_schema_is_valid(noise, schema):
    for text in whole_replies(noise, schema):
        jsonschema.validate(json.loads(text), schema)


def test_a_chain_of_references_has_a_limit(noise):
    reply = noise.generate("Hi", schema=chain(MAX_DEPTH // 2 - 1), max_tokens=9, temperature=0)
    assert reply.text.startswith("{")
    with pytest.raises(InputError, match="1,000 levels"):
        noise.generate("Hi", schema=chain(1200))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {str(n): {} for n in range(8000)}}, "1,000 optional keys"),
        ({"type": "string", "pattern": "a?" * 20_000}, "10,000 characters"),
        ({"type": "string", "pattern": "^(?=a)b"}, "look-around"),
    ],
    ids=["keys", "length", "pattern"],
)
def test_a_refusal_comes_before_the_reply_and_names_its_cause(noise, schema, cause):
    with pytest.raises(InputError, match=cause):
        noise.stream("Hi", schema=schema)


def test_only_a_strict_tool_can_fail_a_request_and_it_is_named(noise):
    tool = {"name": "pick", "parameters": UNENFORCEABLE}
    reply = noise.generate(
        "Hi", tools=[tool], tool_choice="pick", logit_bias=closing(noise), seed=0
    )
    assert [call.name for call in reply.tool_calls] == ["pick"]
    with pytest.raises(InputError, match=r"tool 'pick'.*uniqueItems"):
        noise.generate("Hi", tools=[{"name": "other"}, tool | {"strict": True}])


def closing(model):
    return {model.tokenizer.encode("}")[0]: 30}


def test_a_forced_call_has_only_the_keys_that_the_tool_declares(noise):
    parameters = {"properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    tools, comma = [{"name": "f", "parameters": parameters}], noise.tokenizer.encode(",")[0]
    reply = noise.generate("Hi", tools=tools, tool_choice="f", logit_bias={comma: 30}, seed=0)
    assert [list(call.arguments) for call in reply.tool_calls] == [["a"]]


def test_a_stop_string_ends_json_too(noise):
    reply = noise.generate("Hi", schema={"const": "one two"}, stop=" t", seed=0)
    assert (reply.text, reply.stop) == ('"one', " t")
