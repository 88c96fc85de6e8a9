"""`python -m tests.emulator ARGS` runs `bonsai-mlx ARGS` with the emulator as its GPU."""

from bonsai_mlx.cli.main import main
from bonsai_mlx.metal import gpu
from tests.emulator.device import Emulator

gpu.current = Emulator(thorough=False)
main()
