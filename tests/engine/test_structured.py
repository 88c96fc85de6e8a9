"""Schemas, tool calls and log-probabilities."""

import json
import random

import jsonschema
import numpy as np
import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM

import bonsai_mlx
from bonsai_mlx import InputError, ToolCall
from bonsai_mlx.text.tools import syntax
from bonsai_mlx.text.tools.call_text import CallHeader, ParsedCall, letters
from bonsai_mlx.text.tools.syntax import ToolSyntax
from tests import checkpoints
from tests.engine.schemas import random_schema
from tests.helpers import WEATHER, reports_the_weather, run


@pytest.fixture(scope="module")
def noise(folder):
    return bonsai_mlx.load(folder(), backend="cpu")


def test_random_schemas_on_random_weights_give_valid_json(noise):
    rng, outcomes = random.Random(0), []
    opening, closing = noise.tokenizer.encode("<think></think>")
    for seed in range(150):
        schema, options = (
            random_schema(rng),
            {"temperature": 2, "top_k": 0, "seed": seed, "max_tokens": 150},
        )
        reply = noise.generate(
            "Hi", schema=schema, think=seed % 2 == 1, logit_bias={opening: 9, closing: 7}, **options
        )
        if reply.finish_reason == "stop":
            jsonschema.validate(json.loads(reply.text), schema)
            outcomes.append(bool(reply.reasoning))
    assert len(outcomes) > 120 and set(outcomes) == {True, False}


def test_a_required_call_fits_its_schema_on_random_weights(noise):
    rng = random.Random(1)
    for seed in range(30):
        parameters = {
            "properties": {"x": random_schema(rng)},
            "required": ["x"],
            "additionalProperties": False,
        }
        tools = [{"name": "first"}, {"name": "sec ond", "parameters": parameters}]
        reply = noise.generate("Hi", tools=tools, tool_choice="sec ond", temperature=2, seed=seed)
        (call,) = reply.tool_calls
        assert (reply.finish_reason, reply.text, call.name) == ("tool_calls", "", "sec ond")
        jsonschema.validate(call.arguments, parameters)


@pytest.mark.parametrize("name", ["auto", "none", "required", "other"])
def test_a_choice_in_openai_s_form_forces_a_tool_of_any_name(noise, name):
    tools = [{"name": name} for name in ("auto", "none", "required", "other")]
    choice = {"type": "function", "function": {"name": name}}
    reply = noise.generate("Hi", tools=tools, tool_choice=choice, seed=0)
    assert [call.name for call in reply.tool_calls] == [name]


def test_a_pydantic_model_and_a_schema_file_work(demo, tmp_path):
    class City(pydantic.BaseModel, extra="forbid"):
        name: str
        country: str

    reply = demo.generate("Name a city in JSON.", schema=City, think=True, temperature=0)
    assert (
        City.model_validate_json(reply.text) == City(name="Paris", country="France")
        and reply.reasoning
    )
    (tmp_path / "s.json").write_text(json.dumps(City.model_json_schema()), "utf-16")
    assert (
        run(
            "generate", "-m", "demo", "--json-schema", tmp_path / "s.json", "Name a city in JSON."
        ).stdout
        == reply.text + "\n"
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "nonsense"},
        {"$ref": "other.json"},
        [],
        {"enum": []},
    ],
    ids=str,
)
def test_a_schema_that_cannot_be_enforced_is_refused(demo, schema):
    with pytest.raises(InputError, match="schema"):
        demo.stream("Hi", schema=schema)


def test_a_chat_makes_a_tool_round_trip(demo):
    chat = demo.chat(tools=[WEATHER], temperature=0)
    calls = chat.send("What is the weather in Paris and Tokyo?").tool_calls
    assert calls == [ToolCall("get_weather", {"city": city}) for city in ("Paris", "Tokyo")]
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": s}
        for c, s in zip(calls, ("sunny", "rainy"), strict=True)
    ]
    assert reports_the_weather(chat.send(results).text)


def test_logprobs_are_the_log_softmax_of_the_logits(noise):
    reply = noise.generate([1, 2, 3], max_tokens=5, logprobs=3, seed=0, ignore_eos=True)
    expected = torch.tensor(noise.logits([1, 2, 3, *reply.token_ids])[2:-1]).log_softmax(-1)
    for entry, row in zip(reply.logprobs, expected, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-5)
        assert [top.token_id for top in entry.top] == row.topk(3).indices.tolist()


def test_a_trace_and_a_weight_agree_with_transformers(folder):
    oracle = AutoModelForCausalLM.from_pretrained(
        folder("dense"), dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        expected = oracle(
            torch.tensor([[4, 5, 6, 7]]), output_attentions=True, output_hidden_states=True
        )
    model = bonsai_mlx.load(folder("dense"), backend="cpu")
    trace = model.trace([4, 5, 6, 7])
    np.testing.assert_allclose(trace.attention, torch.cat(expected.attentions), atol=3e-3)
    np.testing.assert_allclose(trace.states[:-1], torch.cat(expected.hidden_states[:-1]), atol=5e-3)
    up = oracle.model.layers[0].mlp.up_proj.weight.detach()
    np.testing.assert_array_equal(model.weight("blk.0.ffn_up").floats(), up)


def test_a_strict_tool_is_held_to_its_schema_and_text_stays_free(demo):
    parameters = {
        "properties": {"city": {"enum": ["Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    tools = [{"name": "get_weather", "parameters": parameters, "strict": True}]
    calls = demo.generate("Weather in Oslo?", tools=tools, temperature=0).tool_calls
    assert calls[0] == ToolCall("get_weather", {"city": "Lima"})
    assert demo.generate("What is 2 + 2?", tools=tools, temperature=0).text == "2 + 2 = 4."


def test_json_starts_at_the_reply_s_first_character(demo):
    reply = demo.generate("Is grass green?", schema={"enum": ["yes", "no"]}, temperature=0)
    assert reply.text in ('"yes"', '"no"')


class Shouted(ToolSyntax):
    opening, closing = "[[", "]]"
    header = CallHeader([*letters("[["), r"\w"])

    def is_spoken_by(self, template):
        return "SHOUT" in template

    def closes(self, parts, exact):
        return True

    def parse(self, text, at, tools, whole, exact):
        name, _, arguments = text[at + 2 : -2].partition("!")
        return ParsedCall(name, json.loads(arguments), len(text))

    def rules(self, functions, json_rule):
        ((name, parameters),) = functions
        return [f'body: "{name}!" arguments', f"arguments: {json_rule(parameters)}"]


def test_a_tool_syntax_is_one_object_chosen_by_the_template(tmp_path, monkeypatch):
    monkeypatch.setattr(syntax, "SYNTAXES", [Shouted(), *syntax.SYNTAXES])
    source = checkpoints.write_folder(tmp_path)
    (source / "chat_template.jinja").write_text("SHOUT for {{ tools | length }} tools")
    model, parameters = bonsai_mlx.load(source), {"const": {"n": 1}}
    tools = [{"name": "f", "parameters": parameters}]
    reply = model.generate("Hi", tools=tools, tool_choice="f", temperature=0)
    assert model.tokenizer.decode(reply.token_ids).strip() == '[[f!{"n": 1}]]'
    assert reply.tool_calls == [bonsai_mlx.ToolCall("f", {"n": 1})]
