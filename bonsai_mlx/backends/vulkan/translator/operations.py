"""The SPIR-V for each instruction that only computes a result from its operands.

An integer of any width is held in 32 or 64 bits, with zeros above it. So an instruction that could
set those bits clears them again, and one that reads a sign first spreads the sign over them.
"""

import re
from typing import NamedTuple

from bonsai_mlx.backends.vulkan.translator.ir import (
    BOOL,
    FLOAT,
    I32,
    Constant,
    Type,
    Unsupported,
    integer,
)
from bonsai_mlx.backends.vulkan.translator.opcodes import BuiltIn, Decoration, Glsl, Op, Scope
from bonsai_mlx.backends.vulkan.translator.spirv import Id, Module, container

_LOGICAL = {"and": Op.LogicalAnd, "or": Op.LogicalOr, "xor": Op.LogicalNotEqual}
_UNSIGNED: dict[str, Op | Glsl] = {
    "add": Op.IAdd,
    "sub": Op.ISub,
    "mul": Op.IMul,
    "udiv": Op.UDiv,
    "urem": Op.UMod,
    "shl": Op.ShiftLeftLogical,
    "lshr": Op.ShiftRightLogical,
    "and": Op.BitwiseAnd,
    "or": Op.BitwiseOr,
    "xor": Op.BitwiseXor,
    "llvm.umin": Glsl.UMin,
    "llvm.umax": Glsl.UMax,
}
_SIGNED: dict[str, Op | Glsl] = {
    "sdiv": Op.SDiv,
    "ashr": Op.ShiftRightArithmetic,
    "llvm.smin": Glsl.SMin,
    "llvm.smax": Glsl.SMax,
}
_UNSIGNED_COMPARISONS = {
    "icmp eq": Op.IEqual,
    "icmp ne": Op.INotEqual,
    "icmp ult": Op.ULessThan,
    "icmp ule": Op.ULessThanEqual,
    "icmp ugt": Op.UGreaterThan,
    "icmp uge": Op.UGreaterThanEqual,
}
_SIGNED_COMPARISONS = {
    "icmp slt": Op.SLessThan,
    "icmp sle": Op.SLessThanEqual,
    "icmp sgt": Op.SGreaterThan,
    "icmp sge": Op.SGreaterThanEqual,
}
# There is no `fdiv`: Vulkan's is approximate, so kernels must call `precise::divide`.
_FLOAT_ARITHMETIC: dict[str, Op | Glsl] = {
    "fadd": Op.FAdd,
    "fsub": Op.FSub,
    "fmul": Op.FMul,
    "fneg": Op.FNegate,
    "llvm.fma": Glsl.Fma,
    "llvm.fabs": Glsl.FAbs,
    "llvm.rint": Glsl.RoundEven,
    "llvm.minnum": Glsl.NMin,
    "llvm.maxnum": Glsl.NMax,
    "gpu_estimate_inverse_root": Glsl.InverseSqrt,
}
# These take their operands just as they are held.
_DIRECT = {
    "select": Op.Select,
    "bitcast": Op.Bitcast,
    "fcmp oeq": Op.FOrdEqual,
    "fcmp one": Op.FOrdNotEqual,
    "fcmp olt": Op.FOrdLessThan,
    "fcmp ole": Op.FOrdLessThanEqual,
    "fcmp ogt": Op.FOrdGreaterThan,
    "fcmp oge": Op.FOrdGreaterThanEqual,
    "fcmp ueq": Op.FUnordEqual,
    "fcmp une": Op.FUnordNotEqual,
    "fcmp ult": Op.FUnordLessThan,
    "fcmp ule": Op.FUnordLessThanEqual,
    "fcmp ugt": Op.FUnordGreaterThan,
    "fcmp uge": Op.FUnordGreaterThanEqual,
}
_THREAD_INDEXES = {
    "gpu_local_index": BuiltIn.LocalInvocationIndex,
    "gpu_subgroup_index": BuiltIn.SubgroupId,
    "gpu_subgroup_lane": BuiltIn.SubgroupLocalInvocationId,
}
_AXES = {"gpu_threadgroup_x": 0, "gpu_threadgroup_y": 1, "gpu_threadgroup_z": 2}
_SHUFFLES = {
    "gpu_subgroup_shuffle": Op.GroupNonUniformShuffle,
    "gpu_subgroup_shuffle_xor": Op.GroupNonUniformShuffleXor,
}
_REDUCTIONS = {
    "gpu_subgroup_sum": Op.GroupNonUniformIAdd,
    "gpu_subgroup_max": Op.GroupNonUniformFMax,
}

_TYPE_SUFFIX = re.compile(r"\.[if]\d+$")  # As in llvm.umin.i32.
_REDUCE, _FOUR_PACKED_BYTES = 0, 0  # Options of the reductions and of the dot products.


class Operand(NamedTuple):
    """A value in the module, and its type in the kernel."""

    id: Id
    type: Type


class Operations:
    """Writes operations into a module."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def compute(self, operation: str, type: Type, operands: list[Operand]) -> Id:
        """Write an operation whose result has this type, and return the result."""
        name, ids = _TYPE_SUFFIX.sub("", operation), [operand.id for operand in operands]
        if name in ("copy", "freeze"):
            return ids[0]
        if name in _DIRECT:
            return self._op(_DIRECT[name], type, *ids)
        if name in _FLOAT_ARITHMETIC:
            result = self._op(_FLOAT_ARITHMETIC[name], FLOAT, *ids)
            self._module.decorate(result, Decoration.NoContraction)  # Neither fuse nor reorder it.
            return result
        if name in _LOGICAL and type == BOOL:
            return self._op(_LOGICAL[name], BOOL, *ids)
        if name in _UNSIGNED:
            return self._wrapped(_UNSIGNED[name], type, *map(self._unsigned, operands))
        if name in _SIGNED:
            return self._wrapped(_SIGNED[name], type, *map(self._signed, operands))
        if name in _UNSIGNED_COMPARISONS:
            return self._op(_UNSIGNED_COMPARISONS[name], BOOL, *map(self._unsigned, operands))
        if name in _SIGNED_COMPARISONS:
            return self._op(_SIGNED_COMPARISONS[name], BOOL, *map(self._signed, operands))
        special = (
            self._cast(name, type, operands)
            or self._composite(name, type, operands)
            or self._gpu_intrinsic(name, type, ids)
        )
        if not special:
            raise Unsupported(f"the instruction `{operation}`")
        return special

    def _cast(self, name: str, type: Type, operands: list[Operand]) -> Id | None:
        match name, operands:
            case "zext" | "trunc" | "sext", [source]:
                signed = name == "sext"
                value = self._signed(source) if signed else self._unsigned(source)
                if _arithmetic_type(source.type) == _arithmetic_type(type):
                    return self._narrowed(value, type)
                return self._wrapped(Op.SConvert if signed else Op.UConvert, type, value)
            case "uitofp", [source]:
                return self._op(Op.ConvertUToF, FLOAT, self._unsigned(source))
            case "sitofp", [source]:
                return self._op(Op.ConvertSToF, FLOAT, self._signed(source))
            case "fptoui", [source]:
                return self._wrapped(Op.ConvertFToU, type, source.id)
            case "fptosi", [source]:
                return self._wrapped(Op.ConvertFToS, type, source.id)
        return None

    def _composite(self, name: str, type: Type, operands: list[Operand]) -> Id | None:
        """Write an instruction of LLVM's that SPIR-V lacks, or has only in another form."""

        def do(operation: str, *operands: Operand) -> Operand:
            result_type = operands[0].type
            return Operand(self.compute(operation, result_type, list(operands)), result_type)

        def number(value: int, type: Type = type) -> Operand:
            return Operand(self._module.constant(integer(value, type)), type)

        def bits_of(x: Operand, mask: int) -> Operand:
            return do("and", Operand(self._op(Op.Bitcast, I32, x.id), I32), number(mask, I32))

        match name, operands:
            case "srem", [a, b]:  # Vulkan leaves its own undefined for negative operands.
                return do("sub", a, do("mul", do("sdiv", a, b), b)).id
            case "llvm.usub.sat", [a, b]:
                return do("sub", do("llvm.umax", a, b), b).id
            case "llvm.abs", [a, _]:
                return self._wrapped(Glsl.SAbs, type, self._signed(a))
            case "llvm.ctpop", [a] if container(type) == I32:
                return self._op(Op.BitCount, type, a.id)
            case "llvm.ctlz", [a, _] if type == I32:
                highest = Operand(self._op(Glsl.FindUMsb, type, a.id), type)  # -1 if there is none.
                return do("sub", number(31), highest).id
            case "llvm.fshl", [high, low, count]:  # The top half of both, shifted left as one.
                left = do("urem", count, number(type.bits))
                right = do("sub", number(type.bits - 1), left)
                # In two shifts, since one by the whole width is undefined.
                carried = do("lshr", do("lshr", low, number(1)), right)
                return do("or", do("shl", high, left), carried).id
            case "llvm.copysign", [magnitude, sign]:
                bits = do("or", bits_of(magnitude, 0x7FFFFFFF), bits_of(sign, 0x80000000))
                return self._op(Op.Bitcast, FLOAT, bits.id)
        return None

    def _gpu_intrinsic(self, name: str, type: Type, ids: list[Id]) -> Id | None:
        """Write one of the functions of intrinsics.h."""
        module = self._module
        subgroup = module.word(Scope.Subgroup)
        if name in _THREAD_INDEXES:
            return module.read_built_in(_THREAD_INDEXES[name], module.type(I32))
        if name in _AXES:
            position = module.read_built_in(BuiltIn.WorkgroupId, module.vector_type(I32, 3))
            return self._op(Op.CompositeExtract, I32, position, _AXES[name])
        if name in _SHUFFLES:
            return self._op(_SHUFFLES[name], type, subgroup, *ids)
        if name in _REDUCTIONS:
            return self._op(_REDUCTIONS[name], type, subgroup, _REDUCE, *ids)
        match name, ids:
            case "gpu_subgroup_ballot", [vote]:
                masks = module.vector_type(I32, 4)
                votes = module.compute(Op.GroupNonUniformBallot, masks, subgroup, vote)
                return self._op(Op.CompositeExtract, I32, votes, 0)
            case "gpu_dot_signed", [a, b]:
                return self._op(Op.SDot, I32, a, b, _FOUR_PACKED_BYTES)
            case "gpu_dot_unsigned", [unsigned, signed]:
                return self._op(Op.SUDot, I32, signed, unsigned, _FOUR_PACKED_BYTES)
            case "gpu_half_to_float", [bits]:
                both = module.compute(Glsl.UnpackHalf2x16, module.vector_type(FLOAT, 2), bits)
                return self._op(Op.CompositeExtract, FLOAT, both, 0)
            case "gpu_estimate_reciprocal", [x]:
                one = module.constant(Constant(0x3F800000, FLOAT))
                return self._op(Op.FDiv, FLOAT, one, x)
        return None

    def _unsigned(self, operand: Operand) -> Id:
        if operand.type != BOOL:
            return operand.id
        return self._op(Op.Select, I32, operand.id, self._module.word(1), self._module.word(0))

    def _signed(self, operand: Operand) -> Id:
        value, wide = self._unsigned(operand), _arithmetic_type(operand.type)
        if operand.type == wide:
            return value
        spare = self._module.word(wide.bits - operand.type.bits)
        at_top = self._op(Op.ShiftLeftLogical, wide, value, spare)
        return self._op(Op.ShiftRightArithmetic, wide, at_top, spare)

    def _narrowed(self, value: Id, type: Type) -> Id:
        """Keep as many of a value's bits as the type has."""
        wide = _arithmetic_type(type)
        if type == wide:
            return value
        mask = self._module.constant(Constant(2**type.bits - 1, wide))
        value = self._op(Op.BitwiseAnd, wide, value, mask)
        return self._op(Op.IEqual, BOOL, value, mask) if type == BOOL else value

    def _wrapped(self, op: Op | Glsl, type: Type, *operands: Id) -> Id:
        """Write an instruction whose result wraps around at the type's width."""
        return self._narrowed(self._op(op, _arithmetic_type(type), *operands), type)

    def _op(self, op: Op | Glsl, type: Type, *operands: int) -> Id:
        return self._module.compute(op, self._module.type(type), *operands)


def _arithmetic_type(type: Type) -> Type:
    """The type in which an integer's arithmetic is done. A Boolean is 0 or 1 there."""
    return I32 if type == BOOL else container(type)
