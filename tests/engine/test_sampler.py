import numpy as np
import pytest
import torch
import transformers

from bonsai_mlx import InputError, ModelError
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.sampling.sampler import Sampler, SamplingParams, top_ids


def draws(logits, count, tokens=(), **settings):
    logits = np.float32(logits)
    return [
        Sampler(SamplingParams(seed=n, **settings), 1).sample(logits, tokens) for n in range(count)
    ]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1, 0, 1, 0),
        (0.5, 20, 0.85, 0),
        (2, 5, 1, 0),
        (1.5, 0, 0.6, 0),
        (3, 0, 1, 0.2),
        (2, 8, 0.9, 0.1),
    ],
)
def test_draws_follow_transformers_filters_in_llama_cpp_s_order(temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(1).normal(size=30) * 2
    scores = torch.tensor(logits)[None]
    for warper in (
        transformers.TopKLogitsWarper(top_k or 30),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    expected = (scores[0] / temperature).softmax(-1).numpy()

    drawn = draws(logits, 2000, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    shares = np.bincount(drawn, minlength=30) / 2000
    assert not shares[expected == 0].any()
    assert np.all(np.abs(shares - expected) <= 4 * np.sqrt(expected / 2000) + 1e-3)


@pytest.mark.parametrize("count", [1, 20, 148, 149, 5000, 200_000])
def test_top_ids_is_a_stable_sort(count):
    logits = np.random.default_rng(count).integers(3000, size=151_669).astype(np.float32)
    np.testing.assert_array_equal(
        top_ids(logits, count), np.argsort(-logits, kind="stable")[:count]
    )


@pytest.mark.parametrize(
    ("logits", "settings", "expected"),
    [
        ([1, 3, 3, 0], {}, 1),
        ([1, 3, 2, 0], {"logit_bias": {3: 5}}, 3),
        ([4, 1, 3, 0], {"repetition_penalty": 1.5}, 2),
        ([-1, -9, -1.2, -9], {"repetition_penalty": 1.5}, 2),
        ([2.5, 3, 2, 0], {"presence_penalty": 0.6}, 0),  # Token 0 is only in the prompt.
        ([0, 3, 2, 0], {"presence_penalty": 0.6}, 1),
        ([0, 3, 2, 0], {"frequency_penalty": 0.6}, 2),
    ],
)
def test_greedy_choices_with_ties_bias_and_penalties(logits, settings, expected):
    assert draws(logits, 1, [0, 1, 1], temperature=0, **settings) == [expected]


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(ModelError, match="not finite"):
        draws([1, np.nan, 2], 1)


def test_options_beat_their_preset_which_beats_the_model():
    settings = Options.parse({"preset": "code", "top_k": 3}).sampling(
        {"temperature": 0.6, "min_p": 0.1}, 10
    )
    assert (settings.temperature, settings.top_k, settings.min_p) == (0.2, 3, 0.1)


@pytest.mark.parametrize(
    "wrong",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"max_tokens": 0},
        {"max_tokens": True},
        {"seed": "7"},
        {"stop": [""]},
        {"preset": "wild"},
        {"logit_bias": {10: 1}},
        {"repetition_penalty": 0},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        Options.parse(wrong).sampling({}, 10)
