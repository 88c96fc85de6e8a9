"""A model's first start on a GPU: check its kernels, probe the host's shortcuts, and tune."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import numpy as np

from bonsai_mlx.backends.gpu.backend import GpuBackend
from bonsai_mlx.backends.gpu.tuning import timing, tuner
from bonsai_mlx.backends.gpu.tuning.cache import TuningCache
from bonsai_mlx.backends.gpu.tuning.choices import could_be_chosen
from bonsai_mlx.backends.gpu.tuning.fallback import safe_variant, self_check_error
from bonsai_mlx.backends.gpu.tuning.kernel_trace import KernelTrace, TracedAttention
from bonsai_mlx.backends.gpu.tuning.probes import ADVISORY, run_probes
from bonsai_mlx.backends.gpu.tuning.selfcheck import SelfCheck
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.protocol import Forward, Passes
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.base.errors import BackendError

log = logging.getLogger(__name__)


def calibrate(backend: GpuBackend, model: Passes, precisions: Sequence[Precision]) -> None:
    """Give the backend its fastest variant, or raise BackendError if none has the right bits.

    A failure is not remembered, so that one bad moment cannot turn the GPU off for good.
    """
    device = backend.device
    uses = list(KernelTrace(model.forward).uses)
    remembered = TuningCache(backend.name, device, backend.state, uses, precisions)
    check = SelfCheck(device, uses, precisions)
    if variant := _as_variant(remembered.recall(), device.default):
        backend.variant = variant
        device.preload(check.instances(variant))
    else:
        log.info("Checking and tuning the kernels for this model on %s, once.", device.name)
        _examine(backend, model, check)
        remembered.keep(asdict(backend.variant))
    if not (backend.variant.gemm or backend.variant.tensor):
        log.warning("This GPU's matrix unit failed its check, so long prompts will be slower.")
    if not backend.variant.gemv_tokens:
        log.warning("This GPU's kernel for few tokens failed its check, so replies will be slower.")


def writes_in_place(backend: GpuBackend, forward: Forward[Any, Any, Any], bursts: int = 1) -> bool:
    """Whether the pools stay where they are. Looking takes time, so steps run three in a row."""

    def addresses() -> list[int]:
        with backend.device.lock, backend.device.session():
            return list(map(backend.device.address, backend.pools.layers(Precision.F16)))

    with timing.stepping(backend, forward, timing.Workload(1, 1, 0)) as steps:
        next(steps)
        before = addresses()
        return all(list(islice(steps, 3)) and addresses() == before for _ in range(bursts))


def _examine(backend: GpuBackend, model: Passes, check: SelfCheck) -> None:
    probes = run_probes(backend.device)
    if failed := [name for name, ok in probes.items() if not ok and name not in ADVISORY]:
        raise self_check_error(f"this GPU differs from the CPU in {failed[0]}")
    safe = safe_variant(check, backend.device.default)
    shallow = _fewest_layers(model, _attends) or 1  # A hybrid starts with DeltaNets.
    replay = any(replay_works(backend, safe, model.first_layers(shallow + 1)) for _ in range(2))
    if not replay:
        log.info("Replay failed its probe, so each step will be built anew.")
    backend.variant = replace(safe, replay=replay)
    if backend.device.virtual:
        return

    if depth := _fewest_layers(model, lambda survey: survey.bytes_read >= timing.MIN_BYTES):
        backend.variant = tuner.tune(
            backend, model.first_layers(max(depth, shallow)), lambda v: not check.first_fault(v)
        )
    # In a deep model, the last layers are let go of long before the next step reaches them.
    backend.variant = replace(backend.variant, drain=False)
    in_place = writes_in_place(backend, model.forward, bursts=10)
    backend.variant = replace(backend.variant, drain=not in_place)


def _attends(survey: KernelTrace) -> bool:
    return any(isinstance(use, TracedAttention) for use in survey.uses)


def _fewest_layers(model: Passes, enough: Callable[[KernelTrace], bool]) -> int | None:
    """None if all of them are not enough."""
    depth, read = 1, 0
    while (survey := KernelTrace(model.first_layers(depth))).bytes_read > read:
        if enough(survey):
            return depth
        depth, read = depth + 1, survey.bytes_read
    return None


def replay_works(backend: GpuBackend, variant: Variant, forward: Forward[Any, Any, Any]) -> bool:
    def logits(replay: bool) -> bytes:
        backend.variant = replace(variant, replay=replay)
        with timing.stepping(backend, forward, timing.Workload(1, 1, 0)) as steps:
            return np.array(list(islice(steps, 3))).tobytes()

    expected = logits(replay=False)
    try:
        return logits(replay=True) == expected and writes_in_place(backend, forward)
    except BackendError:
        return False


def _as_variant(stored: Any, usual: Variant) -> Variant | None:
    """Only values that we could have written are believed."""
    if not isinstance(stored, dict) or stored.keys() != asdict(usual).keys():
        return None
    believable = all(could_be_chosen(setting, value, usual) for setting, value in stored.items())
    return Variant(**stored) if believable else None
