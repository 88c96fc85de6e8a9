"""`--draft mtp`: the drafts are the draft layer's, and no reply changes."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import bonsai_mlx
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import budget_for
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.speculative.drafter import (
    Drafter,
    StepCosts,
    StepLoad,
)
from bonsai_mlx.engine.speculative.mtp import MtpDrafter
from bonsai_mlx.engine.speculative.ngram import NgramDrafter
from bonsai_mlx.models.draft_network import DraftNetwork
from tests.helpers import engine_of, in_memory, token_ids
from tests.models.oracles import twin
from tests.random_hybrid import random_hybrid, use_small_shortlist

MODEL = random_hybrid(block=128, draft_layer=True)
OPTIONS = {"max_tokens": 50, "seed": 1, "ignore_eos": True, "fingerprint": True}


def always_draft(monkeypatch, length):
    monkeypatch.setattr(StepCosts, "best_length", lambda *a: min(a[-1], length))


@torch.no_grad()
def expected_guesses(tokens, count):
    """The draft layer as a transformers model of one layer, reading everything each time."""
    main, own = twin(MODEL.without_draft_layer()), f"blk.{MODEL.config.layers}."
    renamed = {n.replace(own, "blk.0."): t for n, t in MODEL.tensors.items() if own in n}
    renamed["output_norm"] = renamed["blk.0.nextn.shared_head_norm"]
    alone = replace(MODEL.config, layers=1, recurrent=(False,), draft_layer=False)
    table = {"token_embd": MODEL.rotations["token_embd"]}
    layer = twin(replace(MODEL, config=alone, tensors=MODEL.tensors | renamed, rotations=table))
    projection, token_gain, state_gain = (
        torch.tensor(MODEL.read(f"{own}nextn.{x}").floats()) for x in ("eh_proj", "enorm", "hnorm")
    )

    def norm(x, gain):
        return torch.nn.functional.rms_norm(x, gain[0].shape, gain[0], 1e-6)

    states, tokens = main.model(torch.tensor([tokens[:-1]])).last_hidden_state, list(tokens)
    for _ in range(count):
        following = main.model.embed_tokens(torch.tensor([tokens[1:]]))
        joined = torch.cat([norm(following, token_gain), norm(states, state_gain)], dim=-1)
        last = layer.model(inputs_embeds=joined @ projection.T).last_hidden_state[:, -1:]
        yield (logits := main.lm_head(last)[0, 0].numpy())
        states = torch.cat([states, last], dim=1)
        tokens.append(int(logits.argmax()))


@pytest.mark.usefixtures("unrounded")
def test_the_drafts_are_those_of_the_layer_in_transformers(monkeypatch):
    always_draft(monkeypatch, 3)
    found, logits = [], DraftNetwork.logits
    monkeypatch.setattr(DraftNetwork, "logits", lambda *a: found.append(logits(*a)) or found[-1])
    prompt = token_ids(62)  # The drafts cross into a new page.
    reply = in_memory(MODEL, backend="reference").generate(prompt, max_tokens=6, temperature=0)
    for step in (0, 1):
        expected = list(expected_guesses(prompt + reply.token_ids[: step + 1], 3))
        assert np.abs(np.concatenate(found[3 * step :][:3]) - expected).max() < 1e-4


@pytest.fixture
def shortlisted(monkeypatch):
    """Load the model with a shortlist."""
    use_small_shortlist(monkeypatch)
    return partial(in_memory, MODEL, threads=1)


@pytest.mark.parametrize("backend", ["cpu", "reference", "mlx"])
def test_a_shortlist_has_the_whole_head_s_logits_while_the_text_keeps_to_it(shortlisted, backend):
    layer = engine_of(shortlisted(backend=backend))._draft
    state = np.random.default_rng(0).normal(size=(1, MODEL.config.hidden)).astype(np.float32)
    (short,), (whole,) = layer.logits(state, [5, 330, 200]), layer.logits(state, [5, 200, 200])
    listed = [*range(100), *range(326, 333)]
    assert np.isfinite(whole).all() and np.flatnonzero(np.isfinite(short)).tolist() == listed
    np.testing.assert_array_equal(short[listed], whole[listed])


def test_a_shortlist_changes_no_reply(shortlisted, monkeypatch):
    always_draft(monkeypatch, 3)
    prompt = token_ids(70, vocabulary=100)
    plain, fast = (shortlisted(draft=how).generate(prompt, **OPTIONS) for how in ("off", "mtp"))
    assert fast.logits_sha256 == plain.logits_sha256


def test_the_memory_budget_counts_the_shortlist(shortlisted):
    rows = 107 * MODEL.config.hidden // 128 * 34  # Ternary: 34 bytes for each 128 weights.
    assert budget_for(MODEL, LoadSettings()).weights == MODEL.loaded_size() + rows
    plain = MODEL.without_draft_layer()
    assert budget_for(plain, LoadSettings()).weights == plain.loaded_size()


@pytest.mark.parametrize(("length", "kv"), [(0, "f16"), (1, "q8"), (3, "f16"), (7, "q4")])
def test_no_reply_changes_alone_in_a_batch_or_resumed(monkeypatch, length, kv):
    always_draft(monkeypatch, length)
    prompts = [token_ids(count) for count in (1, 60, 200)]
    plain, fast = (in_memory(MODEL, kv=kv, draft=how, threads=1) for how in ("off", "mtp"))
    expected = [reply.logits_sha256 for reply in plain.generate_many(prompts, **OPTIONS)]
    assert [reply.logits_sha256 for reply in fast.generate_many(prompts, **OPTIONS)] == expected
    assert [fast.generate(prompt, **OPTIONS).logits_sha256 for prompt in prompts] == expected


def test_the_mtp_layer_is_the_default_and_otherwise_takes_no_memory():
    usual, other = (engine_of(in_memory(MODEL, draft=how)) for how in (None, "lookup"))
    assert isinstance(usual.generation([1], Options()).drafter, MtpDrafter)
    assert isinstance(other.generation([1], Options()).drafter, NgramDrafter)
    assert other.checkpoint.loaded_size() == random_hybrid(block=128).loaded_size()


def simulated_seconds(right_share, steps=300):
    """For each token, where a step takes 1, a drafted token 0.3 more, and guessing it 0.2."""

    class Simulated(Drafter):
        acceptance, window = MtpDrafter.acceptance, MtpDrafter.window

        def propose(self, tokens, count):
            self.cost.record(0.2)
            spent.append(0.2 * count)
            return [int(rng.random() > right_share) for _ in range(count)]

    rng, costs, drafter = np.random.default_rng(0), StepCosts(1), Simulated()
    tokens, spent = [], []
    while len(tokens) < steps:
        draft = drafter.draft(tokens, costs, StepLoad(1), 7)
        spent.append(1 + 0.3 * len(draft))
        costs.record(len(draft), spent[-1])
        tokens += [0] * (1 + [*draft, 1].index(1))
    return sum(spent) / len(tokens)


def test_rejected_drafts_cost_little_and_accepted_drafts_pay():
    assert all(simulated_seconds(share) < 1.03 for share in (0, 0.2, 0.4, 0.5, 0.6))
    assert simulated_seconds(0.9) < 0.8


def test_a_model_without_the_layer_is_refused():
    with pytest.raises(bonsai_mlx.ModelError, match="has no draft layer"):
        bonsai_mlx.load("demo", draft="mtp")
