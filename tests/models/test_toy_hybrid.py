"""What the trained toy hybrid says. scripts/demo/train_hybrid.py made it."""

import pytest

import bonsai_mlx
from bonsai_mlx.engine.speculative.drafter import (
    StepCosts,
)
from bonsai_mlx.engine.speculative.mtp import MtpDrafter
from bonsai_mlx.models.loading.opening import open_checkpoint
from tests.checkpoints import ROOT
from tests.helpers import WEATHER

TOY = ROOT / "tests" / "toy_hybrid.gguf"


@pytest.fixture(scope="module")
def toy():
    return bonsai_mlx.load(TOY, backend="cpu", threads=1)


def test_it_is_built_like_bonsai_2():
    checkpoint = open_checkpoint(TOY)
    assert checkpoint.tensors["blk.0.ssm_out"].layout == "PTQ1_0"
    assert checkpoint.rotations["blk.0.ssm_out"].block == 128
    assert checkpoint.config.value_heads > checkpoint.config.key_heads > 1


@pytest.mark.parametrize(("country", "city"), [("France", "Paris"), ("Japan", "Tokyo")])
def test_it_thinks_unless_told_not_to_and_answers(toy, country, city):
    question = f"What is the capital of {country}?"
    usual, quick = (toy.generate(question, temperature=0, **how) for how in ({}, {"think": False}))
    assert usual.reasoning == f"The question is about {country}. Its capital is {city}."
    assert usual.text == quick.text == f"The capital of {country} is {city}."
    assert not quick.reasoning and usual.finish_reason == "stop"


@pytest.mark.parametrize("word", ["pine", "lantern", "river"])
def test_it_remembers_a_word_across_another_turn(toy, word):
    chat = toy.chat(temperature=0)
    chat.send(f"Remember the word {word}.")
    chat.send("What is the capital of Italy?")
    reply = chat.send("What was the word?")
    assert reply.text == f"The word was {word}." and reply.cached_tokens


@pytest.mark.parametrize(("city", "sky"), [("Paris", "sunny"), ("Berlin", "rainy")])
def test_it_calls_a_tool_in_xml_and_reports_the_result(toy, city, sky):
    """The toy trained too briefly to copy a city's name, and takes most others for Berlin."""
    chat = toy.chat(temperature=0, tools=[WEATHER])
    reply = chat.send(f"What is the weather in {city}?")
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [("get_weather", {"city": city})]
    assert f"<parameter=city>\n{city}\n</parameter>" in toy.tokenizer.decode(reply.token_ids)
    assert chat.send([{"role": "tool", "content": sky}]).text == f"It is {sky} in {city}."


def test_its_draft_layer_guesses_right_and_changes_no_bit(toy, monkeypatch):
    guesses, guess = {}, MtpDrafter.propose

    def recorded(drafter, tokens, count):
        guesses[len(tokens)] = guess(drafter, tokens, count)
        return guesses[len(tokens)]

    monkeypatch.setattr(StepCosts, "best_length", lambda *a: min(a[-1], 1))
    monkeypatch.setattr(MtpDrafter, "propose", recorded)
    reply, plain = (
        model.generate("Count to ten.", temperature=0, fingerprint=True)
        for model in (toy, bonsai_mlx.load(TOY, draft="off"))
    )
    assert reply.text == "One, two, three, four, five, six, seven, eight, nine, ten."
    assert reply.logits_sha256 == plain.logits_sha256
    said = dict(enumerate(reply.token_ids, reply.prompt_tokens))
    right = [guessed == [said.get(place)] for place, guessed in guesses.items()]
    assert len(right) > 8 and sum(right) > 0.8 * len(right)
