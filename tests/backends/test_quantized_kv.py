"""The q8 and q4 KV caches stay near exact attention, whatever the outliers."""

import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.models.decoder import balanced_gains
from tests import checkpoints
from tests.helpers import logits, relative_errors, token_ids

LENGTH = 128


def heads(size, seed=0):
    """Queries, keys and values, each [1 head, LENGTH, size]."""
    return np.random.default_rng(seed).standard_normal((3, 1, LENGTH, size), np.float32)


def attend(q, k, v, precision):
    codes, scales = arithmetic.encode_kv(np.stack([k, v]), precision)
    keys, values = arithmetic.decode_kv(codes, precision)
    positions = np.arange(LENGTH, dtype=np.int32)
    return arithmetic.integer_attention(q, positions, keys, values, scales)[0]


def error(q, k, v, precision):
    scores = np.float64(q[0]) @ k[0].T / np.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max()) * np.tri(LENGTH)
    exact = weights / weights.sum(axis=1, keepdims=True) @ v[0]
    return relative_errors(attend(q, k, v, precision), exact).mean()


@pytest.mark.parametrize("size", [32, 64, 96, 128, 192, 256])
@pytest.mark.parametrize(("precision", "bound"), [(Precision.Q8, 0.015), (Precision.Q4, 0.26)])
def test_integer_attention_is_near_float64s(size, precision, bound):
    """Cells of a quarter of a peak of three deviations err by 0.75 / sqrt(12), which is 0.22."""
    assert bound / 3 < error(*heads(size), precision) < bound


@pytest.mark.parametrize(("precision", "bound"), [(Precision.Q8, 0.04), (Precision.Q4, 0.3)])
def test_an_outlier_in_the_keys_is_spread_over_the_head(precision, bound):
    """Unrotated, five bits would leave most of the other dimensions at their smallest code."""
    q, k, v = heads(128)
    k[..., 5] *= 50
    q[..., 5] /= 50
    assert error(q, k, v, precision) < bound


@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_constant_head_is_spread_too(size):
    assert np.abs(arithmetic.rotate_heads(np.ones(size, np.float32))).max() < 1.42


def test_q4_keeps_keys_within_a_32nd_of_their_peak_and_values_within_an_8th():
    pairs = heads(128)[1:]
    codes, scales = arithmetic.encode_kv(pairs, Precision.Q4)
    rotated = arithmetic.rotate_heads(pairs)
    errors = np.abs(arithmetic.decode_kv(codes, Precision.Q4) * scales[..., None] - rotated)
    shares = errors / np.abs(rotated).max(axis=-1, keepdims=True)
    assert codes.nbytes == pairs.size // 2
    np.testing.assert_allclose(shares.max(axis=(1, 2, 3)), [1 / 32, 1 / 8], rtol=1e-4)


@pytest.mark.parametrize("precision", [Precision.Q8, Precision.Q4])
def test_heads_of_any_magnitude_make_no_subnormal_and_no_infinity(precision):
    magnitudes = 2.0 ** np.random.default_rng(1).integers(-70, 40, (3, 1, LENGTH, 1))
    with np.errstate(all="raise"):
        assert np.isfinite(attend(*heads(64) * np.float32(magnitudes), precision)).all()


@pytest.mark.parametrize("rope_dims", [64, 16])
def test_balanced_gains_keep_every_score(rope_dims):
    rng = np.random.default_rng(0)
    gains = np.float32(rng.lognormal(0, 2, (2, 64)) * rng.choice([-1, 1], (2, 64)))
    gains[0, 3] = gains[1, 40] = gains[:, 63] = 0
    angles = rng.uniform(0, 6, (LENGTH, rope_dims // 2))
    table = np.float32(np.hstack([np.cos(angles), np.sin(angles)]))

    def scores(gains):
        q, k = (
            arithmetic.apply_rope(x.swapaxes(0, 1) * gain, table)[:, 0]
            for x, gain in zip(heads(64)[:2], gains, strict=True)
        )
        return q @ k.T

    assert relative_errors(scores(balanced_gains(*gains, rope_dims)), scores(gains)).max() < 1e-5


@pytest.mark.parametrize("kv", ["q8", "q4"])
def test_an_outlier_in_a_norms_gain_costs_nothing(tmp_path, kv):
    weights = checkpoints.random_weights("dense", checkpoints.CONFIG)
    plain = checkpoints.write_folder(tmp_path / "plain", weights=weights, dtype="f32")
    for layer in range(2):
        weights[f"model.layers.{layer}.self_attn.k_norm.weight"][[5, 37]] *= 100
        weights[f"model.layers.{layer}.self_attn.q_norm.weight"][[5, 37]] /= 100
    planted = checkpoints.write_folder(tmp_path / "planted", weights=weights, dtype="f32")
    exact = bonsai_mlx.load(plain).logits(token_ids(70))
    usual, found = (relative_errors(logits(f, 70, kv=kv), exact).mean() for f in (plain, planted))
    assert 0 < found < 1.2 * usual
