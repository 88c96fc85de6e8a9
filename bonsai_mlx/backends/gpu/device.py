"""The interface that a GPU implements: buffers, launches and recordings."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.protocol import AvailableMemory, StepLimits

Buffer = Any  # A device's own array. Other code may rely only on its `shape`.
Shape = tuple[int, ...]

# A step's launches, as a function from (inputs, state) to (result, new state). The state is each
# layer's KV pool, and then the parts of each span's slot.
Pass = Callable[[list[Buffer], list[Buffer]], tuple[Buffer, list[Buffer]]]


class KernelInstance(NamedTuple):
    """A kernel with values for its template constants. Each instance is compiled apart."""

    kernel: str
    constants: tuple[tuple[str, int], ...]
    threads: int  # In a threadgroup: whole SIMD groups, and 256 at most.


class KernelCall(NamedTuple):
    """Everything about a launch except its inputs."""

    instance: KernelInstance
    grid: Shape  # In threads. The width is a whole number of threadgroups.
    outputs: tuple[tuple[Shape, str], ...]  # Each with the name of its NumPy type.


class Memory(Protocol):
    """Arrays on a device, and the order of the work on them."""

    @property
    def lazy(self) -> bool:
        """Whether work waits for `start`, and so sees a `write` that came after it was built."""

    @property
    def lock(self) -> AbstractContextManager[bool]:
        """The lock to hold around a session. Inside one, an interrupt could leave it held."""

    def session(self) -> AbstractContextManager[None]:
        """Return the context for all other calls. Any failure within becomes a BackendError."""

    def upload(self, values: NDArray[Any]) -> Buffer: ...

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """Overwrite an uploaded buffer."""

    def take(self, buffer: Buffer, rows: Buffer, width: int) -> Buffer:
        """Return some rows of a buffer, whose last axis is cut into rows of `width`."""

    def scatter(self, pool: Buffer, indexes: Buffer, words: Buffer) -> Buffer:
        """Return the pool with words put at these indexes. A pool held elsewhere may be copied."""

    def copy(self, buffer: Buffer, into: Buffer | None = None) -> Buffer:
        """Return a copy of a flat array of floats, written over `into` if that is given.

        A device that never writes in place returns the buffer itself, at no cost.
        """

    def start(self, *buffers: Buffer) -> None:
        """Start the work that leads to these buffers, and return without waiting."""

    def run_in_stages(self, stages: Iterable[list[Buffer]]) -> None:
        """Start the work that leads to each stage's buffers, with two stages under way at most."""

    def wait(self, buffers: list[Buffer]) -> None:
        """Return once these buffers have been computed."""

    def read(self, buffer: Buffer) -> NDArray[Any]:
        """Wait for a buffer, and return a copy."""

    def drain(self) -> None:
        """Wait until finished work has let go of its inputs."""

    def settle(self, buffers: list[Buffer]) -> None:
        """Finish these buffers, and give the system back the memory that they were made from."""

    def address(self, buffer: Buffer) -> int: ...

    def available_memory(self) -> AvailableMemory | None:
        """The memory that the device can spare now, or None if only the host limits it."""

    def peak_bytes(self, *, reset: bool = False) -> int:
        """The most bytes that the device's buffers have taken at once."""

    def sweep(self, buffer: Buffer) -> None:
        """Read a large buffer of floats from end to end and wait, to measure bandwidth."""


class Device(Memory, Protocol):
    """A GPU that compiles and launches our kernels."""

    @property
    def name(self) -> str: ...

    @property
    def software(self) -> str:
        """The versions of the system, the compiler and our kernels, for the tuning cache's key."""

    @property
    def virtual(self) -> bool:
        """Whether the GPU is emulated or virtualized, so that timing it says nothing of a chip."""

    @property
    def default(self) -> Variant:
        """The variant to use before any tuning."""

    @property
    def step_limits(self) -> StepLimits: ...

    def preload(self, instances: Iterable[KernelInstance]) -> None:
        """Compile instances ahead of their use. A failure is left for the launch to raise."""

    def launch(self, call: KernelCall, inputs: Sequence[Buffer]) -> list[Buffer]: ...

    def record(self, run: Pass) -> Pass:
        """Return a cheaper way to repeat a pass, on inputs of the same shapes."""
