"""exact.h gives C's bits for division, roots, fma and rounding to half."""

import ctypes
import ctypes.util
from itertools import product

import numpy as np
import pytest

from tests.backends.vulkan.devices import CheckedDevice, run_kernel

COUNT = 2**20
# The software driver's estimates are exact, and a GPU's are not. So two copies get worse ones.
SPOILED = """
namespace NAME {
inline float gpu_estimate_reciprocal(float x) { return ::gpu_estimate_reciprocal(x) * FACTOR; }
inline float gpu_estimate_inverse_root(float x) { return ::gpu_estimate_inverse_root(x) * FACTOR; }
#include <exact.h>
}
"""
KERNEL = """
template <int THREADS>
[[kernel]] void operations(const device float *x, const constant int *x_shape, device float *y,
                           uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    uint i = thread_position_in_grid.x, count = x_shape[1];
    float a = x[i], b = x[count + i], c = x[2 * count + i];
    float results[8] = {
        exact::divide(a, b), high::exact::divide(a, b), low::exact::divide(a, b),
        exact::sqrt(a), high::exact::sqrt(a), low::exact::sqrt(a),
        exact::fma(a, b, c), float(exact::to_half(a)),
    };
    for (uint n = 0; n < 8; n++) y[n * count + i] = results[n];
}
"""
EDGES = [0, 1, 2, 0x7FFFFF, 0x800000, 0x800001, 0x33000000, 0x33000001, 0x33800000, 0x387FE000]
EDGES += [0x38800000, 0x3F000000, 0x3F7FFFFF, 0x3F800000, 0x3F800001, 0x3FFFFFFF, 0x40400000]
EDGES += [0x477FEFFF, 0x477FF000, 0x7F000000, 0x7F7FFFFF, 0x7F800000, 0x7FC00000]


@pytest.fixture(scope="module")
def operands():
    """Every triple of edge values, and then random bits, cancellations, ties and subnormals."""
    rng = np.random.default_rng(0)
    bits = rng.integers(2**32, size=(3, 8, COUNT // 8), dtype=np.uint32)
    edges = np.array(list(product([e | s for e in EDGES for s in (0, 2**31)], repeat=3))).T
    bits[:, 0, : edges.shape[1]] = edges
    bits[:, 1:5] &= 0x8FFFFFFF
    bits[:, 1:5] += 0x33000000  # From 2^-25 to 2^7.
    bits[:, 2] &= 0xFFFFF000  # Short mantissas give exact results, and ties.
    bits[:, 3] &= 0xFFFFF800
    bits[0, 5] &= 0x80FFFFFF  # Subnormal operands.
    bits[2, 5] &= 0x81FFFFFF
    bits[1, 5] = bits[1, 5] & 0x83F00000 | 0x3C000000
    a, b, c = floats = bits.view(np.float32)
    c[3:5] = -(a[3:5] * b[3:5])
    bits[2, 4] += rng.integers(3, size=COUNT // 8, dtype=np.uint32)
    return floats.reshape(3, COUNT)


@pytest.fixture(scope="module")
def found(operands, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    factors = {"high": "(1 + 0x8p-23f)", "low": "(1 - 0x8p-23f)"}
    copies = [SPOILED.replace("NAME", name).replace("FACTOR", f) for name, f in factors.items()]
    (folder / "operations.cu").write_text("".join(copies) + KERNEL)
    output = (8, COUNT), "float32"
    return run_kernel(CheckedDevice(folder), "operations", 128, COUNT, [operands], output)


def assert_same(found, expected):
    """Bit for bit, except that all NaNs are alike."""
    bits = [
        np.where(np.isnan(x), -1, x.view(f"u{x.itemsize}").astype(int)) for x in (found, expected)
    ]
    np.testing.assert_array_equal(*bits)


@pytest.mark.slow
def test_the_software_operations_equal_c_s_on_a_million_operands(operands, found):
    a, b, _ = operands
    fmaf = ctypes.CDLL(ctypes.util.find_library("m")).fmaf
    fmaf.argtypes, fmaf.restype = [ctypes.c_float] * 3, ctypes.c_float
    with np.errstate(all="ignore"):
        for row in range(3):
            assert_same(found[row], a / b)
            assert_same(found[3 + row], np.sqrt(a))
        assert_same(found[6], np.array(list(map(fmaf, *operands.tolist())), np.float32))
        assert_same(found[7].astype(np.uint16).view(np.float16), a.astype(np.float16))
