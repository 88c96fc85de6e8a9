"""Stage 2: turns each pointer into an integer, and tells each load and store its space.

A pointer into a buffer becomes its 64-bit device address. Every other space is one array of 32-bit
words, and a pointer becomes its offset in bytes there. What remains of memory is:

    load, store             DEVICE: 1, 2 or 4 bytes at an address. Other spaces: a word at an index.
    atomic and, atomic or   Change a word of threadgroup memory.
"""

from itertools import count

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


class _Lowering:
    """Rewrites a function's blocks, which it must be given in order."""

    def __init__(self, function: Function) -> None:
        self.sizes: Sizes = {Space.ARGUMENTS: 0, Space.THREADGROUP: 0, Space.THREAD: 0}
        self._spaces, self._numbers = find_spaces(function), count()
        self._written: list[Instruction] = []  # For the block under way.
        self._global_offsets = {
            name: self._reserve(Space.THREADGROUP, size) for name, size in function.globals.items()
        }
        # The pointers that are a fixed number of bytes past another.
        self._displaced: dict[Value, tuple[Value, int]] = {}
        for register, structure_bytes in function.parameters:
            offset = integer(self._reserve(Space.ARGUMENTS, structure_bytes or 8, alignment=8))
            if structure_bytes:
                self._copy(self._register(register), offset)
            else:
                address = self._load(I64, Space.ARGUMENTS, offset, 0, alignment=8)
                self._copy(self._register(register), address)

    def block(self, block: Block) -> Block:
        for instruction in block.instructions:
            self._instruction(instruction)
        written, self._written = self._written, []
        return Block(written, block.successors)

    def _instruction(self, instruction: Instruction) -> None:
        match instruction:
            case Instruction(Register() as result, "alloca", (Constant(size),)):
                self._copy(self._register(result), integer(self._reserve(Space.THREAD, size)))
            case Instruction(Register() as result, "getelementptr", (pointer, *terms)):
                self._element_address(result, pointer, terms)
            case Instruction(Register() as result, "load", (pointer,), alignment=alignment):
                _check_access(result.type, alignment)
                self._copy(result, self._load(result.type, *self._place(pointer), alignment))
            case Instruction(None, "store", (pointer, value), alignment=alignment):
                _check_access(value.type, alignment)
                self._store(value, *self._place(pointer), alignment)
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
            return integer(self._global_offsets[value.name] + value.offset)
        return self._register(value) if isinstance(value, Register) else value

    def _element_address(self, result: Register, pointer: Value, terms: list[Value]) -> None:
        """Add each index times its stride to a pointer."""
        address, fixed = self._value(pointer), 0
        for index, stride in zip(terms[::2], terms[1::2], strict=True):
            assert isinstance(stride, Constant)
            if isinstance(index, Constant):
                sign_bit = 1 << index.type.bits - 1
                fixed += ((index.bits ^ sign_bit) - sign_bit) * stride.bits
            else:
                cast = "trunc" if index.type.bits > address.type.bits else "sext"
                step = self._compute("mul", self._convert(cast, index, address.type), stride.bits)
                address = self._compute("add", address, step)
        if all(isinstance(term, Constant) for term in terms):
            self._displaced[result] = pointer, fixed
        self._copy(self._register(result), self._compute("add", address, fixed))

    def _place(self, pointer: Value) -> tuple[Space, Value, int]:
        """Return a pointer as its space, a base and a fixed offset.

        Drivers join the loads of a float4 into one only if they see that the base is the same.
        """
        base, offset = self._displaced.get(pointer, (pointer, 0))
        if isinstance(base, Constant):
            raise Unsupported("an undefined pointer")
        return self._spaces[base.name], self._value(base), offset

    def _load(self, type: Type, space: Space, base: Value, offset: int, alignment: int) -> Value:
        if type == I64:
            low = self._load(I32, space, base, offset, alignment)
            high = self._load(I32, space, base, offset + 4, alignment=4)
            low, high = (self._convert("zext", half, I64) for half in (low, high))
            return self._compute("or", low, self._compute("shl", high, 32))
        if space is Space.DEVICE:
            loaded, address = self._temporary(type), self._compute("add", base, offset)
            self._written.append(Instruction(loaded, "load", (address,), (), alignment, space))
            return loaded
        word = self._load_word(space, self._word_index(base, offset))
        if type.bits == 32:
            return self._convert("bitcast", word, type)
        shifted = self._compute("lshr", word, self._bit_in_word(base, offset))
        return self._convert("trunc", shifted, type)

    def _store(self, value: Value, space: Space, base: Value, offset: int, alignment: int) -> None:
        if space is Space.ARGUMENTS:
            raise Unsupported("a store to a parameter")
        if value.type == I64:
            low, high = value, self._compute("lshr", value, 32)
            self._store(self._convert("trunc", low, I32), space, base, offset, alignment)
            self._store(self._convert("trunc", high, I32), space, base, offset + 4, alignment=4)
        elif space is Space.DEVICE:
            operands = self._compute("add", base, offset), value
            self._written.append(Instruction(None, "store", operands, (), alignment, space))
        elif value.type.bits == 32:
            word = self._convert("bitcast", value, I32)
            self._change_word("store", space, self._word_index(base, offset), word)
        else:
            self._store_in_word(value, space, base, offset)

    def _store_in_word(self, value: Value, space: Space, base: Value, offset: int) -> None:
        """Store one or two bytes, and leave the rest of their word as it is."""
        index, shift = self._word_index(base, offset), self._bit_in_word(base, offset)
        own_bits = self._compute("shl", integer(2**value.type.bits - 1), shift)
        other_bits = self._compute("xor", own_bits, -1)
        placed = self._compute("shl", self._convert("zext", value, I32), shift)
        if space is Space.THREADGROUP:  # Other threads may be storing the word's other bytes.
            self._change_word("atomic and", space, index, other_bits)
            self._change_word("atomic or", space, index, placed)
        else:
            kept = self._compute("and", self._load_word(space, index), other_bits)
            self._change_word("store", space, index, self._compute("or", kept, placed))

    def _word_index(self, base: Value, offset: int) -> Value:
        words, rest = divmod(offset, 4)
        base_word = self._compute("ashr", self._compute("add", base, rest), 2)
        return self._compute("add", base_word, words)

    def _bit_in_word(self, base: Value, offset: int) -> Value:
        return self._compute("mul", self._compute("and", self._compute("add", base, offset), 3), 8)

    def _load_word(self, space: Space, index: Value) -> Value:
        word = self._temporary(I32)
        self._written.append(Instruction(word, "load", (index,), space=space))
        return word

    def _change_word(self, operation: str, space: Space, index: Value, word: Value) -> None:
        self._written.append(Instruction(None, operation, (index, word), space=space))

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


def _check_access(type: Type, alignment: int) -> None:
    """Refuse a load or a store that Vulkan cannot do, or that might straddle words."""
    if type != FLOAT and (type.kind != "integer" or type.bits not in (8, 16, 32, 64)):
        raise Unsupported(f"a {type.bits}-bit {type.kind} in memory")
    if alignment < min(type.bits // 8, 4):
        raise Unsupported(
            f"an access to {type.bits} bits that is aligned only to {alignment} bytes"
        )
