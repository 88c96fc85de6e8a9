"""Stage 4: writes statements as SPIR-V. This file has the registers, memory, ifs and loops."""

from functools import cached_property

from bonsai_mlx.backends.vulkan.translator.control_flow import If, Loop, Statement
from bonsai_mlx.backends.vulkan.translator.ir import (
    BOOL,
    FALSE,
    FLOAT,
    I32,
    Constant,
    Instruction,
    Register,
    Space,
    Type,
    Unsupported,
    Value,
)
from bonsai_mlx.backends.vulkan.translator.opcodes import Op, Scope, StorageClass
from bonsai_mlx.backends.vulkan.translator.operations import Operand, Operations
from bonsai_mlx.backends.vulkan.translator.pointers import Sizes
from bonsai_mlx.backends.vulkan.translator.spirv import Id, Module

# The most bytes in each space, which the device checks that the GPU has.
LIMITS = {Space.ARGUMENTS: 128, Space.THREADGROUP: 32768}

_STORAGE = {
    Space.ARGUMENTS: StorageClass.PushConstant,
    Space.THREADGROUP: StorageClass.Workgroup,
    Space.THREAD: StorageClass.Function,
}
_ATOMICS = {"atomic and": Op.AtomicAnd, "atomic or": Op.AtomicOr}
_NO_HINT, _DONT_UNROLL = 0, 2  # For ifs and loops. Clang has unrolled all that should be.
_ALIGNED = 2  # Says that a load's or a store's next operand is its alignment.
_RELAXED, _ORDERS_THREADGROUP_MEMORY = 0, 0x108  # Memory semantics.


def emit(statements: list[Statement], sizes: Sizes, threads: int) -> bytes:
    """Return the module for a kernel with this many threads in a threadgroup."""
    for space, limit in LIMITS.items():
        if sizes[space] > limit:
            raise Unsupported(f"{sizes[space]:,} bytes of {space.value} memory, over {limit:,}")
    module = Module()
    _Emitter(module, find_variables(statements), sizes).statements(statements)
    return module.finish(threads)


def find_variables(statements: list[Statement]) -> list[Register]:
    """Return the registers that need a variable, which the driver will optimize away.

    A result in SPIR-V is assigned once, and can be used only in the if or loop that assigns it.
    """
    assigned, visible, variables = set[Register](), set[Register](), dict[Register, None]()

    def use(*values: Value) -> None:
        variables.update({v: None for v in values if isinstance(v, Register) and v not in visible})

    def visit(body: list[Statement]) -> None:
        own = set[Register]()
        for statement in body:
            if isinstance(statement, If):
                use(statement.condition)
                visit(statement.body)
            elif isinstance(statement, Loop):
                visit(statement.body)
                use(statement.condition)
            elif statement.operation != "forget":
                use(*statement.operands)
                if result := statement.result:
                    if result in assigned:
                        variables[result] = None
                    assigned.add(result)
                    visible.add(result)
                    own.add(result)
        visible.difference_update(own)

    visit(statements)
    return list(variables)


class _Emitter:
    """Writes a kernel's statements into a module."""

    def __init__(self, module: Module, variables: list[Register], sizes: Sizes) -> None:
        self._module, self._operations = module, Operations(module)
        self._results: dict[Register, Id] = {}
        self._variables = {register: self._variable(register.type) for register in variables}
        self._arrays = {space: self._array(space, size) for space, size in sizes.items() if size}

    def statements(self, statements: list[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, If):
                self._if(statement)
            elif isinstance(statement, Loop):
                self._loop(statement)
            elif statement.operation == "forget":
                self._forget(statement.operands)
            else:
                self._instruction(statement)

    def _if(self, statement: If) -> None:
        module, condition = self._module, self._read(statement.condition)
        body, end = module.new_id(), module.new_id()
        module.write(Op.SelectionMerge, end, _NO_HINT)
        module.write(Op.BranchConditional, condition, body, end)
        module.write(Op.Label, body)
        self.statements(statement.body)
        self._go_on_to(end)

    def _loop(self, loop: Loop) -> None:
        module = self._module
        top, body, test, end = (module.new_id() for _ in range(4))
        self._go_on_to(top)
        module.write(Op.LoopMerge, end, test, _DONT_UNROLL)
        self._go_on_to(body)
        self.statements(loop.body)
        repeats = self._read(loop.condition)
        if loop.shared:
            repeats = self._for_any_thread(repeats)
        self._go_on_to(test)
        module.write(Op.BranchConditional, repeats, top, end)
        module.write(Op.Label, end)

    def _go_on_to(self, label: Id) -> None:
        self._module.write(Op.Branch, label)
        self._module.write(Op.Label, label)

    def _instruction(self, instruction: Instruction) -> None:
        module, (result, operation, values, *_, space) = self._module, instruction
        operands = [Operand(self._read(value), value.type) for value in values]
        match operation, operands:
            case "load", [address] if result and space is Space.DEVICE:
                self._assign(result, self._load_from_buffer(address.id, result.type))
            case "store", [address, value] if space is Space.DEVICE:
                self._store_to_buffer(address.id, value)
            case "load", [index] if result and space:
                word = module.compute(Op.Load, module.type(I32), self._word_at(space, index.id))
                self._assign(result, word)
            case "store", [index, value] if space:
                module.write(Op.Store, self._word_at(space, index.id), value.id)
            case "atomic and" | "atomic or", [index, value] if space:
                self._atomic(_ATOMICS[operation], self._word_at(space, index.id), value.id)
            case "gpu_barrier" | "gpu_rendezvous", []:
                self._barrier()
            case _ if result:
                self._assign(result, self._operations.compute(operation, result.type, operands))
            case _:
                raise Unsupported(f"a call of `{operation}`")

    def _read(self, value: Value) -> Id:
        if isinstance(value, Constant):
            return self._module.constant(value)
        assert isinstance(value, Register)
        if variable := self._variables.get(value):
            return self._module.compute(Op.Load, self._module.type(value.type), variable)
        return self._results[value]

    def _assign(self, register: Register, value: Id) -> None:
        if variable := self._variables.get(register):
            self._module.write(Op.Store, variable, value)
        else:
            self._results[register] = value

    def _forget(self, values: tuple[Value, ...]) -> None:
        for value in values:
            if isinstance(value, Register) and value in self._variables:
                self._assign(value, self._module.compute(Op.Undef, self._module.type(value.type)))

    def _variable(self, type: Type) -> Id:
        initial = [self._module.constant(FALSE)] if type == BOOL else []  # For the flags.
        return self._module.variable(StorageClass.Function, self._module.type(type), *initial)

    def _array(self, space: Space, size: int) -> Id:
        module, words = self._module, -(-size // 4)
        if space is Space.ARGUMENTS:
            return module.push_constants(words)
        return module.variable(_STORAGE[space], module.word_array_type(words))

    def _word_at(self, space: Space, index: Id) -> Id:
        """Return a pointer to a word of a space's array."""
        module = self._module
        path = [module.word(0), index] if space is Space.ARGUMENTS else [index]
        pointer_type = module.pointer_type(_STORAGE[space], module.type(I32))
        return module.compute(Op.AccessChain, pointer_type, self._arrays[space], *path)

    def _load_from_buffer(self, address: Id, type: Type) -> Id:
        module, (stored, pointer) = self._module, self._in_buffer(address, type)
        value = module.compute(Op.Load, stored, pointer, _ALIGNED, type.bits // 8)
        return module.compute(Op.UConvert, module.type(I32), value) if type.bits < 32 else value

    def _store_to_buffer(self, address: Id, operand: Operand) -> None:
        module, (value, type) = self._module, operand
        stored, pointer = self._in_buffer(address, type)
        if type.bits < 32:
            value = module.compute(Op.UConvert, stored, value)
        module.write(Op.Store, pointer, value, _ALIGNED, type.bits // 8)

    def _in_buffer(self, address: Id, type: Type) -> tuple[Id, Id]:
        """Return a type as a buffer stores it, and a pointer to one at this address."""
        module = self._module
        stored = module.type(type) if type == FLOAT else module.integer_type(type.bits)
        pointer_type = module.pointer_type(StorageClass.PhysicalStorageBuffer, stored)
        return stored, module.compute(Op.ConvertUToPtr, pointer_type, address)

    def _atomic(self, op: Op, pointer: Id, value: Id) -> None:
        module = self._module
        scope, semantics = module.word(Scope.Workgroup), module.word(_RELAXED)
        module.compute(op, module.type(I32), pointer, scope, semantics, value)

    def _barrier(self) -> None:
        module = self._module
        scope, semantics = module.word(Scope.Workgroup), module.word(_ORDERS_THREADGROUP_MEMORY)
        module.write(Op.ControlBarrier, scope, scope, semantics)

    def _for_any_thread(self, condition: Id) -> Id:
        """Return whether a condition holds for any thread of the threadgroup."""
        module = self._module
        self._barrier()  # The last vote has been read.
        self._atomic(Op.AtomicAnd, self._votes, module.word(0))
        self._barrier()
        vote = self._operations.compute("zext", I32, [Operand(condition, BOOL)])
        self._atomic(Op.AtomicOr, self._votes, vote)
        self._barrier()
        outcome = module.compute(Op.Load, module.type(I32), self._votes)
        return self._operations.compute("trunc", BOOL, [Operand(outcome, I32)])

    @cached_property
    def _votes(self) -> Id:
        return self._module.variable(StorageClass.Workgroup, self._module.type(I32))
