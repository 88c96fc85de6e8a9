"""Trained weights, where the Hub can be reached."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bonsai_mlx
from bonsai_mlx.models.loading.opening import locate
from tests.checkpoints import PROSE
from tests.helpers import mean_kl

FRANCE = "What is the capital of France?"


@pytest.fixture(scope="module")
def smollm():
    try:
        return locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except bonsai_mlx.ModelError as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="module")
def theirs(smollm):
    """The prose's ids, and transformers' logits for the first of them."""
    ids = AutoTokenizer.from_pretrained(smollm).encode(PROSE)
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
        return ids, oracle(torch.tensor([ids[:128]])).logits[0].numpy()


@pytest.mark.parametrize(("quant", "most"), [(None, 1e-4), ("q8_0", 0.01), ("q4_0", 0.5)])
@pytest.mark.slow
def test_smollm2_answers_and_agrees_with_transformers(smollm, theirs, quant, most):
    model, (ids, expected) = bonsai_mlx.load(smollm, backend="cpu", quant=quant), theirs
    assert "Paris" in model.generate(FRANCE, temperature=0, max_tokens=20).text
    assert model.tokenizer.encode(PROSE) == ids
    assert mean_kl(expected, model.logits(ids[:128])) < most
