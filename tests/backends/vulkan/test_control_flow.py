"""The translator's third stage nests blocks in ifs and loops, and keeps each thread's path."""

from collections import defaultdict
from itertools import islice
from random import Random

import pytest

from bonsai_mlx import BackendError
from bonsai_mlx.backends.vulkan.translator.control_flow import Graph, If, Loop, structure
from bonsai_mlx.backends.vulkan.translator.ir import (
    BOOL,
    I32,
    Block,
    Constant,
    Instruction,
    Register,
    integer,
)


def blocks_of(edges, meeting=""):
    """Make blocks from text such as "a:bc b:c c:". Those in `meeting` have a rendezvous."""
    blocks = {}
    for label, targets in (word.split(":") for word in edges.split()):
        successors = {target: Register(label + target, BOOL) for target in targets}
        calls = [label, "gpu_rendezvous"] if label in meeting else [label]
        blocks[label] = Block([Instruction(None, call) for call in calls], successors)
    return blocks


def outline(statements):
    """Show the blocks, with an if as (...), a loop as [...], and a rendezvous as !."""
    text = ""
    for each in statements:
        if isinstance(each, If):
            text += f"({inner})" if (inner := outline(each.body)) else ""
        elif isinstance(each, Loop):
            text += f"{'all' if each.shared else ''}[{outline(each.body)}]"
        else:
            text += {"copy": "", "forget": "", "gpu_rendezvous": "!"}.get(each[1], each[1])
    return text


def execute(statements, values):
    """Run one thread, and yield each call. The caller sets the conditions that follow it."""
    for each in statements:
        if isinstance(each, If):
            if values[each.condition]:
                yield from execute(each.body, values)
        elif isinstance(each, Loop):
            yield from execute(each.body, values)
            while values[each.condition]:
                yield from execute(each.body, values)
        elif each.operation == "copy":
            (source,) = each.operands
            values[each.result] = source.bits if isinstance(source, Constant) else values[source]
        elif each.operation == "forget":
            values.update(dict.fromkeys(each.operands, "forgotten"))
        elif each.operation != "gpu_rendezvous":
            yield each.operation


def test_dominators_and_loops_are_found():
    graph = Graph(blocks_of("a:bf b:c c:de d:c e:bf f: z:a"))
    assert graph.dominator == {"b": "a", "c": "b", "d": "c", "e": "c", "f": "a"}
    assert graph.loops == {"b": set("bcde"), "c": set("cd")}


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ("a:b b:c c:", "abc"),
        ("a:bc b:d c:d d:", "a(b)(c)d"),
        ("a:bc b:cd c:d d:", "a(b)(c)d"),
        ("a:bc b: c:d d:", "a(b)(cd)"),
        ("a:b b:bc c:", "a[b]c"),
        ("a:b b:c c:de d:cf e:bf f:", "a[b[c(d)](e)]f"),
    ],
    ids=["row", "diamond", "shortcut", "early return", "loop", "exit from two loops"],
)
def test_a_block_is_tested_for_only_where_a_thread_may_skip_it(edges, expected):
    assert outline(structure(blocks_of(edges))) == expected


def test_a_rendezvous_is_lifted_out_of_ifs_and_makes_its_loops_everyone_s():
    assert outline(structure(blocks_of("a:bd b:cd c:d d:", meeting="c"))) == "a(b(c))!d"
    assert outline(structure(blocks_of("a:bd b:c c:bd d:", meeting="b"))) == "aall[(b)!(c)]d"


def test_a_loop_with_two_entries_is_refused():
    with pytest.raises(BackendError, match="entered at two places"):
        structure(blocks_of("a:bc b:c c:b"))


def test_phis_take_their_values_all_at_once():
    blocks, x, y = blocks_of("a:b b:bc c:"), Register("x", I32), Register("y", I32)
    blocks["b"].instructions[:0] = [
        Instruction(x, "phi", (integer(1), y), ("a", "b")),
        Instruction(y, "phi", (integer(2), x), ("a", "b")),
    ]
    values = defaultdict(int, {Register(edge, BOOL): 1 for edge in ("ab", "bb")})
    calls = islice(execute(structure(blocks), values), 1, 4)
    assert [(values[x], values[y]) for _ in calls] == [(1, 2), (2, 1), (1, 2)]


def test_a_thread_takes_the_same_path_as_through_the_branches_of_random_graphs():
    rng, labels, with_loops = Random(0), "abcdefghi", 0
    for _ in range(1500):
        targets = ("".join(rng.sample(labels[1:], rng.choice([0, 1, 2, 2, 3]))) for _ in labels)
        edges = " ".join(map(":".join, zip(labels, targets, strict=True)))
        blocks = blocks_of(edges, meeting=rng.sample(labels, 2))
        try:
            statements = structure(blocks)
        except BackendError:
            continue
        with_loops += bool(Graph(blocks).loops)
        values, expected = defaultdict(int), "a"
        thread = execute(statements, values)
        for _ in range(40):
            assert next(thread, None) == expected, edges
            successors = blocks[expected].successors if expected else {}
            expected = rng.choice([*successors] or [None])
            values.update({when: target == expected for target, when in successors.items()})
    assert with_loops > 200
