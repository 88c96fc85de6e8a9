"""The translator's first stage reads LLVM IR, and refuses what it does not know."""

import pytest

from bonsai_mlx import BackendError
from bonsai_mlx.backends.vulkan.translator.ir import (
    BOOL,
    FLOAT,
    I32,
    I64,
    POINTER,
    TRUE,
    Constant,
    GlobalAddress,
    Instruction,
    Register,
    Type,
)
from bonsai_mlx.backends.vulkan.translator.parser import parse

PREAMBLE = """; ModuleID = '-'
%half = type { i16 }
%"struct.bonsai::Group" = type { [3 x %half], float, i8 }
@stage = external dso_local local_unnamed_addr global [10 x %"struct.bonsai::Group"], align 4
"""


def function(*lines, parameters="ptr %0", preamble=PREAMBLE):
    """Parse a kernel with these lines. Labels are not indented, as in LLVM's own output."""
    body = "".join(f"{line}\n" if line.endswith(":") else f"  {line}\n" for line in lines)
    return parse(f"{preamble}define dso_local void @kernel({parameters}) #0 {{\n{body}}}\n")


def instruction(line):
    (found,) = function(line, "ret void").blocks["%1"].instructions
    return found


def test_parameters_and_globals_have_their_sizes_as_c_lays_them_out():
    parameters = 'ptr noalias captures(none) %0, ptr byval(%"struct.bonsai::Group") align 4 %1'
    kernel = function("ret void", parameters=parameters)
    assert [size for _, size in kernel.parameters] == [None, 16]
    assert (kernel.globals, list(kernel.blocks)) == ({"@stage": 160}, ["%2"])


def test_promises_and_metadata_are_dropped():
    a, result = Register("%2", I32), Register("%3", I32)
    assert instruction("%3 = add nuw nsw i32 %2, -1, !dbg !7") == Instruction(
        result, "add", (a, Constant(0xFFFFFFFF, I32))
    )
    call = "%3 = tail call range(i32 0, 33) i32 @llvm.ctlz.i32(i32 noundef %2, i1 true) #4"
    assert instruction(call) == Instruction(result, "llvm.ctlz.i32", (a, TRUE))
    assert instruction("%3 = icmp samesign ult i32 %2, 5")[:2] == (Register("%3", BOOL), "icmp ult")


@pytest.mark.parametrize(
    ("literal", "bits"),
    [
        ("1.500000e+00", 0x3FC00000),
        ("-0.000000e+00", 0x80000000),
        ("0x3FB99999A0000000", 0x3DCCCCCD),
        ("0xFFF0000000000000", 0xFF800000),
        ("0x36A0000000000000", 1),
    ],
)
def test_a_float_keeps_its_bits(literal, bits):
    assert instruction(f"%3 = fneg float {literal}").operands == (Constant(bits, FLOAT),)


def test_an_element_s_address_becomes_indexes_and_strides():
    line = '%3 = getelementptr inbounds %"struct.bonsai::Group", ptr %0, i64 %2, i32 0, i64 2'
    pointer, *terms = instruction(line).operands
    assert pointer == Register("%0", POINTER)
    assert terms == [Register("%2", I64), *(Constant(n, I64) for n in (16, 0, 1, 2, 2))]
    field = instruction('%3 = getelementptr %"struct.bonsai::Group", ptr %0, i64 0, i32 1')
    assert field.operands[-2].bits == 8
    store = instruction("store i8 7, ptr getelementptr (i8, ptr @stage, i64 12), align 4")
    assert store.operands == (GlobalAddress("@stage", 12), Constant(7, Type("integer", 8)))


def test_a_switch_gives_each_successor_one_condition():
    cases = "switch i32 %9, label %4 [\n    i32 1, label %3\n    i32 5, label %3\n  ]"
    entry = function(cases, "3:", "br label %4", "4:", "ret void").blocks["%1"]
    rules = {"icmp eq": int.__eq__, "icmp ne": int.__ne__, "and": min, "or": max}
    for selector, expected in [(1, "%3"), (5, "%3"), (2, "%4")]:
        values = {Register("%9", I32): selector}
        for result, operation, operands, *_ in entry.instructions:
            values[result] = rules[operation](*(values.get(x, x[0]) for x in operands))
        assert [label for label, when in entry.successors.items() if values[when]] == [expected]


@pytest.mark.parametrize(
    "line",
    [
        "%3 = fdiv float %2, %2",
        "%3 = fadd fast float %2, %2",
        "%3 = fpext float %2 to double",
        "%3 = add <4 x i32> %2, %2",
        "%3 = add i128 %2, %2",
        "%3 = load volatile i32, ptr %0, align 4",
        "%3 = load i32, ptr %0, align 4, something",
        "%3 = atomicrmw add ptr %0, i32 1 monotonic, align 4",
        "%3 = alloca i32, i64 %2, align 4",
        "store ptr null, ptr %0, align 8",
    ],
)
def test_an_unknown_instruction_is_an_error_that_quotes_it(line):
    with pytest.raises(BackendError, match="The SPIR-V translator does not support") as error:
        instruction(line)
    assert f"`{line}`" in str(error.value)


def test_a_table_of_constants_and_a_second_function_are_refused():
    with pytest.raises(BackendError, match="@table = private"):
        function("ret void", preamble="@table = private constant [2 x i32] [i32 1, i32 2]\n")
    with pytest.raises(BackendError, match="2 functions"):
        function("ret void", preamble="define void @other() {\n  ret void\n}\n")
