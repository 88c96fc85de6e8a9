"""A model's first start on a GPU: check its kernels, then time real steps to choose a variant."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import geometric_mean
from typing import Any

import numpy as np

from bonsai_mlx.backends.gpu.backend import GpuBackend
from bonsai_mlx.backends.gpu.tuning import timing
from bonsai_mlx.backends.gpu.tuning.cache import TuningCache
from bonsai_mlx.backends.gpu.tuning.choices import TUNED, choices_for
from bonsai_mlx.backends.gpu.tuning.fallback import safe_variant, self_check_error
from bonsai_mlx.backends.gpu.tuning.kernel_trace import KernelTrace, TracedAttention
from bonsai_mlx.backends.gpu.tuning.probes import ADVISORY, run_probes
from bonsai_mlx.backends.gpu.tuning.progress import with_progress
from bonsai_mlx.backends.gpu.tuning.selfcheck import SelfCheck
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.protocol import Forward, Passes
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.base.errors import BackendError

log = logging.getLogger(__name__)


def calibrate(backend: GpuBackend, model: Passes, precisions: Sequence[Precision]) -> None:
    """Give the backend its fastest variant, or raise BackendError if none has the right bits.

    A failure is not cached, so that one bad moment cannot turn the GPU off for good.
    """
    device = backend.device
    ops = KernelTrace(model.forward).ops
    tuning_cache = TuningCache(backend.name, device, backend.state, ops, precisions)
    check = SelfCheck(device, ops, precisions)
    if variant := tuning_cache.load_variant():
        backend.variant = variant
        device.preload(check.instances(variant))
    else:
        log.info("Checking and tuning the kernels for this model on %s, once.", device.name)
        _check_and_tune(backend, model, check)
        tuning_cache.save_variant(backend.variant)
    if backend.variant.matrix_unit and not (backend.variant.gemm or backend.variant.tensor):
        log.warning("This GPU's matrix unit failed its check, so long prompts will be slower.")
    if not backend.variant.gemv_tokens:
        log.warning("This GPU's kernel for few tokens failed its check, so replies will be slower.")


def writes_in_place(backend: GpuBackend, forward: Forward[Any, Any, Any], bursts: int = 1) -> bool:
    """Whether steps leave the KV pools at their addresses.

    Looking takes time, which could hide a copy, so the steps run in bursts of three.
    """

    def addresses() -> list[int]:
        with backend.device.lock, backend.device.session():
            return [backend.device.address(pool) for pool in backend.pools.layers(Precision.F16)]

    with timing.stepping(backend, forward, timing.Workload(1, 1, 0)) as steps:
        next(steps)
        before = addresses()
        for _ in range(bursts):
            list(islice(steps, 3))
            if addresses() != before:
                return False
        return True


def _check_and_tune(backend: GpuBackend, model: Passes, check: SelfCheck) -> None:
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

    if depth := _fewest_layers(model, lambda trace: trace.bytes_read >= timing.MIN_BYTES):
        backend.variant = tune(backend, model.first_layers(max(depth, shallow)), check)
    # Drop the wait after each step, unless the pools are then copied. This runs the whole model:
    # in a deep model, the last layers are let go of long before the next step reaches them.
    backend.variant = replace(backend.variant, drain=False)
    in_place = writes_in_place(backend, model.forward, bursts=10)
    backend.variant = replace(backend.variant, drain=not in_place)


def tune(backend: GpuBackend, forward: Forward[Any, Any, Any], check: SelfCheck) -> Variant:
    """From the backend's variant, take each choice that is faster and passes the self-check."""
    # A full KV pool is large, so the trial backend has pools only for the layers that are timed.
    state = replace(backend.state, kv_layers=KernelTrace(forward).kv_layers)
    trial = GpuBackend(backend.name, state, backend.device, backend.pools.limit)

    def timed(variant: Variant, workload: timing.Workload) -> float:
        trial.variant = variant
        # Time the precision that a sequence starts in, since each has its own attention kernels.
        return timing.seconds(trial, forward, workload._replace(precision=check.precisions[0]))

    best, default = backend.variant, backend.device.default
    # A setting that has left its default did so to avoid a faulty kernel, which must not run again.
    settings = [name for name in TUNED if getattr(best, name) == getattr(default, name)]
    for setting in with_progress("Tuned %d of %d settings.", settings):
        for choice in choices_for(setting, best):
            challenger = choice.applied(best)
            try:
                gain = geometric_mean(
                    timing.speedup(partial(timed, challenger, w), partial(timed, best, w))
                    for w in choice.workloads
                )
            except BackendError:
                continue
            if gain > choice.margin and not check.first_fault(challenger):
                best = challenger
    return best


def _attends(trace: KernelTrace) -> bool:
    return any(isinstance(op, TracedAttention) for op in trace.ops)


def _fewest_layers(model: Passes, enough: Callable[[KernelTrace], bool]) -> int | None:
    """Return the fewest first layers whose trace is `enough`, or None if even all are not."""
    depth, read = 1, 0
    while (trace := KernelTrace(model.first_layers(depth))).bytes_read > read:
        if enough(trace):
            return depth
        depth, read = depth + 1, trace.bytes_read
    return None


def replay_works(backend: GpuBackend, variant: Variant, forward: Forward[Any, Any, Any]) -> bool:
    """Whether recorded steps give the same logits as built steps, and copy no KV pool."""

    def logits(replay: bool) -> bytes:
        backend.variant = replace(variant, replay=replay)
        with timing.stepping(backend, forward, timing.Workload(1, 1, 0)) as steps:
            return np.array(list(islice(steps, 3))).tobytes()

    expected = logits(replay=False)
    try:
        return logits(replay=True) == expected and writes_in_place(backend, forward)
    except BackendError:
        return False
