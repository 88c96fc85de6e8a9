"""Prompts and reasoning under Qwen3.5's two kinds of template."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx import InputError
from bonsai_mlx.engine.engine import sampling_defaults
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.sampling.sampler import Sampler
from bonsai_mlx.models.published_shapes import HYBRID_SHAPES
from bonsai_mlx.text.tokenizer import Tokenizer
from tests.checkpoints import tokenizer
from tests.helpers import WEATHER, run
from tests.random_hybrid import random_hybrid
from tests.text.oracles import CONVERSATION, oracle_for
from tests.text.scripted import LARGE, SMALL, saying, write_model, xml_call

SYSTEM, USER = CONVERSATION[:2]
THOUGHT = "Hm.\n</think>\n\nHello."


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return bonsai_mlx.load(
        write_model(tmp_path_factory.mktemp("small"), SMALL), backend="cpu", threads=1
    )


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return bonsai_mlx.load(
        write_model(tmp_path_factory.mktemp("large"), LARGE), backend="cpu", threads=1
    )


def expected(template, messages, **variables):
    return oracle_for(template).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **variables
    )


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        ({}, {}),
        ({"think": False, "reasoning_effort": "high"}, {"enable_thinking": False}),
        ({"think": True, "reasoning_effort": "none"}, {}),
        ({"reasoning_effort": "none"}, {"enable_thinking": False}),
        ({"thinking_budget": 0}, {"enable_thinking": False}),
        *(({"reasoning_effort": e}, {"reasoning_effort": "low"}) for e in ("minimal", "low")),
        ({"reasoning_effort": "medium"}, {"reasoning_effort": "medium"}),
        *(({"reasoning_effort": e}, {"reasoning_effort": "xhigh"}) for e in ("high", "max")),
        ({"preserve_thinking": False}, {"preserve_thinking": False}),
    ],
    ids=str,
)
def test_options_become_variables_that_the_template_takes(small, large, options, variables):
    tools = [{"type": "function", "function": WEATHER}]
    for model, template in ((small, SMALL), (large, LARGE)):
        ours = model.render(CONVERSATION, tools=tools, **options)
        assert ours == expected(template, CONVERSATION, tools=tools, **variables)


def message(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("given", "taken"),
    [
        ([SYSTEM, message("developer", "b"), USER], [message("system", "Be brief.\n\nb"), USER]),
        ([SYSTEM, USER, message("developer", "b")], [SYSTEM, USER, message("user", "b")]),
        ([SYSTEM], [message("user", "Be brief.")]),
    ],
)
def test_system_messages_are_put_where_the_template_takes_them(small, given, taken):
    assert small.render(given) == expected(SMALL, taken)


def test_a_call_that_was_cut_off_can_be_sent_back(small):
    called = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": '{"city": "Os'}]}
    assert xml_call(arguments='{"city": "Os') in small.render([USER, called, CONVERSATION[-1]])


@pytest.mark.parametrize(
    "extra", [{"content": [{"type": "image_url", "image_url": {"url": "x"}}]}, {"images": ["x"]}]
)
def test_a_picture_is_refused(small, extra):
    with pytest.raises(InputError, match=r"Message 1 has an image, but this model reads only text"):
        small.generate([USER | extra])


def test_it_thinks_by_default_and_a_small_limit_returns_the_reasoning(small):
    reply = small.generate("Hi", logits_processors=[saying(THOUGHT)])
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "Hello.", "stop")
    reply = small.chat().send("Hi", logits_processors=[saying(THOUGHT)], max_tokens=2)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm", "", "length")


def test_a_chat_s_next_prompt_goes_on_from_all_that_the_model_has_seen(small, large):
    def turns(model):
        tool = {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}
        chat, seen = model.chat(system="Be brief.", tools=[tool]), ""
        for turn, said in [
            ("Hi", f"Hm.\n</think>\n\nWait.\n\n{xml_call(a='007', b='[1, null]')}\n{xml_call()}"),
            ([message("tool", "1"), message("tool", "2")], THOUGHT),
            ([message("system", "Be kind."), USER], THOUGHT),
        ]:
            reply = chat.send(turn, logits_processors=[saying(said)])
            prompt = model.render(chat.messages[:-1], tools=[tool])
            yield prompt.startswith(seen)
            seen = prompt + model.tokenizer.decode(reply.token_ids)

    assert list(turns(large)) == [True, True, True]
    assert list(turns(small)) == [True, True, False]  # A new question drops the old reasoning.


@pytest.mark.parametrize("budget", [1, 9, 40])
def test_a_budget_closes_the_reasoning_and_drafts_do_not_change_it(tmp_path, budget):
    source, (closing,) = write_model(tmp_path, SMALL), tokenizer().encode("</think>").ids
    letters = tokenizer().encode("x").ids + tokenizer().encode("z").ids
    options = {"logit_bias": dict.fromkeys(letters, 50), "max_tokens": 50, "seed": 0}
    replies = [
        bonsai_mlx.load(source, backend="cpu", threads=1, draft=draft).generate(
            "Hi", thinking_budget=budget, fingerprint=True, **options
        )
        for draft in ("off", "lookup", source)
    ]
    assert len({(tuple(reply.token_ids), reply.logits_sha256) for reply in replies}) == 1
    assert replies[0].token_ids[budget + 1] == closing
    assert (len(replies[0].reasoning), len(replies[0].text)) == (budget, 48 - budget)


def test_a_budget_goes_with_a_schema_and_one_that_is_not_spent_changes_nothing(small):
    reply = small.generate("Hi", thinking_budget=3, schema={"const": [1]}, seed=0)
    assert reply.reasoning and reply.text == "[1]"
    reply = small.generate("Hi", thinking_budget=6, logits_processors=[saying(THOUGHT)])
    assert small.tokenizer.decode(reply.token_ids) == THOUGHT


def test_qwen3_takes_an_effort_and_a_budget_from_the_command_line():
    flags = ["-m", "demo", "--temp", 0, "--reasoning-effort", "high", "What is 2 + 2?"]
    assert "I add 2 and 2" in run("generate", *flags).stderr
    cut = run("generate", *flags, variables={"BONSAI_THINKING_BUDGET": "3"})
    assert cut.stderr.startswith("I add\n") and cut.stdout.strip()


def settings(prompt, name="model.gguf", title="", own=(), shape=None, rotated=False, **options):
    checkpoint = replace(random_hybrid(), path=Path(name), title=title, sampling=dict(own))
    own_tokenizer = Tokenizer(checkpoint.vocabulary, checkpoint.config.vocabulary)
    if shape:
        rotations = {"output.weight": None} if rotated else {}
        checkpoint = replace(checkpoint, config=HYBRID_SHAPES[shape], rotations=rotations)
    defaults = sampling_defaults(checkpoint, own_tokenizer, own_tokenizer.encode(prompt))
    return Options.parse(options).sampling(defaults, own_tokenizer.size)


@pytest.mark.parametrize(
    ("prompt", "details", "values"),
    [
        ("</think> <think>\n", {}, (1, 0.95, 20, 1)),
        ("<think>\n", {"own": {"temperature": 0.6}}, (0.6, 0.95, 20, 1)),
        ("<think>\n", {"name": "Ternary-Bonsai-2.5-27B-PQ2_0.gguf"}, (1, 0.95, 20, 0)),
        ("<think>\n", {"name": "model.gguf", "title": "Ternary Bonsai 2.5 27B"}, (1, 0.95, 20, 0)),
        ("<think>\n", {"name": "Ternary-Bonsai-2-2B-mlx-2bit"}, (1, 0.95, 20, 1)),
        ("<think>\n\n</think>\n\n", {"own": {"temperature": 1}}, (0.7, 0.8, 20, 1.5)),
        ("<think></think>", {"name": "bonsai2.5-27b.gguf", "top_k": 3}, (0.7, 0.8, 3, 1.5)),
        ("<think></think>", {"presence_penalty": 0}, (0.7, 0.8, 20, 0)),
        ("The capital of France is", {}, (1, 0.95, 20, 0)),
    ],
)
def test_a_hybrid_s_sampling_defaults_follow_its_mode(prompt, details, values):
    found = settings(prompt, **details)
    assert (found.temperature, found.top_p, found.top_k, found.recent_penalty) == values


@pytest.mark.parametrize(
    ("prompt", "details", "values"),
    [
        ("<think>", {"name": "Ternary-Bonsai-2-27B-PQ2_0.gguf"}, (1, 0.05, 0)),
        ("<think>", {"title": "Ternary Bonsai 2.5 27B"}, (1, 0.05, 0)),
        ("<think>", {"shape": "2-27b", "rotated": True}, (1, 0.05, 0)),
        ("<think>", {"shape": "2-27b", "name": "bonsai2-27b"}, (1, 0.05, 0)),
        ("<think></think>", {"shape": "2-27b", "rotated": True}, (0.7, 0, 1.5)),
        ("<think>", {"name": "Bonsai-27B-Q1_0.gguf"}, (0.7, 0, 0)),
        ("<think>", {"shape": "27b"}, (0.7, 0, 0)),
        ("<think></think>", {"shape": "27b"}, (0.7, 0, 0)),
        ("<think>", {"shape": "2-4b", "name": "distilled-from-bonsai-2-27b"}, (1, 0, 1)),
    ],
    ids=str,
)
def test_each_27b_has_its_own_sampling(prompt, details, values):
    found = settings(prompt, **details)
    assert (found.temperature, found.min_p, found.recent_penalty) == values


def test_a_greedy_reply_of_a_hybrid_has_its_penalty_and_plain_text_has_none(small):
    ids = small.tokenizer.encode(small.render("Hi", think=False))
    reply = small.generate("Hi", think=False, temperature=0, max_tokens=30, ignore_eos=True)
    for prompt, made, penalty in [
        (ids, reply.token_ids, 1.5),
        ([7], small.generate([7], temperature=0, max_tokens=30, ignore_eos=True).token_ids, 0),
    ]:
        rows = small.logits(prompt + made)[len(prompt) - 1 : -1, : tokenizer().get_vocab_size()]
        for n, row in enumerate(rows):
            row[(prompt + made[:n])[-64:]] -= penalty
        assert rows.argmax(axis=1).tolist() == made


def test_the_model_s_penalty_covers_64_tokens_and_the_user_s_covers_the_reply():
    def best(tokens, prompt_length, **options):
        sampler = Sampler(settings("<think>", temperature=0, **options), prompt_length)
        return sampler.sample(np.float32([0.5, 0, -9]), tokens)

    assert (best([0] + [2] * 63, 64), best([0] + [2] * 64, 0)) == (1, 0)
    own = {"presence_penalty": 1}
    assert (best([0] + [2] * 63, 64, **own), best([0] + [2] * 64, 0, **own)) == (0, 1)


def test_a_penalty_can_have_a_window_of_its_own():
    def best(**window):
        own = replace(settings("<think>", temperature=0, presence_penalty=1), **window)
        return Sampler(own, 3).sample(np.float32([0.5, 0, -9]), [0, 2, 2])

    assert [best(presence_context_size=size) for size in (None, 2, 3, -1)] == [0, 0, 1, 1]
    assert best(frequency_penalty=1.0, frequency_context_size=3) == 1
