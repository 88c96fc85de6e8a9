"""Checks an encoder's kernels at their first use, since a tower is loaded after calibration."""

from bonsai_mlx.backends.gpu.device import Device
from bonsai_mlx.backends.gpu.tuning.cache import TuningCache
from bonsai_mlx.backends.gpu.tuning.fallback import safe_variant
from bonsai_mlx.backends.gpu.tuning.kernel_trace import TracedOp
from bonsai_mlx.backends.gpu.tuning.selfcheck import SelfCheck
from bonsai_mlx.backends.gpu.variant import Variant


def checked_variant(backend: str, device: Device, preferred: Variant, op: TracedOp) -> Variant:
    """Return the nearest variant that gets an operation right, or raise BackendError.

    As in calibration, the tuning cache keeps a success and never a failure.
    """
    tuning_cache = TuningCache(backend, device, preferred, op)
    if not (variant := tuning_cache.load_variant()):
        variant = safe_variant(SelfCheck(device, [op], ()), preferred)
        tuning_cache.save_variant(variant)
    return variant
