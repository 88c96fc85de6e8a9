"""The translator's second stage turns pointers into integers."""

import pytest

from bonsai_mlx import BackendError
from bonsai_mlx.backends.vulkan.translator.ir import POINTER, Space
from bonsai_mlx.backends.vulkan.translator.pointers import find_spaces, lower
from tests.backends.vulkan.test_parser import function


def accesses(*lines):
    """The operation and the space of each access to memory, apart from reading the arguments."""
    blocks, _ = lower(function(*lines, "ret void"))
    found = [each for block in blocks.values() for each in block.instructions]
    assert POINTER not in {value.type for each in found for value in each.operands}
    return [(x.operation, x.space) for x in found if x.space not in (None, Space.ARGUMENTS)]


def test_a_pointer_is_traced_to_its_root_through_loops_and_choices():
    kernel = function(
        "%local = alloca [4 x i32], align 4",
        "br label %2",
        "2:",
        "%walker = phi ptr [ poison, %1 ], [ %next, %2 ]",
        "%next = select i1 %9, ptr %walker, ptr @stage",
        "%element = getelementptr i32, ptr %0, i64 1",
        "br label %2",
    )
    spaces = find_spaces(kernel)
    assert [spaces[name] for name in ("%local", "%walker", "%element")] == [
        Space.THREAD,
        Space.THREADGROUP,
        Space.DEVICE,
    ]


def test_each_space_s_arrays_lie_side_by_side():
    locals_ = "%3 = alloca [5 x i8], align 1", "%4 = alloca i32, align 4"
    _, sizes = lower(function(*locals_, "ret void", parameters="ptr %0, ptr byval([4 x i32]) %1"))
    assert sizes == {Space.ARGUMENTS: 24, Space.THREADGROUP: 160, Space.THREAD: 20}


def test_a_byte_is_stored_atomically_only_where_threads_share_its_word():
    shared, own = Space.THREADGROUP, Space.THREAD
    assert accesses("store i8 1, ptr %0, align 1") == [("store", Space.DEVICE)]
    assert accesses("store i8 1, ptr @stage, align 1") == [
        ("atomic and", shared),
        ("atomic or", shared),
    ]
    assert accesses("%2 = alloca i32, align 4", "store i8 1, ptr %2, align 1") == [
        ("load", own),
        ("store", own),
    ]


def test_wide_values_and_structures_move_in_words():
    assert accesses("%2 = load i64, ptr %0, align 4") == [("load", Space.DEVICE)] * 2
    copy = "call void @llvm.memcpy.p0.p0.i64(ptr align 16 @stage, ptr align 4 %0, i64 12, i1 false)"
    assert accesses(copy) == [("load", Space.DEVICE)] * 3 + [("store", Space.THREADGROUP)] * 3


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("%2 = select i1 %9, ptr %0, ptr @stage", "not always in the same kind of memory"),
        ("%2 = load ptr, ptr %0, align 8", "a pointer that comes from `load`"),
        ("store ptr %0, ptr %0, align 8", "64-bit pointer in memory"),
        ("%2 = load i24, ptr %0, align 4", "24-bit integer in memory"),
        ("%2 = load i32, ptr @stage, align 2", "aligned only to 2"),
        ("%2 = load i32, ptr poison, align 4", "an undefined pointer"),
        ("call void @llvm.memcpy.p0.p0.i64(ptr %0, ptr @stage, i64 8, i1 false)", "whole words"),
    ],
)
def test_what_vulkan_cannot_do_is_refused(line, complaint):
    with pytest.raises(BackendError, match=complaint):
        accesses(line)
