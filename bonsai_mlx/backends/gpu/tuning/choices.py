"""The variants that a device may use in place of its default, for speed or to avoid a fault."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from bonsai_mlx.backends.gpu.tuning.timing import DECODE, PREFILL, SERVING, Workload
from bonsai_mlx.backends.gpu.variant import Variant

MARGIN = 1.05  # A challenger must be this much faster, since a sample is noisy.


class Choice(NamedTuple):
    """Another value for one of a variant's settings."""

    setting: str
    value: Any
    workloads: tuple[Workload, ...] = ()  # The steps on which the choice is timed.
    margin: float = MARGIN

    def applied(self, variant: Variant) -> Variant:
        """Return the variant with this choice made."""
        return replace(variant, **{self.setting: self.value})


class _Tunable(NamedTuple):
    """A setting's values, how to time them, and in which variants the setting matters."""

    values: tuple[Any, ...]
    workloads: tuple[Workload, ...]  # Empty if the setting is a threshold on the token count.
    matters: Callable[[Variant], bool] = lambda _: True
    margin: float = MARGIN


# The settings in the order of tuning. Each comment says what the values trade.
_TUNABLES = {
    # Popcount's speed is known only for the M1 and M2.
    "popcount": _Tunable((True, False), (DECODE,), lambda v: not v.int8),
    # More threadgroups, or fewer barriers.
    "gemv_rows": _Tunable((16, 32, 64), (DECODE,)),
    # More SIMD groups, or less decoding.
    "tensor_tile_tokens": _Tunable((32, 64), (PREFILL,), lambda v: v.tensor),
    # Scaling every group's sums may cost what the tensor unit saves, so the unit has to win.
    "tensor": _Tunable((False,), (PREFILL,), lambda v: v.tensor, margin=1),
    # Where the tensor unit starts to pay, and where the matrix unit does.
    "tensor_min_tokens": _Tunable((6, 9, 17), (), lambda v: v.tensor),
    "gemv_tokens": _Tunable((4, 8, 16), (), lambda v: not v.tensor),
    # Separating the two tokens in each element may cost what pairing them saves.
    "paired": _Tunable((True, False), (PREFILL,), lambda v: not (v.int8 or v.tensor)),
    # Fewer registers, or less decoding.
    "gemm_tokens": _Tunable((32, 64), (PREFILL,), lambda v: not v.tensor),
    # With no matrix unit, tiles do gemv's multiplications. They save loads, and cost barriers.
    "gemm": _Tunable((False,), (PREFILL,), lambda v: not v.matrix_unit),
    # More threads, or fewer loads.
    "heads_together": _Tunable((1, 4), (DECODE, SERVING)),
    # Fewer registers, or fewer loads.
    "prefill_queries": _Tunable((4, 8), (Workload(128, 1, 2048),)),
    # An earlier start, or one command buffer fewer.
    "early_start": _Tunable((True, False), (DECODE, SERVING), lambda v: not v.int8),
}
TUNED = tuple(_TUNABLES)

# The settings that may avoid a fault, with the least expected loss of speed first.
_FALLBACK_ORDER = (
    "gemv_rows", "heads_together", "prefill_queries", "paired", "gemm_tokens", "tensor", "popcount",
    "gemv_tokens",
)  # fmt: skip
# Never faster, but each does without some kernels that no setting above can avoid.
_LAST_RESORTS = (
    Choice("prefill_queries", 2),  # With heads of over 128, 8 and 4 mean the same kernel.
    Choice("attention_units", False),
    Choice("dense_gemm", False),
    Choice("gemm", False),
    Choice("gemv_tokens", 0),
)


def choices_for(setting: str, variant: Variant) -> Iterator[Choice]:
    """A setting's other values, unless this variant makes no use of it."""
    values, workloads, matters, margin = _TUNABLES[setting]
    now = getattr(variant, setting)
    for value in values:
        if value != now and matters(variant):
            between = (value + now) // 2  # For a threshold, a count that changes sides.
            steps = workloads or (Workload(between, between, DECODE.depth),)
            yield Choice(setting, value, steps, margin)


def choices(variant: Variant) -> Iterator[Choice]:
    """Each change of one setting that the tuner may make to this variant."""
    for setting in TUNED:
        yield from choices_for(setting, variant)


def fallbacks(variant: Variant) -> Iterator[Choice]:
    """Each change of one setting that may avoid a faulty kernel, the least costly first."""
    for setting in _FALLBACK_ORDER:
        yield from choices_for(setting, variant)
    yield from _LAST_RESORTS


def variants_to_check(default: Variant, every_choice: bool = True) -> list[Variant]:
    """The default with and without the tensor unit, and with `every_choice` their neighbours."""
    bases = [default, replace(default, tensor=False)]
    neighbours = [choice.applied(base) for base in bases for choice in choices(base)]
    return list(dict.fromkeys(bases + neighbours if every_choice else bases))


def could_be_chosen(setting: str, value: Any, default: Variant) -> bool:
    """Whether tuning or a fallback could lead from this default to this value."""
    initial = getattr(default, setting)
    if type(value) is not type(initial):
        return False
    if setting in ("tensor", "int8", "mma"):  # Only a device that has the unit may use it.
        return value in (False, initial)
    if isinstance(value, bool):
        return True
    resorts = [choice.value for choice in _LAST_RESORTS if choice.setting == setting]
    return value in (initial, *_TUNABLES[setting].values, *resorts)
