"""The C extension; see csrc/ops.h. Each function raises ValueError for a wrong size or index."""

from typing import Any, NewType

from numpy.typing import NDArray

Device = NewType("Device", object)
Program = NewType("Program", object)

OPS: str  # The names of the enums' members, in order, separated by spaces.
QTYPES: str
ACTIVATIONS: str
PANEL: int
MAX_BLOCK: int
READ_UNIT: int
DELTA_TILE: int
QUANTIZED_RUN_BYTES: int

def tiers() -> list[str]:
    """The tiers that this processor can run, fastest first."""

def device(tier: str, threads: int, costs: bytes = ..., /) -> Device:
    """Start a pool of threads, which ends when the result is dropped.

    The kernels' costs are measured when first needed, unless they are given as in csrc/costs.h.
    """

def pack(
    device: Device, qtype: int, codes: NDArray[Any], scales: NDArray[Any], panels: NDArray[Any], /
) -> None:
    """Fill `panels` from codes and scales, each given as bytes [rows, blocks, bytes]."""

def read(device: Device, memory: NDArray[Any], streams: int, prefetches: bool, /) -> int:
    """Read the memory on every thread, to measure the bandwidth. See csrc/run.h."""

def program(ops: tuple[tuple[Any, ...], ...], capacity: int, /) -> Program:
    """Check ops for steps of up to `capacity` tokens, and hold on to their buffers."""

def run(
    device: Device,
    program: Program,
    ids: NDArray[Any],
    positions: NDArray[Any],
    first_pages: NDArray[Any],
    outputs: NDArray[Any],
    rope_table: NDArray[Any],
    pages: tuple[NDArray[Any], ...],
    given: NDArray[Any] | None = None,
    spans: NDArray[Any] | None = None,
    slots: tuple[NDArray[Any], ...] = (),
    /,
) -> None:
    """Run one step without the GIL. Ctrl-C interrupts the step. Each span has a slot."""
