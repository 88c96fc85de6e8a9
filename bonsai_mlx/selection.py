"""Which backends can run here, and which one a model gets."""

import importlib
import logging
import sys
from itertools import pairwise
from typing import Any

from bonsai_mlx import machine
from bonsai_mlx.backends.protocol import Backend
from bonsai_mlx.backends.reference import ReferenceBackend
from bonsai_mlx.checks import check_number
from bonsai_mlx.errors import BackendError
from bonsai_mlx.formats.checkpoint import Checkpoint
from bonsai_mlx.model.network import Network

log = logging.getLogger(__name__)

MAX_THREADS = 1024
ROSETTA = (
    "This Python is an x86 program running under Rosetta, which is many times slower and cannot "
    "use MLX. Install an arm64 Python (`uv python install cpython-3.12-macos-aarch64-none`), and "
    "reinstall bonsai-mlx with it."
)


def cpu_tiers() -> list[str]:
    """The tiers that run here, fastest first; none if the C kernels were not compiled."""
    try:
        return list(importlib.import_module("bonsai_mlx.backends.cpu._native").tiers())
    except ImportError:
        return []


def why_no_cpu() -> str | None:
    compiler = "run `xcode-select --install`" if sys.platform == "darwin" else "install gcc"
    problem = (
        f"The CPU kernels were not compiled. To get them, {compiler} and reinstall bonsai-mlx."
    )
    return None if cpu_tiers() else problem


def why_no_mlx() -> str | None:
    try:
        importlib.import_module("mlx.core")
    except ImportError as error:
        package = "mlx" if sys.platform == "darwin" else "mlx[cpu]"
        return f"MLX cannot be imported ({error}). {machine.install_hint(package)}"
    return None


def why_no_metal() -> str | None:
    if machine.under_rosetta():
        return ROSETTA
    if problem := why_no_mlx():
        return problem if sys.platform == "darwin" else "Metal needs a Mac with Apple Silicon."
    from bonsai_mlx.metal import gpu

    return None if gpu.current.available() else "MLX finds no Metal GPU; that needs Apple Silicon."


def _has_metal() -> bool:
    """Elsewhere than on a Mac, only an emulator can be there; so spare MLX's import."""
    possible = sys.platform == "darwin" or "bonsai_mlx.metal.gpu" in sys.modules
    return possible and not why_no_metal()


def same_bits_backends(checkpoint: Checkpoint) -> list[str]:
    """The fast backends here that promise the reference's logits for this model."""
    metal = ["metal"] if _has_metal() and checkpoint.kind.low_bit else []
    return metal + [f"cpu:{tier}" for tier in cpu_tiers()]


def thread_count(asked: int | None) -> int:
    if asked is None:
        return machine.performance_cores()
    return check_number("threads", asked, int, 1, MAX_THREADS)


def backend_names() -> list[str]:
    return ["auto", "metal", "cpu", *(f"cpu:{tier}" for tier in cpu_tiers()), "mlx", "reference"]


def check_backend(name: object) -> None:
    if name not in backend_names():
        _require(why_no_cpu() if str(name).startswith("cpu:") else None)
        raise BackendError(
            f"There is no backend {name!r:.40} here. Use {', '.join(backend_names())}."
        )


def load_network(checkpoint: Checkpoint, backend: str, threads: int, kv: str = "f16") -> Network:
    """Load on the named backend, or for "auto" on the best one that takes the model."""
    check_backend(backend)
    if machine.under_rosetta():
        log.warning(ROSETTA)
    names = [backend]
    if backend == "auto":
        names = ["cpu", "mlx", "reference"]
        if _has_metal() and (checkpoint.kind.low_bit or kv == "f16"):
            names.insert(0, "metal" if checkpoint.kind.low_bit else "mlx")
    for name, following in pairwise(names):
        try:
            return _load(checkpoint, name, threads, kv)
        except BackendError as reason:
            log.warning("Using %s instead of %s. %s", following, name, reason)
    return _load(checkpoint, names[-1], threads, kv)


def _load(checkpoint: Checkpoint, name: str, threads: int, kv: str) -> Network:
    if name == "mlx" and kv != "f16":
        raise BackendError("The mlx backend keeps only an f16 KV cache.")
    network = Network(checkpoint, create_backend(name, checkpoint, threads))
    if name == "metal" and network.backend.asynchronous:
        network.warm_up()
    return network


def create_backend(name: str, checkpoint: Checkpoint, threads: int) -> Backend[Any, Any, Any]:
    match name.split(":", 1):
        case ["metal"]:
            return _metal(checkpoint)
        case ["cpu", *tier]:
            return _cpu(checkpoint, tier[0] if tier else None, threads)
        case ["mlx"]:
            _require(why_no_mlx())
            from bonsai_mlx.backends.stock import StockBackend

            return StockBackend(checkpoint.config)
        case _:
            return ReferenceBackend(checkpoint.config)


def _require(problem: str | None, advice: str = "") -> None:
    if problem:
        raise BackendError(problem + advice)


def _metal(checkpoint: Checkpoint) -> Backend[Any, Any, Any]:
    _require(why_no_metal(), " Use --backend cpu, which gives the same bits.")
    from bonsai_mlx.metal import gpu
    from bonsai_mlx.metal.backend import MetalBackend, unsupported
    from bonsai_mlx.metal.first_use import trusted_variant

    if not checkpoint.kind.low_bit:
        raise unsupported(checkpoint.kind)
    return MetalBackend(
        checkpoint.config, gpu.current, trusted_variant(gpu.current, checkpoint.kind)
    )


def _cpu(checkpoint: Checkpoint, tier: str | None, threads: int) -> Backend[Any, Any, Any]:
    _require(why_no_cpu())
    from bonsai_mlx.backends.cpu.backend import CpuBackend

    return CpuBackend(checkpoint.config, tier or cpu_tiers()[0], threads)
