"""The product's device on the software driver, with every module passed through spirv-val."""

import os
import subprocess
import sys
from dataclasses import replace

from bonsai_mlx.backends.gpu.backend import GpuBackend
from bonsai_mlx.backends.gpu.geometry import make_call
from bonsai_mlx.metal import KERNELS
from tests import mesa
from tests.checkpoints import ROOT

mesa.need()

import vulkan as vk  # noqa: E402, F401

from bonsai_mlx.backends.vulkan import compiler, driver, memory, queue  # noqa: E402, F401
from bonsai_mlx.backends.vulkan.device import VulkanDevice  # noqa: E402


class CheckedDevice(VulkanDevice):
    def __init__(self, kernels=KERNELS, **gpu_changes):
        super().__init__(kernels, replace(driver.find_gpu(), **gpu_changes))

    def _compile(self, text, instance):
        mesa.assert_valid(compiler.module(text, instance, self.target))
        return super()._compile(text, instance)


def backend_for(model, device, **changes):
    backend = GpuBackend("vulkan", model.config.state, device, sys.maxsize)
    backend.variant = replace(device.default, **changes)
    return backend


def run_kernel(device, name, threads, grid, inputs, output):
    """Launch a kernel whose one constant is THREADS. `output` is its result's shape and type."""
    call = make_call(name, (grid,), threads, [output], THREADS=threads)
    with device.session():
        return device.read(*device.launch(call, [device.upload(x) for x in inputs]))


def in_new_process(function, *arguments, variables):
    """Call a test module's function with other variables, which drivers read only as they load."""
    code = f"from {function.__module__} import *; {function.__name__}(*{arguments!r})"
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done
