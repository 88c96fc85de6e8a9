"""The `metal` backend."""

from collections.abc import Sequence

import mlx.core as mx

from bonsai_mlx.backends.lazy import LazyBackend
from bonsai_mlx.backends.step import Step
from bonsai_mlx.errors import BackendError
from bonsai_mlx.formats.config import Config
from bonsai_mlx.formats.matrix import Kind, Matrix, common_kind, stack
from bonsai_mlx.metal.gpu import Gpu
from bonsai_mlx.metal.ops import MetalOps, Quantized, Variant
from bonsai_mlx.metal.weights import Weights, upload

MAX_COLUMNS = 32768  # A GEMV's partial sums must fit in 32 kB of threadgroup memory.


def unsupported(kind: Kind) -> BackendError:
    return BackendError(
        f"The Metal kernels take 1-bit and ternary weights, and these are {kind.label}. "
        "Use --backend mlx or cpu."
    )


class MetalBackend(LazyBackend[Quantized, Weights]):
    name = "metal"

    def __init__(self, config: Config, gpu: Gpu, variant: Variant) -> None:
        if config.head_dim % 64:
            raise BackendError(f"Metal needs a head size that 64 divides, not {config.head_dim}.")
        super().__init__(config, overlap=gpu.lazy)
        self._gpu, self._variant = gpu, variant

    def matrix(self, parts: Sequence[Matrix]) -> Weights:
        kind, columns = common_kind(parts), parts[0].columns
        is_table = len(parts) == 1 and parts[0].rows == self.config.vocabulary
        if not (kind.low_bit or (kind.dense and is_table and columns % 128 == 0)):
            raise unsupported(kind)
        if columns > MAX_COLUMNS:
            raise BackendError(f"The Metal kernels take rows of up to {MAX_COLUMNS:,} weights.")
        return upload(stack(parts))

    def ops(self, step: Step, ids: mx.array, pools: list[mx.array]) -> MetalOps:
        return MetalOps(self._gpu, self._variant, self.config, step, ids, pools)
