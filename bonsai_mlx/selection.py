"""Which backends can run here, and which one a model gets."""

import importlib
import logging
import sys
from typing import Any

from bonsai_mlx import machine
from bonsai_mlx.backends.protocol import Backend
from bonsai_mlx.backends.reference import ReferenceBackend
from bonsai_mlx.engine.sampling import check_number
from bonsai_mlx.errors import BackendError
from bonsai_mlx.formats.checkpoint import Checkpoint
from bonsai_mlx.formats.config import Config
from bonsai_mlx.model.network import Network

log = logging.getLogger(__name__)

MAX_THREADS = 1024


def cpu_tiers() -> list[str]:
    """The tiers that run here, fastest first; none if the C kernels were not compiled."""
    try:
        return list(importlib.import_module("bonsai_mlx.backends.cpu._native").tiers())
    except ImportError:
        return []


def same_bits_backends(checkpoint: Checkpoint) -> list[str]:
    """The fast backends here that promise the reference's logits for this model."""
    return [f"cpu:{tier}" for tier in cpu_tiers()]


def thread_count(asked: int | None) -> int:
    if asked is None:
        return machine.performance_cores()
    return check_number("threads", asked, int, 1, MAX_THREADS)


def load_network(checkpoint: Checkpoint, backend: str, threads: int) -> Network:
    """Load on the named backend, or for "auto" on the best one that takes the model."""
    *preferred, last = ["cpu", "reference"] if backend == "auto" else [backend]
    for name in preferred:
        try:
            return Network(checkpoint, create_backend(name, checkpoint.config, threads))
        except BackendError as reason:
            log.warning("Not using the %s backend: %s", name, reason)
    return Network(checkpoint, create_backend(last, checkpoint.config, threads))


def create_backend(name: str, config: Config, threads: int) -> Backend[Any, Any, Any]:
    match str(name).split(":", 1):
        case ["cpu", *tier]:
            return _cpu(config, tier[0] if tier else None, threads)
        case ["reference"]:
            return ReferenceBackend(config)
    raise BackendError(f"There is no backend {name!r:.40}. Use auto, cpu, cpu:TIER or reference.")


def _cpu(config: Config, tier: str | None, threads: int) -> Backend[Any, Any, Any]:
    tiers = cpu_tiers()
    if not tiers:
        compiler = "run `xcode-select --install`" if sys.platform == "darwin" else "install gcc"
        raise BackendError(
            f"The CPU kernels were not compiled. To get them, {compiler} and reinstall bonsai-mlx."
        )
    if tier is not None and tier not in tiers:
        names = ", ".join(f"cpu:{name}" for name in tiers)
        raise BackendError(f"This processor has no tier {tier!r:.40}. It runs {names}.")
    from bonsai_mlx.backends.cpu.backend import CpuBackend

    return CpuBackend(config, tier or tiers[0], threads)
