"""Numbers that are held to bounds."""

import json
import random

import jsonschema
import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx import InputError
from tests.text.scripted import SMALL, saying, write_model, xml_call

HALF = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}


@pytest.fixture(scope="module")
def noise(folder):
    return bonsai_mlx.load(folder(), backend="cpu", threads=1)


def test_an_exclusive_bound_is_never_the_reply_or_an_argument(noise, tmp_path):
    reply = noise.generate("Hi", schema=HALF, logits_processors=[saying("0")], seed=0)
    assert 0 < json.loads(reply.text) <= 0.5
    hybrid = bonsai_mlx.load(write_model(tmp_path, SMALL), backend="cpu", threads=1)
    tool = {"name": "f", "parameters": {"properties": {"x": HALF}}, "strict": True}
    for said, is_kept in [("0", False), ("0.25", True)]:
        say = [saying(xml_call(x=said))]
        reply = hybrid.generate(
            "Hi", tools=[tool], think=False, logits_processors=say, max_tokens=70
        )
        assert ([call.arguments for call in reply.tool_calls] == [{"x": float(said)}]) == is_kept


@pytest.mark.parametrize(
    ("bounds", "texts"),
    [
        ({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, ["0.9", "0.99", "0.000001"]),
        ({"minimum": 0.1, "maximum": 0.125}, ["0.1", "0.12", "0.125"]),
        ({"minimum": -2.75, "exclusiveMaximum": 0}, ["-2.7", "-2", "-0.5"]),
        ({"minimum": -1e308, "maximum": 1e308}, ["0", "-12345.5"]),
        ({"minimum": 0, "exclusiveMinimum": True}, ["0.5", "7"]),
    ],
    ids=str,
)
def test_a_number_within_its_bounds_is_written_as_the_model_wants(noise, bounds, texts):
    schema = {"type": "number"} | bounds
    replies = (noise.generate("Hi", schema=schema, logits_processors=[saying(t)]) for t in texts)
    assert [reply.text for reply in replies] == texts


def test_bounds_that_are_too_far_out_are_refused(noise):
    with pytest.raises(InputError, match=r"beyond ±9e\+17"):
        noise.generate("Hi", schema={"type": "integer", "maximum": -1e19})


def random_bounds(rng):
    """A schema that is built around a number which meets it."""
    step = rng.choice([None, None, None, 1, 3, 0.5])
    is_whole = step != 0.5 and rng.random() < 0.3
    scale = 1 if step or is_whole else rng.choice([1, 0.1, 0.01, 1e-7, 1e-40, 1e9, 1e15])
    inside = rng.choice([0, 1, -1, rng.randint(-120, 120)]) * (step or 1)
    schema = {"type": "integer" if is_whole else "number"} | ({"multipleOf": step} if step else {})
    for keys, sign in [(("minimum", "exclusiveMinimum"), -1), (("maximum", "exclusiveMaximum"), 1)]:
        for key in rng.sample(keys, rng.choice([0, 1, 1, 1, 2])):
            gap = rng.choice([0.25, 0.5, 1, 1, 5, 99.9] + [0] * (key == keys[0]))
            schema[key] = float(f"{(inside + sign * gap) * scale:.12g}")
    jsonschema.validate(float(f"{inside * scale:.12g}"), schema)
    return schema


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 5))]
)
def test_a_reply_within_random_bounds_can_finish_and_then_is_valid(noise, seed):
    rng, (end, *_) = random.Random(seed), noise.tokenizer.end_ids
    ids = {text: noise.tokenizer.encode(text)[0] for text in "-.0123456789"}

    def steering(favourites, patience):
        """Hug a bound, as with 0.000 or 0.999, for some tokens, and then end as soon as can be."""

        def processor(tokens, logits):
            logits = np.zeros_like(logits)
            logits[[ids[text] for text in favourites]] = [20, 30, 30] if len(tokens) < 99 else 0
            logits[end] = 99 if len(tokens) > patience else -99
            return logits

        return [processor]

    for _ in range(25):
        schema = random_bounds(rng)
        for digit, patience in [("0", 1), ("0", 3), ("0", 25), ("9", 25), ("5", 4)]:
            steered = steering([digit, ".", rng.choice("-.")], patience)
            reply = noise.generate([7], schema=schema, logits_processors=steered, seed=seed)
            assert reply.finish_reason == "stop", schema
            jsonschema.validate(json.loads(reply.text), schema)
