"""The binary format of a SPIR-V module that has one function, a compute kernel.

A module is a list of 32-bit words. An instruction is a word with its length and opcode, and then
its operands. Every type, constant, variable, label and result has a number, its id.
"""

from array import array
from itertools import count

from bonsai_mlx.backends.vulkan.translator.ir import BOOL, FLOAT, I32, I64, Constant, Type
from bonsai_mlx.backends.vulkan.translator.opcodes import (
    BuiltIn,
    Capability,
    Decoration,
    ExecutionMode,
    Glsl,
    Op,
    StorageClass,
)

Id = int

_MAGIC, _VERSION = 0x07230203, 0x00010600
_PHYSICAL_ADDRESSING, _GLSL_MEMORY_MODEL, _COMPUTE = 5348, 1, 5


def container(type: Type) -> Type:
    """The type that holds a value. An integer is held in 32 or 64 bits, with zeros above it."""
    if type in (BOOL, FLOAT):
        return type
    return I32 if type.bits <= 32 else I64


class Module:
    """Collects a module's sections, so that code can declare what it needs as it goes."""

    def __init__(self) -> None:
        self._ids = count(1)
        self._kernel, self._glsl = self.new_id(), self.new_id()
        self._decorations: list[int] = []
        self._declarations: list[int] = []  # Types, constants and global variables.
        self._locals: list[int] = []
        self._code: list[int] = []
        self._declared: dict[tuple[int, ...], Id] = {}
        self._built_ins: dict[BuiltIn, Id] = {}
        self._globals: list[Id] = []

    def new_id(self) -> Id:
        return next(self._ids)

    def declare_type(self, op: Op, *operands: int) -> Id:
        """Return a type's id. Each type is declared only once."""
        if (key := (op, *operands)) not in self._declared:
            self._declared[key] = self.new_id()
            self._declarations += _encode(op, self._declared[key], *operands)
        return self._declared[key]

    def type(self, type: Type) -> Id:
        """Return the id of the container for values of a type."""
        if type == BOOL:
            return self.declare_type(Op.TypeBool)
        if type == FLOAT:
            return self.declare_type(Op.TypeFloat, 32)
        return self.integer_type(container(type).bits)

    def integer_type(self, bits: int) -> Id:
        return self.declare_type(Op.TypeInt, bits, False)  # Signs belong to the instructions.

    def vector_type(self, element: Type, length: int) -> Id:
        return self.declare_type(Op.TypeVector, self.type(element), length)

    def pointer_type(self, storage: StorageClass, target: Id) -> Id:
        return self.declare_type(Op.TypePointer, storage, target)

    def word_array_type(self, length: int) -> Id:
        """Declare a new type, so that decorating it changes no other array."""
        operands, array_type = (self.type(I32), self.word(length)), self.new_id()
        self._declarations += _encode(Op.TypeArray, array_type, *operands)
        return array_type

    def constant(self, value: Constant) -> Id:
        type = self.type(value.type)
        if value.type == BOOL:
            op, words = Op.ConstantTrue if value.bits else Op.ConstantFalse, []
        else:
            shifts = range(0, container(value.type).bits, 32)
            op, words = Op.Constant, [value.bits >> shift & 0xFFFFFFFF for shift in shifts]
        if (key := (op, type, *words)) not in self._declared:
            self._declared[key] = self.new_id()
            self._declarations += _encode(op, type, self._declared[key], *words)
        return self._declared[key]

    def word(self, number: int) -> Id:
        """Return a 32-bit constant."""
        return self.constant(Constant(number, I32))

    def variable(self, storage: StorageClass, type: Id, *initial: Id) -> Id:
        pointer_type, variable = self.pointer_type(storage, type), self.new_id()
        words = _encode(Op.Variable, pointer_type, variable, storage, *initial)
        if storage is StorageClass.Function:
            self._locals += words
        else:
            self._declarations += words
            self._globals.append(variable)
        return variable

    def read_built_in(self, which: BuiltIn, type: Id) -> Id:
        if which not in self._built_ins:
            self._built_ins[which] = self.variable(StorageClass.Input, type)
            self.decorate(self._built_ins[which], Decoration.BuiltIn, which)
        return self.compute(Op.Load, type, self._built_ins[which])

    def decorate(self, target: Id, decoration: Decoration, *operands: int) -> None:
        self._decorations += _encode(Op.Decorate, target, decoration, *operands)

    def push_constants(self, length: int) -> Id:
        """Return a variable for the push constants: a structure that holds an array of words."""
        words = self.word_array_type(length)
        structure = self.declare_type(Op.TypeStruct, words)
        self.decorate(words, Decoration.ArrayStride, 4)
        self.decorate(structure, Decoration.Block)
        self._decorations += _encode(Op.MemberDecorate, structure, 0, Decoration.Offset, 0)
        return self.variable(StorageClass.PushConstant, structure)

    def write(self, op: Op, *operands: int) -> None:
        """Add an instruction that has no result."""
        self._code += _encode(op, *operands)

    def compute(self, op: Op | Glsl, type: Id, *operands: int) -> Id:
        """Add an instruction, and return its result."""
        result = self.new_id()
        if isinstance(op, Glsl):
            self.write(Op.ExtInst, type, result, self._glsl, op, *operands)
        else:
            self.write(op, type, result, *operands)
        return result

    def finish(self, threads: int) -> bytes:
        void, kernel = self.declare_type(Op.TypeVoid), self._kernel
        function_type, first_label = self.declare_type(Op.TypeFunction, void), self.new_id()
        sections = [
            [_MAGIC, _VERSION, 0, self.new_id(), 0],  # The last id is the bound on all the others.
            *(_encode(Op.Capability, capability) for capability in Capability),
            _encode(Op.ExtInstImport, self._glsl, *_string("GLSL.std.450")),
            _encode(Op.MemoryModel, _PHYSICAL_ADDRESSING, _GLSL_MEMORY_MODEL),
            _encode(Op.EntryPoint, _COMPUTE, kernel, *_string("main"), *self._globals),
            _encode(Op.ExecutionMode, kernel, ExecutionMode.LocalSize, threads, 1, 1),
            _encode(Op.ExecutionMode, kernel, ExecutionMode.SignedZeroInfNanPreserve, 32),
            self._decorations,
            self._declarations,
            _encode(Op.Function, void, kernel, 0, function_type),
            _encode(Op.Label, first_label),
            self._locals,
            self._code,
            _encode(Op.Return),
            _encode(Op.FunctionEnd),
        ]
        return b"".join(array("I", section).tobytes() for section in sections)


def _encode(op: Op, *operands: int) -> list[int]:
    return [len(operands) + 1 << 16 | op, *operands]


def _string(text: str) -> list[int]:
    """A string's words: its bytes, and then one to four zeros."""
    return list(array("I", text.encode() + bytes(4 - len(text) % 4)))
