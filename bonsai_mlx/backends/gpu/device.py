"""The seam between the kernels and the hardware."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.protocol import AvailableMemory, StepLimits

Buffer = Any  # A device's own array. All that others may know of it is its `shape`.
Shape = tuple[int, ...]

# A step's launches: its inputs and its state give its result, and the state's successor.
# The state is each layer's KV pool, and then the parts of each span's slot.
Pass = Callable[[list[Buffer], list[Buffer]], tuple[Buffer, list[Buffer]]]


class Instance(NamedTuple):
    """What is compiled apart."""

    kernel: str
    constants: tuple[tuple[str, int], ...]
    threads: int  # In a threadgroup: whole SIMD groups, and 256 at most.


class KernelCall(NamedTuple):
    """All of a launch but its inputs."""

    instance: Instance
    grid: Shape  # In threads. Its width is whole threadgroups.
    outputs: tuple[tuple[Shape, str], ...]  # Each with the name of its NumPy type.


class Memory(Protocol):
    """Arrays on a device, and the order of the work on them."""

    @property
    def lazy(self) -> bool:
        """Whether work waits for `start`, and so sees a `write` that came after it was built."""

    @property
    def lock(self) -> AbstractContextManager[bool]:
        """Hold it around a session. Were it taken inside, an interrupt could leave it held."""

    def session(self) -> AbstractContextManager[None]:
        """Surround all other calls with this. Any failure within becomes a BackendError."""

    def upload(self, values: NDArray[Any]) -> Buffer: ...

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """Overwrite an uploaded buffer."""

    def take(self, buffer: Buffer, rows: Buffer, width: int) -> Buffer:
        """Return some rows of a buffer, whose last axis is cut into rows of `width`."""

    def scatter(self, pool: Buffer, places: Buffer, words: Buffer) -> Buffer:
        """Return the pool with the words put in. It may be copied if anything else holds it."""

    def copy(self, buffer: Buffer, into: Buffer | None = None) -> Buffer:
        """Return a flat array of floats with this one's values, in the place of `into` if given.

        Where nothing is ever written in place, that is the buffer itself, and costs nothing.
        """

    def start(self, *buffers: Buffer) -> None: ...

    def run_in_stages(self, stages: Iterable[list[Buffer]]) -> None:
        """Start the work that leads to each stage's buffers, with two stages under way at most."""

    def read(self, buffer: Buffer) -> NDArray[Any]:
        """Wait for a buffer, and return a copy."""

    def drain(self) -> None:
        """Wait until finished work has let go of its inputs."""

    def settle(self, buffers: list[Buffer]) -> None:
        """Finish these, and give the system back the memory that they were made from."""

    def address(self, buffer: Buffer) -> int: ...

    def available_memory(self) -> AvailableMemory | None:
        """The memory that the device can spare now, or None if only the host limits it."""

    def peak_bytes(self, *, reset: bool = False) -> int:
        """The most that its buffers have taken at once."""

    def sweep(self, buffer: Buffer) -> None:
        """Read a large buffer of floats from end to end, and wait for that."""


class Device(Memory, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def software(self) -> str:
        """The versions of all that lies between our source and the chip, and of that source."""

    @property
    def virtual(self) -> bool:
        """Whether it stands in for a chip, so that its times say nothing of one."""

    @property
    def default(self) -> Variant: ...

    @property
    def step_limits(self) -> StepLimits: ...

    def preload(self, instances: Iterable[Instance]) -> None:
        """A hint that these will be launched. A failure is left for the launch to raise."""

    def launch(self, call: KernelCall, inputs: Sequence[Buffer]) -> list[Buffer]: ...

    def record(self, run: Pass) -> Pass:
        """Return a cheaper way to repeat a pass, on inputs of the same shapes."""
