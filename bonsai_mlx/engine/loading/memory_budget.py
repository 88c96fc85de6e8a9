"""The memory budget: how much context fits beside a model's weights."""

import logging
import sys
from dataclasses import dataclass, replace

from bonsai_mlx.backends.protocol import AvailableMemory
from bonsai_mlx.backends.state import PAGE, Precision, pages_for
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BonsaiError, DeviceMemoryError, InputError, ModelError, blame
from bonsai_mlx.base.files import format_size
from bonsai_mlx.models.config import Config

log = logging.getLogger(__name__)

SHARE = 0.75  # Of the machine's memory; the rest is left to the system and to Python.


def host_share() -> int:
    return int(SHARE * machine.memory())


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes for weights and KV. Pages are allocated as they fill, so unused context is free."""

    config: Config
    weights: int
    precision: Precision = Precision.F16
    kv_limit: int | None = None
    device: int | None = None  # What a GPU can spare, where that is the limit and not the host.
    limit: int | None = None  # For weights and KV together, where other models need the rest.

    def on_device(self, available: AvailableMemory | None) -> "MemoryBudget":
        """Return this budget for weights and pages that a GPU holds."""
        # MLX counts an array's elements, and a kernel a pool's 16-bit words, in 32 bits.
        pool = min(2 * (2**31 - 1), available.largest_buffer if available else sys.maxsize)
        largest = max(self.config.state.kv_layers, 1) * pool
        limit = largest if self.kv_limit is None else min(self.kv_limit, largest)
        if not available or (available.shared and available.size >= host_share()):
            return replace(self, kv_limit=limit)
        return replace(self, kv_limit=limit, device=available.size)

    @property
    def usable(self) -> int:
        spare = host_share() if self.device is None else self.device
        spare = spare if self.limit is None else min(spare, self.limit)
        return spare if self.kv_limit is None else min(spare, self.weights + self.kv_limit)

    @property
    def kv_capacity(self) -> int:
        return max(0, self.usable - self.weights)

    @property
    def longest_context(self) -> int:
        state = self.config.state
        fitting = max(0, self.kv_capacity - state.slot_bytes) // state.page_bytes(self.precision)
        return min(fitting * PAGE, self.config.context)

    def kv_size(self, context: int) -> int:
        """Return the bytes that one sequence takes, with its recurrent state."""
        state = self.config.state
        return pages_for(context) * state.page_bytes(self.precision) + state.slot_bytes

    def context(self, asked: int | None) -> int:
        """Return the context to use: what was `asked` for, or else the longest that fits."""
        own, longest = self.config.context, self.longest_context
        if asked is not None and asked > own:
            raise InputError(
                f"A context of {asked:,} is more than this model's {own:,}.", options=["context"]
            )
        context = int(asked or longest or PAGE)
        if context > longest:
            with blame("context", "kv", "kv_memory"):
                raise self._too_large(context)
        if asked is None and context < own:
            log.info(f"The context is {context:,} tokens; the model's {own:,} do not fit.")
        return context

    def _too_large(self, context: int) -> BonsaiError:
        kv, longest = self.kv_size(context), self.longest_context
        shorter = f"use --context {longest} or less"
        if self.kv_limit == self.kv_capacity:
            otherwise = f", or {shorter}" if longest else ""
            return ModelError(
                f"A context of {context:,} needs {format_size(kv)} of KV memory, but --kv-memory "
                f"allows {format_size(self.kv_capacity)}. Raise it{otherwise}."
            )
        needs = f"The model with a context of {context:,} needs {format_size(self.weights + kv)}"
        spare = f"can spare {format_size(self.usable)}"
        remedy = shorter.capitalize() if longest else "Use a smaller model"
        if self.device is None:
            return ModelError(f"{needs}, but this machine {spare}. {remedy}.")
        return DeviceMemoryError(f"{needs}, but the GPU {spare}. {remedy}, or --backend cpu.")
