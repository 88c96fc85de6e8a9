"""The reference's building blocks, against exact arithmetic and libm."""

import ctypes
import ctypes.util
from dataclasses import replace

import numpy as np
import pytest

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.models.qwen3 import Qwen3Config
from bonsai_mlx.models.rope import Yarn

BONSAI = Qwen3Config(
    "qwen3", 28, 2048, 6144, 16, 8, 128, 151669, 32768, True, 1e-6, 1e6, Yarn(4, 8192)
)


def test_fma_rounds_once():
    fmaf = ctypes.CDLL(ctypes.util.find_library("m")).fmaf
    fmaf.restype, fmaf.argtypes = ctypes.c_float, [ctypes.c_float] * 3
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, 4000)).astype(np.float32)
    # Products that lie half way between two floats, plus a speck that float64 loses.
    a[:2000], b[:2000] = (rng.integers(4096, 5792, (2, 2000)) | 1) * rng.choice([-1, 1], (2, 2000))
    c[:2000] *= 1e-12

    expected = np.array([fmaf(*operands) for operands in zip(a, b, c, strict=True)], np.float32)
    np.testing.assert_array_equal(arithmetic.fma(a, b, c), expected)
    assert np.any((a.astype(np.float64) * b + c).astype(np.float32) != expected)


def test_exp_is_accurate_and_then_zero():
    x = np.linspace(-40, 0, 100_001, dtype=np.float32)
    np.testing.assert_allclose(arithmetic.exp(x), np.exp(x.astype(np.float64)), rtol=3e-7)
    assert arithmetic.exp(np.float32([0, -40.01, -np.inf])).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("changes", "middle", "last"),
    [
        ({}, 3.886771e-3, 3.102344e-7),
        ({"rope_base": 5e6}, 1.691410e-3, 6.362699e-8),
        ({"yarn": Yarn(4, 16384)}, 4.631046e-3, 3.102344e-7),
    ],
    ids=["1.7b", "4b", "8b"],
)
def test_rope_has_the_published_frequencies(changes, middle, last):
    rope = replace(BONSAI, **changes).make_rope()
    np.testing.assert_allclose(rope.frequencies[[24, 63]], [middle, last], rtol=1e-6)
    assert rope.magnitude == pytest.approx(1.138629, rel=1e-6)


def test_rope_tables_agree_with_libm_at_any_position():
    rope, positions = BONSAI.make_rope(), [0, 1, 63, 64, 4097, 65535]
    angles = np.outer(positions, rope.frequencies.astype(np.float64))
    expected = np.hstack([np.cos(angles), np.sin(angles)]) * rope.magnitude
    np.testing.assert_allclose(rope(positions), expected, atol=7e-8)
