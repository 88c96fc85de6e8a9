"""The translator's picture of a kernel: values, instructions and blocks, named as in LLVM."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple

from bonsai_mlx.base.errors import BackendError


class Unsupported(BackendError):
    """Something in a kernel that the translator has no rule for."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The SPIR-V translator does not support {what}.")


class Type(NamedTuple):
    """The type of a value. There are only scalars, and integers have no sign."""

    kind: Literal["integer", "float", "pointer"]
    bits: int


BOOL, I32, I64 = Type("integer", 1), Type("integer", 32), Type("integer", 64)
FLOAT, POINTER = Type("float", 32), Type("pointer", 64)


class Register(NamedTuple):
    """A named value. LLVM assigns each only once, but `control_flow` adds some that vary."""

    name: str
    type: Type


class Constant(NamedTuple):
    """A number's bits, as an unsigned integer."""

    bits: int
    type: Type

    @property
    def signed(self) -> int:
        """An integer's value in two's complement."""
        sign_bit = 1 << self.type.bits - 1
        return (self.bits ^ sign_bit) - sign_bit


class GlobalAddress(NamedTuple):
    """A constant pointer, some bytes into a global array."""

    name: str
    offset: int = 0
    type: Type = POINTER


Value = Register | Constant | GlobalAddress

FALSE, TRUE = Constant(0, BOOL), Constant(1, BOOL)


def integer(number: int, type: Type = I32) -> Constant:
    """A constant, in two's complement if the number is negative."""
    return Constant(number % 2**type.bits, type)


class Space(Enum):
    """The memory that a pointer points into."""

    DEVICE = "device"  # The buffers.
    ARGUMENTS = "argument"  # The buffers' addresses and shapes, which Vulkan calls push constants.
    THREADGROUP = "threadgroup"
    THREAD = "thread"  # Local arrays that did not become registers.


class Instruction(NamedTuple):
    """An operation, such as "add" or "icmp ult". A call's operation is its function's name."""

    result: Register | None
    operation: str
    operands: tuple[Value, ...] = ()
    origins: tuple[str, ...] = ()  # Of a phi: the block that each operand comes from.
    alignment: int = 0  # Of the memory that it reads or writes, in bytes.
    space: Space | None = None  # Of a load or a store, once `pointers` has found it.


@dataclass
class Block:
    """Instructions that run in a row, and where a thread goes next."""

    instructions: list[Instruction] = field(default_factory=list)
    # The condition for going to each successor. Exactly one holds. With none, the kernel returns.
    successors: dict[str, Value] = field(default_factory=dict)


Blocks = dict[str, Block]  # By label. The first is the entry.


class Parameter(NamedTuple):
    """A kernel's parameter: a pointer to a buffer, or to a structure that is passed by value."""

    register: Register
    structure_bytes: int | None = None


class Function(NamedTuple):
    """A parsed kernel."""

    parameters: list[Parameter]
    globals: dict[str, int]  # The bytes in each array of threadgroup memory.
    blocks: Blocks
