"""Every tier's encoder ops give the reference's bits."""

import weakref
from functools import cache

import numpy as np
import pytest

from bonsai_mlx.backends.cpu.backend import CpuBackend
from bonsai_mlx.backends.encoder import HEAD_SIZES, Activation
from bonsai_mlx.backends.reference import ReferenceEncoderOps
from bonsai_mlx.backends.state import PAGE, StateLayout
from bonsai_mlx.formats.matrix import Matrix, QuantType
from bonsai_mlx.formats.synthetic import random_matrix
from tests.helpers import TIERS, assert_same_bits
from tests.random_vision import encoded, random_pixels, random_tower


def cpu_ops(tier, threads=3):
    return CpuBackend(StateLayout(1, 1, 32), tier.removeprefix("cpu:"), threads).encoder_ops()


@cache
def expected(compute, *arguments):
    with np.errstate(over="ignore"):
        return compute(ReferenceEncoderOps(), *arguments)


def check(ops, compute, *arguments):
    assert_same_bits(compute(ops, *arguments), expected(compute, *arguments))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def normalized(ops, width):
    """Rows from zero to far past a float16, some of them far from their mean."""
    x = normal(6, width) * np.float32([[0], [1e-9], [1], [1], [1e6], [1e12]])
    x[3] += 1000
    gain, bias = (ops.upload(vector) for vector in normal(2, width, seed=1))
    return ops.download(ops.layer_norm(ops.upload(x), gain, bias, 1e-6))


def projected(ops, qtype, count):
    """Each activation after a panel and a half, of one and a half runs."""
    matrix, x = random_matrix(qtype, 96, 384, np.random.default_rng(0)), normal(count, 384)
    x *= np.resize(np.float32([1, 30, 0, 1e-9, 1e6]), (count, 1))
    if not qtype.dense:  # The largest integer sums.
        integers = matrix.integers().copy()
        integers[:2], x[0] = [[integers.max()], [integers.min()]], 1
        matrix = Matrix.pack(qtype, integers, matrix.scales)
    weight, x = ops.weight(matrix, normal(96, seed=1)), ops.upload(x)
    plain = ops.linear(x, weight)
    tanh = ops.linear(x, weight, Activation.GELU_TANH)
    erf = ops.linear(x, weight, Activation.GELU_ERF)
    added = ops.linear(x, weight, Activation.GELU_TANH, add=erf)
    return np.hstack([ops.download(y) for y in (plain, tanh, erf, added)])


def attended(ops, heads, size, count):
    """Attention with values past a float16, in memory that an earlier input left full of NaN."""
    qkv, table = normal(count, 3, heads * size), normal(count, size, seed=1)
    qkv[::5, 0] *= 30
    qkv[::7, 2] *= 1e6

    def split(values):
        parts = (slice(start, start + ops.rows) for start in range(0, len(values), ops.rows))
        return [ops.split_heads(ops.upload(values[p]), heads, ops.upload(table[p])) for p in parts]

    held = ops.split_heads(ops.upload(qkv[:1].reshape(1, -1)), heads, ops.upload(table[:1]))
    stale = np.full((2 * PAGE, 3 * heads * size), np.nan, np.float32)
    ops.split_heads(ops.upload(stale), heads, ops.upload(stale[:, :size]))
    pieces = split(qkv.reshape(count, -1))
    keys = ops.join_keys(pieces)
    del held  # It kept the workspace alive.
    return np.concatenate([ops.download(ops.attend(piece, keys)) for piece in pieces])


def tower(ops, qtype):
    return encoded(ops, random_tower(qtype=qtype), random_pixels(1, 3))


def check_encoder_ops(tier):
    """A short check of every kernel, for the tiers that run outside this process."""
    ops = cpu_ops(tier)
    check(ops, normalized, 288)
    check(ops, attended, 4, 72, 71)
    for qtype in (QuantType.INT8, QuantType.F16, QuantType.BF16, QuantType.F32):
        check(ops, projected, qtype, 35)


@pytest.mark.parametrize("tier", TIERS)
def test_layer_norm_matches_the_reference(tier):
    for width in (32, 128, 288, 1152):
        check(cpu_ops(tier), normalized, width)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("qtype", QuantType)
def test_a_linear_layer_matches_the_reference_for_any_count_of_rows(tier, qtype):
    for threads, count in [(1, 1), (3, 7), (1, 35), (3, 35), (2, 137)]:
        check(cpu_ops(tier, threads), projected, qtype, count)


@pytest.mark.parametrize("tier", TIERS)
def test_attention_matches_the_reference_for_every_head_size(tier):
    for size in HEAD_SIZES:
        check(cpu_ops(tier), attended, 4, size, 9)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(
    ("heads", "size", "count"), [(1, 64, 1), (1, 64, 64), (4, 72, 71), (1, 32, 323)]
)
def test_attention_matches_the_reference_on_partial_pages_and_pieces(tier, heads, size, count):
    for threads in (1, 7):
        check(cpu_ops(tier, threads), attended, heads, size, count)


@pytest.mark.parametrize("tier", TIERS)
def test_a_tower_matches_the_reference(tier):
    check(cpu_ops(tier), tower, QuantType.INT8)


def test_results_reuse_memory_and_the_last_one_frees_it():
    ops = cpu_ops("scalar")
    x = ops.upload(normal(32))
    first, second = ops.layer_norm(x, x, x, 0), ops.layer_norm(x, x, x, 0)
    address, slab = second.buffer.ctypes.data, weakref.ref(second.buffer.base)
    assert first.buffer.ctypes.data != address
    del second
    assert ops.layer_norm(x, x, x, 0).buffer.ctypes.data == address
    del first
    assert slab() is None
