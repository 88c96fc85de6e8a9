"""Time the Python that builds one Metal decode step of the 1.7B, with and without replay.

python -m scripts.host_time

The script needs no Mac: within an export, MLX builds the real graph nodes on any system.
"""

import statistics
import sys
import time

import mlx.core as mx

from bonsai_mlx.backends.gpu.backend import GpuBackend
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.backends.step import Span, Step
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.metal import KERNELS
from bonsai_mlx.metal.device import MetalDevice
from bonsai_mlx.models.loading.synthetic import random_checkpoint
from bonsai_mlx.models.network import Network
from bonsai_mlx.models.published_shapes import SHAPES

PAGES = (0, 1, 2, 3)


def main() -> None:
    config = SHAPES["1.7b"]
    backend = GpuBackend("metal", config.state, MetalDevice(KERNELS), sys.maxsize)
    network = Network(random_checkpoint("1.7b", config, QuantType.BINARY), backend)
    backend.pools.page_numbers(Precision.F16, PAGES)
    assert backend.device.lazy
    samples: dict[bool, list[float]] = {False: [], True: []}

    def build_steps(x: mx.array) -> mx.array:
        for replay in [False, True] * 10:
            backend.variant = Variant(replay=replay)
            for at in range(192, 256):
                start = time.perf_counter()
                step = Step.of([Span(at, at + 1, 1, PAGES)], network.rope)
                launch = backend.prepare(step, network.model.forward)
                samples[replay].append(time.perf_counter() - start)
                del launch
        return x + 1

    mx.export_function(lambda event: None, build_steps, mx.zeros(1))
    for replay, seconds in samples.items():
        print(f"{'replayed' if replay else 'built':<9}{1e3 * statistics.median(seconds):.2f} ms")


if __name__ == "__main__":
    main()
