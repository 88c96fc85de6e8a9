"""Stage 2: turns each pointer into an integer, and tells each load and store its space.

A pointer into a buffer becomes its 64-bit device address. Every other space is one array of 32-bit
words, and a pointer becomes its offset in bytes there. What remains of memory is:

    load, store             DEVICE: 1, 2 or 4 bytes at an address. Other spaces: a word at an index.
    atomic and, atomic or   Change a word of threadgroup memory.
"""

from itertools import count
from typing import NamedTuple

from bonsai_mlx.backends.vulkan.translator.ir import (
    FLOAT,
    I32,
    I64,
    POINTER,
    Block,
    Blocks,
    Constant,
    Function,
    GlobalAddress,
    Instruction,
    Register,
    Space,
    Type,
    Unsupported,
    Value,
    integer,
)

Sizes = dict[Space, int]  # The bytes in each space that is an array of words.

_ARRAY_ALIGNMENT = 16  # That of a float4.


def lower(function: Function) -> tuple[Blocks, Sizes]:
    """Return the function's blocks with no pointers in them, and the memory that they need."""
    lowering = _Lowering(function)
    blocks = {label: lowering.block(block) for label, block in function.blocks.items()}
    return blocks, lowering.sizes


def find_spaces(function: Function) -> dict[str, Space]:
    """Trace each pointer to a parameter, a global or a local array. Return the spaces by name."""
    spaces = dict.fromkeys(function.globals, Space.THREADGROUP)
    for register, structure_bytes in function.parameters:
        spaces[register.name] = Space.ARGUMENTS if structure_bytes else Space.DEVICE
    sources: dict[str, list[str]] = {}  # The pointers that each other pointer is made from.
    for block in function.blocks.values():
        for result, operation, operands, *_ in block.instructions:
            if not result or result.type != POINTER:
                continue
            if operation == "alloca":
                spaces[result.name] = Space.THREAD
            elif operation in ("getelementptr", "phi", "select", "freeze"):
                named = (each for each in operands if not isinstance(each, Constant))
                sources[result.name] = [each.name for each in named if each.type == POINTER]
            else:
                raise Unsupported(f"a pointer that comes from `{operation}`")

    known = 0
    while known < len(spaces):  # A loop's pointers are made from each other, so go round again.
        known = len(spaces)
        for name, others in sources.items():
            if traced := [spaces[other] for other in others if other in spaces]:
                spaces[name] = traced[0]
    for name, others in sources.items():
        if name not in spaces or {spaces.get(other) for other in others} != {spaces[name]}:
            raise Unsupported(f"a pointer, {name}, that is not always in the same kind of memory")
    return spaces


class _Place(NamedTuple):
    """A lowered pointer.

    A driver joins the four loads of a float4 only if it sees that their indexes are aligned and in
    a row. Dividing an offset by four would hide that, so whole words are also counted apart.
    """

    space: Space
    address: Value  # In an array of words, the offset in bytes.
    word: Value | None = None  # The index there, if the pointer has only moved by whole words.


class _Lowering:
    """Rewrites a function's blocks, which it must be given in order."""

    def __init__(self, function: Function) -> None:
        self.sizes: Sizes = {Space.ARGUMENTS: 0, Space.THREADGROUP: 0, Space.THREAD: 0}
        self._spaces, self._numbers = find_spaces(function), count()
        self._written: list[Instruction] = []  # For the block under way.
        self._words: dict[str, Value | None] = {}  # Each pointer's `word`, by its name.
        self._globals = {
            name: self._reserve(Space.THREADGROUP, size) for name, size in function.globals.items()
        }
        for register, structure_bytes in function.parameters:
            offset = self._reserve(Space.ARGUMENTS, structure_bytes or 8, alignment=8)
            place = _fixed_place(Space.ARGUMENTS, offset)
            if not structure_bytes:  # The argument is a buffer's address.
                place = _Place(Space.DEVICE, self._load(I64, place))
            self._define(register, place)

    def block(self, block: Block) -> Block:
        for instruction in block.instructions:
            self._instruction(instruction)
        written, self._written = self._written, []
        return Block(written, block.successors)

    def _instruction(self, instruction: Instruction) -> None:
        match instruction:
            case Instruction(Register() as result, "alloca", (Constant(size),)):
                self._define(result, _fixed_place(Space.THREAD, self._reserve(Space.THREAD, size)))
            case Instruction(Register() as result, "getelementptr", (pointer, *terms)):
                place = self._place(pointer)
                for index, stride in zip(terms[::2], terms[1::2], strict=True):
                    assert isinstance(stride, Constant)
                    place = self._indexed(place, index, stride.bits)
                self._define(result, place)
            case Instruction(Register() as result, "load", (pointer,), alignment=alignment):
                _check_access(result.type, alignment)
                self._copy(result, self._load(result.type, self._place(pointer)))
            case Instruction(None, "store", (pointer, value), alignment=alignment):
                _check_access(value.type, alignment)
                self._store(value, self._place(pointer))
            case Instruction(None, "llvm.memcpy.p0.p0.i64", (target, source, Constant(size), _)):
                self._copy_memory(target, source, size, instruction.alignment)
            case Instruction(result, _, operands):
                result = result and self._register(result)
                operands = tuple(map(self._value, operands))
                self._written.append(instruction._replace(result=result, operands=operands))

    def _reserve(self, space: Space, size: int, alignment: int = _ARRAY_ALIGNMENT) -> int:
        """Set some bytes of a space aside, and return their offset."""
        offset = self.sizes[space] + -self.sizes[space] % alignment
        self.sizes[space] = offset + size
        return offset

    def _register(self, register: Register) -> Register:
        if register.type != POINTER:
            return register
        return Register(register.name, I64 if self._spaces[register.name] is Space.DEVICE else I32)

    def _value(self, value: Value) -> Value:
        if isinstance(value, GlobalAddress):
            return self._place(value).address
        return self._register(value) if isinstance(value, Register) else value

    def _define(self, pointer: Register, place: _Place) -> None:
        self._copy(self._register(pointer), place.address)
        self._words[pointer.name] = place.word

    def _place(self, pointer: Value) -> _Place:
        match pointer:
            case GlobalAddress(name, offset):
                return _fixed_place(Space.THREADGROUP, self._globals[name] + offset)
            case Register(name):
                return _Place(self._spaces[name], self._register(pointer), self._words.get(name))
        raise Unsupported("an undefined pointer")

    def _indexed(self, place: _Place, index: Value, stride: int) -> _Place:
        """Move a place by a signed index times a stride in bytes."""
        if isinstance(index, Constant):
            return self._moved(place, index.signed * stride)
        type = place.address.type
        steps = self._convert("trunc" if index.type.bits > type.bits else "sext", index, type)
        address = self._compute("add", place.address, self._compute("mul", steps, stride))
        if not place.word or stride % 4:
            return _Place(place.space, address)
        word = self._compute("add", place.word, self._compute("mul", steps, stride // 4))
        return _Place(place.space, address, word)

    def _moved(self, place: _Place, distance: int) -> _Place:
        """Move a place by a fixed number of bytes."""
        address = self._compute("add", place.address, distance)
        if not place.word or distance % 4:
            return _Place(place.space, address)
        return _Place(place.space, address, self._compute("add", place.word, distance // 4))

    def _load(self, type: Type, place: _Place) -> Value:
        if type == I64:
            halves = (self._load(I32, self._moved(place, at)) for at in (0, 4))
            low, high = (self._convert("zext", half, I64) for half in halves)
            return self._compute("or", low, self._compute("shl", high, 32))
        if place.space is Space.DEVICE:
            return self._read(type, place.space, place.address)
        word = self._read(I32, place.space, self._word_index(place))
        if type.bits == 32:
            return self._convert("bitcast", word, type)
        return self._convert("trunc", self._compute("lshr", word, self._bit_in_word(place)), type)

    def _store(self, value: Value, place: _Place) -> None:
        if place.space is Space.ARGUMENTS:
            raise Unsupported("a store to a parameter")
        if value.type == I64:
            high = self._compute("lshr", value, 32)
            self._store(self._convert("trunc", value, I32), place)
            self._store(self._convert("trunc", high, I32), self._moved(place, 4))
        elif place.space is Space.DEVICE:
            self._write("store", place.space, place.address, value)
        elif value.type.bits == 32:
            word = self._convert("bitcast", value, I32)
            self._write("store", place.space, self._word_index(place), word)
        else:
            self._store_in_word(value, place)

    def _copy_memory(self, target: Value, source: Value, size: int, alignment: int) -> None:
        """Copy a structure. All the loads come first, so that a driver can join them."""
        if size % 4 or alignment < 4:
            raise Unsupported("a copy of memory that is not in whole words")
        origin, destination = self._place(source), self._place(target)
        words = {at: self._load(I32, self._moved(origin, at)) for at in range(0, size, 4)}
        for at, word in words.items():
            self._store(word, self._moved(destination, at))

    def _store_in_word(self, value: Value, place: _Place) -> None:
        """Store one or two bytes, and leave the rest of their word as it is."""
        space, index, shift = place.space, self._word_index(place), self._bit_in_word(place)
        own_bits = self._compute("shl", integer(2**value.type.bits - 1), shift)
        other_bits = self._compute("xor", own_bits, -1)
        placed = self._compute("shl", self._convert("zext", value, I32), shift)
        if space is Space.THREADGROUP:  # Other threads may be storing the word's other bytes.
            self._write("atomic and", space, index, other_bits)
            self._write("atomic or", space, index, placed)
        else:
            kept = self._compute("and", self._read(I32, space, index), other_bits)
            self._write("store", space, index, self._compute("or", kept, placed))

    def _word_index(self, place: _Place) -> Value:
        return place.word or self._compute("lshr", place.address, 2)

    def _bit_in_word(self, place: _Place) -> Value:
        return self._compute("mul", self._compute("and", place.address, 3), 8)

    def _read(self, type: Type, space: Space, where: Value) -> Value:
        result = self._temporary(type)
        self._written.append(Instruction(result, "load", (where,), space=space))
        return result

    def _write(self, operation: str, space: Space, where: Value, value: Value) -> None:
        self._written.append(Instruction(None, operation, (where, value), space=space))

    def _compute(self, operation: str, left: Value, right: Value | int) -> Value:
        if operation == "add" and right == 0:
            return left
        result = self._temporary(left.type)
        operands = left, integer(right, left.type) if isinstance(right, int) else right
        self._written.append(Instruction(result, operation, operands))
        return result

    def _convert(self, cast: str, value: Value, type: Type) -> Value:
        if value.type == type:
            return value
        result = self._temporary(type)
        self._written.append(Instruction(result, cast, (value,)))
        return result

    def _copy(self, target: Register, value: Value) -> None:
        self._written.append(Instruction(target, "copy", (value,)))

    def _temporary(self, type: Type) -> Register:
        return Register(f"%memory.{next(self._numbers)}", type)


def _fixed_place(space: Space, offset: int) -> _Place:
    return _Place(space, integer(offset), None if offset % 4 else integer(offset // 4))


def _check_access(type: Type, alignment: int) -> None:
    """Refuse a load or a store that Vulkan cannot do, or that might straddle words."""
    if type != FLOAT and (type.kind != "integer" or type.bits not in (8, 16, 32, 64)):
        raise Unsupported(f"a {type.bits}-bit {type.kind} in memory")
    if alignment < min(type.bits // 8, 4):
        raise Unsupported(
            f"an access to {type.bits} bits that is aligned only to {alignment} bytes"
        )
