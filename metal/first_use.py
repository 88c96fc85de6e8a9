"""Checks and tunes the kernels once for each chip, macOS, MLX and version of the kernels."""

import hashlib
import json
import logging
import platform
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import mlx.core as mx

from bonsai_mlx import machine
from bonsai_mlx.backends.selfcheck import first_difference
from bonsai_mlx.errors import BackendError, BonsaiError
from bonsai_mlx.files import atomic_write, read_json
from bonsai_mlx.formats.matrix import Kind
from bonsai_mlx.metal import source
from bonsai_mlx.metal.backend import MetalBackend
from bonsai_mlx.metal.gpu import Gpu
from bonsai_mlx.metal.ops import Variant
from bonsai_mlx.metal.probes import ADVISORY, run_probes
from bonsai_mlx.metal.tuning import CHOICES, tune, varied

log = logging.getLogger(__name__)

WITHOUT_MATRIX_UNIT = Variant(gemm_down=0)


def trusted_variant(gpu: Gpu, kind: Kind) -> Variant:
    """Return this GPU's fastest variant, or raise BackendError if it cannot give the right bits.

    A failure is not remembered, so that one bad moment cannot turn Metal off for good.
    """
    variant = _remembered(_path(gpu, kind))
    if variant is None:
        log.info("Checking and tuning the Metal kernels for %s; this happens once.", gpu.name())
        variant = examine(gpu, kind)
    if not variant.gemm_down:
        log.warning("This GPU's matrix unit failed its check, so long prompts will be slower.")
    return variant


def examine(gpu: Gpu, kind: Kind) -> Variant:
    """Check, tune and remember, whatever was remembered before."""
    path = _path(gpu, kind)
    with suppress(OSError):
        path.unlink()
    failed = [name for name, ok in run_probes(gpu).items() if not ok and name not in ADVISORY]
    if failed:
        raise _distrust(f"this GPU differs from the CPU in {failed[0]}")
    if fault := check(gpu, kind, WITHOUT_MATRIX_UNIT):
        raise _distrust(fault)

    safe = WITHOUT_MATRIX_UNIT if check(gpu, kind, Variant()) else Variant()
    try:
        fastest = tune(gpu, kind, safe)
    except BackendError:
        fastest = safe
    variant = safe if fastest == safe or check(gpu, kind, fastest) else fastest
    with suppress(OSError, BonsaiError):  # Without a cache, the next start checks again.
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps(asdict(variant)).encode())
    return variant


def check(gpu: Gpu, kind: Kind, variant: Variant) -> str | None:
    """Describe the first fault of a variant, if it has one."""
    return first_difference(lambda config: MetalBackend(config, gpu, variant), kind)


def _distrust(fault: str) -> BackendError:
    return BackendError(
        f"The Metal kernels failed their self-check: {fault.rstrip('.')}. "
        "Use --backend cpu, and please report the output of `bonsai-mlx doctor`."
    )


def _path(gpu: Gpu, kind: Kind) -> Path:
    key = (gpu.name(), platform.platform(), mx.__version__, source.version())  # type: ignore[attr-defined]
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    return machine.cache_folder() / f"metal-{kind.label}-{digest}.json"


def _remembered(path: Path) -> Variant | None:
    known = [Variant()]
    for choices in CHOICES.values():
        known = [varied(variant, choice) for variant in known for choice in choices]
    known += [replace(variant, gemm_down=0) for variant in known]
    try:
        stored = read_json(path)
    except BonsaiError:
        return None
    return next((variant for variant in known if asdict(variant) == stored), None)
