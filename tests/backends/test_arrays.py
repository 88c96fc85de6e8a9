"""Each backend's array ops against NumPy's, which the tests of pictures hold to diffusers."""

import mlx.core as mx
import numpy as np
import pytest

from bonsai_mlx import BackendError, registry
from bonsai_mlx.backends.arrays.cpu import CpuArrayOps
from bonsai_mlx.backends.arrays.metal import MetalArrayOps
from bonsai_mlx.backends.arrays.mlx import MlxArrayOps
from bonsai_mlx.backends.arrays.reference import ReferenceArrayOps
from bonsai_mlx.formats.affine import AffineMatrix
from bonsai_mlx.formats.matrix import Matrix
from tests import gpus
from tests.helpers import assert_same_bits
from tests.image.packs import relative_error

PLAIN, TIERS = ReferenceArrayOps(), registry.cpu_tiers()
MAKE_OPS = {
    "cpu": lambda exact: CpuArrayOps(TIERS[0], 2, exact),
    "mlx": lambda exact: MlxArrayOps(),
    "metal": lambda exact: MetalArrayOps(gpus.make_device(thorough=False), exact),
}
METAL = pytest.param("metal", marks=gpus.needs_gpu)
NEAR = 2e-3 if gpus.REAL else 1e-4


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def packed(bits, rows=70, columns=384):
    """Its biases are free, as a 1-bit pack's may turn out to be."""
    codes = np.random.default_rng(0).integers(256, size=(rows, columns * bits // 8), dtype=np.uint8)
    scales = normal(rows, columns // (64 if bits == 4 else 128)).astype("f2").astype("f4")
    codes = codes & ~((codes & 0x55) << 1) if bits == 2 else codes
    return AffineMatrix(bits, codes, scales, normal(*scales.shape, seed=1))


def linear(ops, x, stored):
    with ops.session():
        return ops.floats(ops.linear(ops.array(x), ops.matrix(stored)))


def convolved(ops, x, padding):
    weight = Matrix.dense(normal(5, 9 * x.shape[2]))
    with ops.session():
        return ops.floats(ops.convolve(ops.array(x), ops.matrix(weight), padding))


def attended(ops, count, size, visible=None):
    k, v = (normal(count, 2, size, seed=seed) for seed in (1, 2))
    with ops.session():
        keys = ops.keys([(ops.array(k[s]), ops.array(v[s])) for s in np.s_[:3, 3:]])
        return ops.floats(ops.attend(ops.array(3 * normal(7, 4, size)), keys, visible))


@pytest.mark.parametrize("name", ["cpu", "mlx", METAL])
@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize("tokens", [3, 45])
def test_a_packed_product_is_mlx_s_dequantized_one(name, bits, tokens):
    stored, x = packed(bits), normal(tokens, 384)
    x[0, :32] = 0
    arrays = map(mx.array, (stored.codes.view(np.uint32), stored.scales, stored.biases))
    expected = x @ np.array(mx.dequantize(*arrays, stored.group, bits, stream=mx.cpu)).T
    assert relative_error(linear(MAKE_OPS[name](False), x, stored), expected) < 0.01
    assert relative_error(linear(MAKE_OPS[name](True), x, stored), expected) < NEAR


@pytest.mark.parametrize("name", ["cpu", "mlx"])
def test_convolutions_and_attention_take_awkward_shapes(name):
    ops, x = MAKE_OPS[name](False), normal(3, 300, 7)
    for padding in ((0, 0), (1, 0), (0, 1)):
        assert relative_error(convolved(ops, x, padding), convolved(PLAIN, x, padding)) < NEAR
    for asked in ((5, 32), (131, 128, np.array([1, 2, 63, 64, 65, 130, 131], np.int32))):
        assert relative_error(attended(ops, *asked), attended(PLAIN, *asked)) < NEAR


@pytest.mark.parametrize("tier", TIERS[1:])
def test_attention_has_the_same_bits_on_every_tier(tier):
    first, other = (CpuArrayOps(name, 1) for name in (TIERS[0], tier))
    assert_same_bits(attended(other, 131, 64), attended(first, 131, 64))


@pytest.mark.parametrize(
    ("home", "name", "run"),
    [
        (mx, "quantized_matmul", lambda ops, n: linear(ops, normal(n, 384), packed(2))),
        (mx, "conv2d", lambda ops, n: convolved(ops, normal(3, n, 7), (1, 1))),
        (mx.fast, "scaled_dot_product_attention", lambda ops, n: attended(ops, n, 32)),
    ],
)
def test_the_self_check_sees_a_fault_that_only_large_shapes_have(monkeypatch, home, name, run):
    def faulty(*arrays, **options):
        large = any(600 in array.shape for array in arrays[:2])
        return sound(*arrays, **options) * (0.9 if large else 1)

    sound, ops = getattr(home, name), MlxArrayOps()
    monkeypatch.setattr(home, name, faulty)
    run(ops, 8)
    for _ in range(2):
        with pytest.raises(BackendError, match=r"failed its self-check: .* off by 10%"):
            run(ops, 600)
