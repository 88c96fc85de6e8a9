"""Mesa's Vulkan drivers and Khronos's checks, which `scripts/mesa` installs for the tests."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

PREFIX = Path(__file__).parents[1] / "build/mesa"

# The variables that leave a process only the software driver, with subgroups of 8 lanes.
LAVAPIPE = {
    "VK_DRIVER_FILES": str(PREFIX / "share/vulkan/icd.d/lvp_icd.x86_64.json"),
    "LP_NATIVE_VECTOR_WIDTH": "256",
    "MESA_SHADER_CACHE_DIR": str(PREFIX / "cache"),
}
# Those that turn on the validation layers, which write their complaints to stdout.
VALIDATION = {
    # With an older C++ library the layers fail to load, and the loader goes on without a word.
    "LD_PRELOAD": str(PREFIX / "lib/libstdc++.so.6"),
    "VK_LAYER_PATH": str(PREFIX / "share/vulkan/explicit_layer.d"),
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
    "VK_KHRONOS_VALIDATION_REPORT_FLAGS": "error,warn",
    "VK_KHRONOS_VALIDATION_CHECK_SHADERS_CACHING": "false",
}


def need(path=PREFIX / "installed", remedy="scripts/mesa"):
    """Skip a test or its module without a file, except on x86-64 Linux CI, which installs it."""
    if not path.exists():
        if os.environ.get("CI") and (sys.platform, platform.machine()) == ("linux", "x86_64"):
            pytest.fail(f"needs {remedy}")
        pytest.skip(f"needs {remedy}", allow_module_level=True)


def assert_valid(spirv):
    command = [PREFIX / "bin/spirv-val", "--target-env", "vulkan1.3", "-"]
    done = subprocess.run(command, input=spirv, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
