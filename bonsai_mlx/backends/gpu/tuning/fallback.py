"""Finds a variant whose kernels all give the right bits, where the default's do not."""

import logging
from collections import deque

from bonsai_mlx.backends.gpu.tuning.choices import fallbacks
from bonsai_mlx.backends.gpu.tuning.selfcheck import Fault, SelfCheck
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.base.errors import BackendError

log = logging.getLogger(__name__)

_MOST_FAULTS = 24  # Each may take a second to find, and this many mean a broken GPU.


def safe_variant(check: SelfCheck, default: Variant) -> Variant:
    """Return the variant nearest to the default that passes, or raise BackendError.

    A compiler's mistake usually spoils one kernel instance, and other variants get the same bits
    from other instances. So this is a breadth-first search, in which each move changes one setting
    and leaves a failed case behind. A variant that still has a failed case is never run.
    """
    queue, seen, faults = deque([default]), {default}, list[Fault]()
    while queue and len(faults) < _MOST_FAULTS:
        variant = queue.popleft()
        fault = next((known for known in faults if check.repeats(known, variant)), None)
        if not fault:
            if check.first_fault(variant):  # The outcome is cached, so a fault must show twice.
                fault = check.first_fault(variant)
            if not fault:
                return variant
            log.info("Looking for another variant: %s.", fault.reason.rstrip("."))
            faults.append(fault)
        for choice in fallbacks(variant):
            other = choice.applied(variant)
            changed_already = getattr(variant, choice.setting) != getattr(default, choice.setting)
            if not (changed_already or other in seen or check.repeats(fault, other)):
                seen.add(other)
                queue.append(other)
    raise self_check_error(faults[0].reason)


def self_check_error(fault: str) -> BackendError:
    return BackendError(
        f"The GPU kernels failed their self-check: {fault.rstrip('.')}. "
        "Use --backend cpu, and please report the output of `bonsai-mlx doctor`."
    )
