"""The hybrid's forward pass, against transformers in float32."""

import numpy as np
import pytest
import torch

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.reference import ReferenceBackend
from bonsai_mlx.backends.step import Span
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.network import Network
from tests import scenarios
from tests.helpers import assert_same_bits, token_ids
from tests.models.oracles import twin
from tests.random_hybrid import random_hybrid

LENGTH = 70


def both_logits(checkpoint):
    ids = token_ids(LENGTH)
    network = Network(checkpoint, ReferenceBackend(checkpoint.config.state))
    with torch.no_grad():
        expected = twin(checkpoint)(torch.tensor([ids])).logits[0].numpy()
    return network.run([Span(0, LENGTH, LENGTH, (0, 1))], ids), expected


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("block", [None, 128], ids=["plain", "rotated"])
def test_without_rounding_the_logits_are_those_of_transformers(unrounded, block, tied):
    ours, expected = both_logits(
        random_hybrid(block=block, gates=block and QuantType.F32, tied=tied)
    )
    assert np.abs(ours - expected).max() < 1e-4 < 0.5 < expected.std()


def test_rounding_costs_a_few_percent():
    ours, expected = both_logits(random_hybrid(block=256, gates=QuantType.F32))
    assert 1e-3 < np.linalg.norm(ours - expected) / np.linalg.norm(expected) < 0.06


def test_splits_and_pending_tokens_change_no_bit(root):
    model = scenarios.checkpoint("rotated hybrid", root)
    steps, lengths = [], [0, 0, 0]
    whole = [
        scenarios.play(model, ReferenceBackend(model.config.state), [[(n, 140, 140)]])
        for n in range(3)
    ]
    for step in scenarios.HYBRID_STEPS:
        for sequence, count, outputs, _, rejected in step:
            stop = lengths[sequence] + count
            steps.append(whole[sequence][stop - outputs : stop])
            lengths[sequence] = stop - rejected
    assert_same_bits(scenarios.expected("rotated hybrid", root), np.concatenate(steps))


def test_a_recurrent_state_that_is_left_to_decay_is_never_subnormal():
    rng = np.random.default_rng(0)
    state, key = rng.normal(size=(1, 128, 128)).astype(np.float32), np.ones((1, 128), np.float32)
    nothing, smallest = np.zeros(1, np.float32), []
    while state.any():
        smallest.append(np.abs(state[state != 0]).min())
        state = arithmetic.delta_update(state, key, key, np.float32([0.3]), nothing)
    assert 2.0**-40 <= min(smallest) < 2.0**-39


def test_softplus_agrees_with_libm():
    x = np.linspace(-39, 60, 100_001, dtype=np.float32)
    np.testing.assert_allclose(arithmetic.softplus(x), np.logaddexp(0, x, dtype=float), rtol=6e-7)
