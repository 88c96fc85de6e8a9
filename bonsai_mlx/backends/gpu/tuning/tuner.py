"""Chooses among variants by timing real steps of the user's model, on the user's GPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

from bonsai_mlx.backends.gpu.backend import GpuBackend
from bonsai_mlx.backends.gpu.tuning import timing
from bonsai_mlx.backends.gpu.tuning.choices import TUNED, choices_for
from bonsai_mlx.backends.gpu.tuning.kernel_trace import KernelTrace
from bonsai_mlx.backends.gpu.tuning.progress import with_progress
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.protocol import Forward
from bonsai_mlx.base.errors import BackendError


def tune(
    backend: GpuBackend, forward: Forward[Any, Any, Any], is_right: Callable[[Variant], bool]
) -> Variant:
    """Start from the backend's own variant, and take each choice that wins and is right."""
    # A full KV pool is large, so the trial backend has pools only for the layers that are timed.
    state = replace(backend.state, caches=KernelTrace(forward).caches)
    trial = GpuBackend(backend.name, state, backend.device, backend.pools.limit)

    def timed(variant: Variant, workload: timing.Workload) -> float:
        trial.variant = variant
        return timing.seconds(trial, forward, workload)

    def speedup(challenger: Variant, holder: Variant, workload: timing.Workload) -> float:
        return timing.speedup(*(partial(timed, v, workload) for v in (challenger, holder)))

    best, default = backend.variant, backend.device.default
    # A setting that has left its default did so to avoid a faulty kernel, which must not run again.
    settings = [name for name in TUNED if getattr(best, name) == getattr(default, name)]
    for setting in with_progress("Tuned %d of %d settings.", settings):
        for choice in choices_for(setting, best):
            challenger = choice.applied(best)
            try:
                gain = geometric_mean(speedup(challenger, best, w) for w in choice.workloads)
            except BackendError:
                continue
            if gain > choice.margin and is_right(challenger):
                best = challenger
    return best
