"""Which backends make pictures, and the order in which `auto` tries them."""

from bonsai_mlx import registry
from bonsai_mlx.backends.arrays.protocol import ArrayOps
from bonsai_mlx.backends.arrays.reference import ReferenceArrayOps
from bonsai_mlx.base.errors import BackendError

_PREFERENCES = ("metal", "mlx", "cpu", "reference")


def candidates(backend: object) -> list[str]:
    """Away from a Mac's GPU, MLX is a hundred times slower than our kernels."""
    if backend == "auto":
        on_gpu = not registry.BACKENDS["metal"].why_not()
        return [name for name in _PREFERENCES if on_gpu or name not in ("metal", "mlx")]
    names = [name for name in registry.entries() if name.partition(":")[0] in _PREFERENCES]
    if backend not in names:
        raise BackendError(
            f"There is no backend {backend!r:.40} for pictures. Use auto, {', '.join(names)}."
        )
    registry.usable(str(backend))
    return [str(backend)]


def make_kit(name: str, threads: int, exact: bool) -> ArrayOps:
    match registry.usable(name):
        case registry.Cpu(tier):
            from bonsai_mlx.backends.arrays.cpu import CpuArrayOps

            return CpuArrayOps(tier or registry.cpu_tiers()[0], threads, exact)
        case registry.Gpu() as gpu:
            from bonsai_mlx.backends.arrays.metal import MetalArrayOps

            return MetalArrayOps(gpu.device, exact)
        case registry.Mlx():
            from bonsai_mlx.backends.arrays.mlx import MlxArrayOps

            return MlxArrayOps()
    return ReferenceArrayOps()
