"""`python -m tests.emulator ARGS` runs `bonsai-mlx ARGS` with emulated GPUs. `auto` takes Metal.

The Mac has an M5's tensor unit, unless the first argument is --no-tensor-unit.
"""

import sys
from functools import partial

from bonsai_mlx import registry
from bonsai_mlx.cli.main import main
from tests.emulator.device import Emulator
from tests.emulator.driver import EmulatedCard

tensor = sys.argv[1:2] != ["--no-tensor-unit"]
registry.BACKENDS["metal"] = registry.GpuEntry(
    "metal", partial(Emulator, tensor=tensor, thorough=False)
)
registry.BACKENDS["cuda"] = registry.GpuEntry("cuda", EmulatedCard)
main(sys.argv[1:] if tensor else sys.argv[2:])
