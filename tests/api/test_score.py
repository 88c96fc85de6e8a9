"""`score` and `render`."""

import tracemalloc

import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx import ContextLengthError, InputError
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import start_engine
from tests.helpers import engine_of, token_ids
from tests.random_hybrid import random_hybrid

ASKED = [{"role": "user", "content": "What is 2 + 3?"}]


def expected(model, prompt, continuation):
    logits = model.logits(prompt + continuation)[len(prompt) - 1 : -1].astype(np.float64)
    return logits[range(len(logits)), continuation] - np.logaddexp.reduce(logits, axis=1)


@pytest.mark.parametrize(("before", "length"), [(1, 1), (128, 1), (100, 200), (3, 0)])
def test_scores_are_those_of_the_logits(demo, before, length):
    prompt, continuation = token_ids(before, seed=1), token_ids(length, seed=2)
    scores = demo.score(prompt, continuation)
    assert scores.shape == (length,)
    np.testing.assert_allclose(scores, expected(demo, prompt, continuation), atol=1e-9)


def test_text_is_taken_as_it_is_and_messages_get_the_template(demo):
    encode, answer = demo.tokenizer.encode, "2 + 3 = 5.<|im_end|>"
    plain = demo.score("The sky is", " blue")
    np.testing.assert_allclose(plain, expected(demo, encode("The sky is"), encode(" blue")))
    right = demo.score(ASKED, answer)
    assert right.sum() > -0.1 > demo.score(ASKED, answer.replace("5", "6")).sum()
    for same in (
        demo.score(demo.render(ASKED), answer),
        demo.score("What is 2 + 3?", answer, raw=False),
    ):
        np.testing.assert_array_equal(same, right)


def test_a_prompt_is_computed_once_for_all_its_continuations(demo, monkeypatch):
    prompt, network, computed = token_ids(500, seed=3), engine_of(demo).network, []
    first, start = demo.score(prompt, [5, 6]), network.start
    monkeypatch.setattr(network, "start", lambda *a: computed.extend(a[1]) or start(*a))
    demo.score(prompt, [7, 8])
    assert computed == [prompt[-1], 7]
    np.testing.assert_array_equal(demo.score(prompt, [5, 6]), first)


def test_a_long_text_s_logits_are_never_held_together(folder):
    model = bonsai_mlx.load(folder(vocab_size=8000), backend="cpu")
    tracemalloc.start()
    model.score([1], token_ids(1000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 8000 * 4 / 3


def test_what_cannot_be_scored_is_explained(demo):
    with pytest.raises(InputError, match="prompt is empty"):
        demo.score("", "Hi")
    with pytest.raises(InputError, match="no option 'temperature'"):
        demo.score("Hi", "Hi", temperature=0.5)
    with pytest.raises(InputError, match="not a token id"):
        demo.score("Hi", [-1])
    with pytest.raises(ContextLengthError, match="4,097 tokens"):
        demo.score([1] * 4000, [1] * 97)


def test_a_rendered_prompt_gives_the_same_reply_when_it_is_sent_raw(demo):
    options = {"system": "Be brief.", "think": True}
    text = demo.render(ASKED, **options)
    assert text.startswith("<|im_start|>system\nBe brief.")
    same = {"temperature": 0, "fingerprint": True}
    raw, templated = demo.generate(text, raw=True, **same), demo.generate(ASKED, **options, **same)
    assert raw.logits_sha256 == templated.logits_sha256


def test_a_hybrid_scores_each_continuation_from_the_same_state():
    model = bonsai_mlx.Model(start_engine(random_hybrid(), LoadSettings(backend="cpu")))
    prompt, continuations = token_ids(150), [[5, 6], [7, 8, 9], [5, 6]]
    scores = [model.score(prompt, continuation) for continuation in continuations]
    for found, continuation in zip(scores, continuations, strict=True):
        np.testing.assert_allclose(found, expected(model, prompt, continuation), atol=1e-9)
