"""The translator as a whole: random kernels compute what the host's compiler makes of them."""

import numpy as np
import pytest

from tests.backends.vulkan.devices import CheckedDevice, run_kernel
from tests.backends.vulkan.random_kernels import THREADS, RandomKernel


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(scope="module")
def devices(kernels):
    """With 1 lane, as on a GPU whose subgroups have 64, every shuffle goes through memory."""
    return CheckedDevice(kernels), CheckedDevice(kernels, lanes=1, sets_lanes=False)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_a_random_kernel_gives_the_host_s_results(seed, kernels, devices):
    kernel, device = RandomKernel(seed), devices[seed % 4 == 3]
    (kernels / f"random{seed}.cu").write_text(kernel.for_vulkan())
    on_host = kernel.on_host(kernels)
    for x in np.random.default_rng(seed).integers(2**32, size=(8, 3 + THREADS), dtype=np.uint32):
        found = run_kernel(device, f"random{seed}", THREADS, THREADS, [x], ((THREADS,), "uint32"))
        np.testing.assert_array_equal(found, on_host(x))
