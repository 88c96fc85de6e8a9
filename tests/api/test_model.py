"""The Python interface, mostly on the demo model."""

import json
import sys
import tomllib
from dataclasses import replace

import numpy as np
import psutil
import pytest

import bonsai_mlx
from bonsai_mlx import BackendError, ContextLengthError, InputError, ModelError
from bonsai_mlx.base import machine
from bonsai_mlx.convert import convert
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import start_engine
from bonsai_mlx.engine.options import Options
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.hub.sources import DEMO
from bonsai_mlx.models.loading.synthetic import random_checkpoint
from bonsai_mlx.models.published_shapes import SHAPES
from tests.checkpoints import ROOT, tokenizer, write_folder
from tests.helpers import engine_of, token_ids

CORPUS = tomllib.loads((ROOT / "scripts/demo/corpus.toml").read_text())
SKY = "Air scatters blue light more than red light, so blue reaches your eyes from the whole sky."


def test_the_demo_is_small_and_knows_what_it_was_taught(demo):
    assert DEMO.stat().st_size <= 2_000_000
    taught = {question: fact["answer"] for fact in CORPUS["facts"] for question in fact["ask"]}
    for country, city in CORPUS["capitals"].items():
        taught[f"What is the capital of {country}?"] = f"The capital of {country} is {city}."
    assert {q: demo.generate(q, temperature=0).text for q in taught} == taught


@pytest.mark.parametrize("question", ["Who was Napoleon?", "How do vaccines work?", "asdf qwerty"])
def test_the_demo_says_that_it_is_a_toy(demo, question):
    assert demo.generate(question, temperature=0).text == CORPUS["fallback"]


def test_reasoning_is_kept_apart_from_the_answer(demo):
    reply = demo.generate("What is 2 + 3?", think=True, temperature=0)
    assert (reply.reasoning, reply.text) == ("I add 2 and 3, and get 5.", "2 + 3 = 5.")
    assert demo.generate("What is 2 + 3?", temperature=0).reasoning is None


def test_pieces_join_to_the_reply_even_inside_a_character(demo):
    pieces = list(
        demo.stream([{"role": "user", "content": "Say bonsai in Japanese."}], temperature=0)
    )
    reply = pieces[-1].reply
    assert "".join(piece.text for piece in pieces) == reply.text == "In Japanese it is 盆栽 🌳"
    assert demo.tokenizer.decode(reply.token_ids) == reply.text
    assert sum(not piece.text for piece in pieces) > 3

    cut = demo.generate(
        "Say bonsai in Japanese.", temperature=0, max_tokens=len(reply.token_ids) - 1
    )
    assert (cut.text, cut.finish_reason) == ("In Japanese it is 盆栽 \ufffd", "length")


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("ue lig", "Air scatters bl"),
        (["sky", "red"], SKY.split("red")[0]),
        ("sky.!", SKY),
        ("A", ""),
    ],
)
def test_a_stop_string_ends_the_text_just_before_it(demo, stop, text):
    reply = demo.generate("Why is the sky blue?", temperature=0, stop=stop)
    assert (reply.text, reply.finish_reason) == (text, "stop")


def test_a_seed_repeats_a_reply_and_no_seed_does_not(folder):
    model = bonsai_mlx.load(folder())
    options = {"temperature": 1, "max_tokens": 20, "ignore_eos": True}
    replies = [
        model.generate("Hi", seed=seed, **options).token_ids for seed in (1, 2, 1, 0, 0, None, None)
    ]
    assert replies[0] == replies[2] and replies[3] == replies[4]
    assert len(set(map(tuple, replies))) == 5


def test_the_model_s_own_sampling_defaults_apply(tmp_path):
    (write_folder(tmp_path) / "generation_config.json").write_text('{"top_k": 1}')
    model = bonsai_mlx.load(tmp_path)
    greedy = model.generate("Hi", temperature=0, max_tokens=20).token_ids
    assert model.generate("Hi", temperature=5, max_tokens=20).token_ids == greedy


def test_the_context_is_never_overrun_in_silence(folder):
    model = bonsai_mlx.load(folder(), context=256)
    reply = model.generate(token_ids(255), ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (1, "length")
    for length in (256, 1000):
        with pytest.raises(ContextLengthError, match=f"{length:,} tokens.*holds 256"):
            model.stream(token_ids(length))


def test_two_open_streams_do_not_disturb_each_other(demo):
    first, second = (
        demo.stream(q, temperature=0) for q in ("Why is the sky blue?", "Count to ten.")
    )
    texts = [next(first).text, next(second).text]
    assert texts[0] + "".join(p.text for p in first) == SKY
    assert (texts[1] + "".join(p.text for p in second)).endswith("nine, ten.")


def test_logits_have_a_row_for_each_token(demo):
    rows = demo.logits(np.array([1, 2, 3]))
    assert (rows.shape, rows.dtype) == ((3, len(demo.tokenizer)), np.float32)
    assert demo.logits([]).shape == (0, len(demo.tokenizer))
    with pytest.raises(InputError, match=r"tokenizer\.encode"):
        demo.logits("Hello")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        (None, {}, "must be text"),
        ([768], {}, "not a token id"),
        (["a", "b"], {}, "Message 1"),
        ([{"role": "wizard", "content": "x"}], {}, "wizard"),
        ("Hi", {"temprature": 1}, "Did you mean 'temperature'"),
        ("Hi", {"temp": 1}, "Did you mean 'temperature'"),
        ("Hi", {"stream": True}, "This call takes max_tokens"),
        ("Hi", {"raw": True, "system": "x"}, "chat template"),
    ],
)
def test_a_wrong_request_is_explained(demo, prompt, options, message):
    with pytest.raises(InputError, match=message):
        demo.generate(prompt, **options)


@pytest.mark.parametrize("path", [None, 3, b"bytes", "nul\0"])
def test_what_is_no_path_is_explained_wherever_a_path_is_taken(demo, path):
    uses = [demo.chat().save, demo.chat().load, lambda out: convert("demo", out, "q2_0")]
    for use in [*uses, lambda file: bonsai_mlx.load("demo", tokenizer=file or 0)]:
        with pytest.raises(InputError, match="must be a path"):
            use(path)


def test_a_chat_saves_whatever_it_loaded_and_refuses_what_is_not_json(demo, tmp_path):
    path, chat = tmp_path / "chat.json", demo.chat()
    messages = [{"role": "user", "content": "é", "name": "\ud800"}]
    path.write_text(json.dumps(messages))
    chat.load(path)
    chat.save(path)
    chat.messages[0]["name"] = {1, 2}
    with pytest.raises(InputError, match="not JSON"):
        chat.save(path)
    assert json.loads(path.read_bytes()) == messages


def test_the_context_shrinks_to_fit_memory_unless_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 4_000_000)
    assert 1000 < bonsai_mlx.load("demo").context < 2000
    with pytest.raises(ModelError, match=r"4,096 needs 8\.7 MB.*spare 3\.0 MB.*--context"):
        bonsai_mlx.load("demo", context=4096)


def test_a_short_prompt_does_not_pay_for_the_whole_context():
    # The KV cache of the 1.7B model, 3.8 GB when full, beside weights that take next to nothing.
    config = replace(SHAPES["1.7b"], hidden=128, feed_forward=128, vocabulary=333)
    before = psutil.Process().memory_info().rss
    model = bonsai_mlx.Model(
        start_engine(random_checkpoint("thin", config, QuantType.TERNARY), LoadSettings())
    )
    model.generate(token_ids(10), max_tokens=2)
    assert model.context > 4096 and psutil.Process().memory_info().rss - before < 200e6


def test_without_the_kernels_auto_falls_back_and_says_so(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "bonsai_mlx.backends.cpu._native", None)
    model = bonsai_mlx.load("demo")
    assert model.generate("What is 2 + 2?", temperature=0).text == "2 + 2 = 4."
    assert model.backend == "metal" or "not compiled" in caplog.text
    with pytest.raises(BackendError, match="not compiled"):
        bonsai_mlx.load("demo", backend="cpu")


def test_a_row_that_stands_for_no_token_is_never_chosen(folder):
    model, tokens = bonsai_mlx.load(folder(), backend="cpu"), tokenizer().get_vocab_size()
    spare = dict.fromkeys(range(tokens, len(model.tokenizer)), 100)
    options = {"max_tokens": 20, "seed": 1, "fingerprint": True}
    plain, lured = (
        model.generate("Hi", **options),
        model.generate("Hi", logit_bias=spare, **options),
    )
    assert spare and max(lured.token_ids) < tokens
    assert lured.logits_sha256 == plain.logits_sha256


def test_a_long_chat_renders_only_about_what_fits(folder, monkeypatch):
    model, rendered = bonsai_mlx.load(folder(), backend="cpu"), []
    turn = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    chat, build = model.chat(turn * 3000, max_tokens=1), engine_of(model).generation
    monkeypatch.setattr(
        engine_of(model), "generation", lambda p, o: rendered.append(len(p)) or build(p, o)
    )
    used, one_turn = chat.send("Hello").prompt_tokens, len(build(turn, Options.parse({})).tokens)
    assert model.context - one_turn <= used < model.context
    assert sum(rendered) < len(chat.messages) / 3
    rendered.clear()
    chat.send("Hello")
    assert len(rendered) <= 4


@pytest.mark.parametrize("names", [("./typo.gguf", "ternary-1.7b"), ("ternary-4b", "./typo.gguf")])
def test_a_typo_is_found_before_anything_is_downloaded(monkeypatch, names):
    monkeypatch.setattr("bonsai_mlx.hub.repos.fetch_model", lambda *_: pytest.fail("downloaded"))
    with pytest.raises(ModelError, match=r"typo\.gguf"):
        bonsai_mlx.load(names[0], draft=names[1])
