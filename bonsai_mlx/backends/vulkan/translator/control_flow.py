"""Stage 3: turns blocks and branches into nested ifs and loops.

Each block has a flag, which a thread sets where it would have branched to that block. The blocks
are laid out so that every branch goes forward, or back to the top of a loop, and each runs under
`if (flag)`:

    a: branch to b or c         a; flag_b = ...; flag_c = ...
    b: branch to c or d         if (flag_b) { b; flag_c = ...; flag_d = ... }
    c: branch to d              if (flag_c) { c }
    d: return                   d

No block is copied, so threads that take different ways to a barrier or a shuffle still meet at it.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from bonsai_mlx.backends.vulkan.translator.ir import (
    BOOL,
    FALSE,
    TRUE,
    Blocks,
    Instruction,
    Register,
    Unsupported,
    Value,
)

_RETURN = "return"  # Stands for a successor, where a block has none.


class If(NamedTuple):
    """Runs its body if the condition holds."""

    condition: Register
    body: "list[Statement]"


class Loop(NamedTuple):
    """Runs its body once, and again for as long as the condition then holds."""

    condition: Register
    body: "list[Statement]"
    shared: bool = False  # Whether all threads repeat while the condition holds for any of them.


Statement = Instruction | If | Loop


def structure(blocks: Blocks) -> list[Statement]:
    """Return statements that do what the blocks do. Every flag must start out false."""
    statements, _ = _Nesting(blocks).region(next(iter(blocks)))
    return _lift_rendezvous(statements)


class Graph:
    """The order, dominators and loops of the blocks that the entry can reach.

    A block *dominates* another if every way to the other passes through it. A loop's *header* is
    the block that dominates the rest of the loop, and that its branches go back to.
    """

    def __init__(self, blocks: Blocks) -> None:
        self.order = _reverse_postorder(blocks)
        self._position = {label: n for n, label in enumerate(self.order)}
        self._predecessors = defaultdict[str, list[str]](list)
        for label in self.order:
            for successor in blocks[label].successors:
                self._predecessors[successor].append(label)

        self.dominator: dict[str, str] = {}  # The nearest one, for each block but the entry.
        for label in self.order[1:]:
            first, *others = (p for p in self._predecessors[label] if not self.goes_back(p, label))
            for other in others:
                first = self._common_dominator(first, other)
            self.dominator[label] = first
        # Each loop's blocks, by its header. A loop comes before the loops inside it.
        self.loops = {label: loop for label in self.order if (loop := self._loop_at(label))}

    def goes_back(self, origin: str, target: str) -> bool:
        return self._position[target] <= self._position[origin]

    def _common_dominator(self, one: str, other: str) -> str:
        while one != other:
            if self._position[one] > self._position[other]:
                one = self.dominator[one]
            else:
                other = self.dominator[other]
        return one

    def _loop_at(self, header: str) -> set[str]:
        """Return the blocks that lead back to this one. There are none unless it is a header."""
        unseen = [p for p in self._predecessors[header] if self.goes_back(p, header)]
        if any(self._common_dominator(header, origin) != header for origin in unseen):
            raise Unsupported("a loop that can be entered at two places")
        loop = {header} if unseen else set()
        while unseen:
            if (label := unseen.pop()) not in loop:
                loop.add(label)
                unseen += self._predecessors[label]
        return loop


def _reverse_postorder(blocks: Blocks) -> list[str]:
    """Order the blocks so that only a loop's branches go back. This is a depth-first search."""
    entry = next(iter(blocks))
    path, seen, finished = [entry], {entry}, []
    while path:
        if unseen := [label for label in blocks[path[-1]].successors if label not in seen]:
            path.append(unseen[-1])
            seen.add(unseen[-1])
        else:
            finished.append(path.pop())
    return finished[::-1]


class _Region(NamedTuple):
    """The statements for a block and for those nested in it, and where a thread may go next."""

    statements: list[Statement]
    exits: set[str]


class _Nesting:
    """Nests each block in its nearest dominator, or puts it after the loop that it leaves."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._graph = blocks, Graph(blocks)
        self._after_block = defaultdict[str, list[str]](list)
        self._after_loop = defaultdict[str, list[str]](list)  # By the loop's header.
        loops = self._graph.loops.items()
        for label, dominator in self._graph.dominator.items():
            left = [header for header, loop in loops if dominator in loop and label not in loop]
            if left:
                self._after_loop[left[0]].append(label)  # The outermost.
            else:
                self._after_block[dominator].append(label)

    def region(self, label: str) -> _Region:
        """Return the region for a thread that has reached this block."""
        exits = set(self._blocks[label].successors) or {_RETURN}
        region = self._followed_by(_Region([*self._block(label)], exits), self._after_block[label])
        if label not in self._graph.loops:
            return region
        repeat = _repeat_flag(label)
        loop = Loop(repeat, [self._forget(label), _assign(repeat, FALSE), *region.statements])
        return self._followed_by(_Region([loop], region.exits - {label}), self._after_loop[label])

    def _forget(self, header: str) -> Instruction:
        """Say which values a loop's next round cannot need from the last: all but its phis'.

        Behind the flags a driver cannot see that, and would keep a GPU register for each.
        """
        dead = []
        for label in sorted(self._graph.loops[header]):
            dead += [each.result for each in self._blocks[label].instructions if each.result]
            for successor in self._blocks[label].successors:
                if successor != header:
                    dead += [_incoming(phi) for phi in self._phis(successor)]
        return Instruction(None, "forget", tuple(dead))

    def _phis(self, label: str) -> dict[Register, dict[str, Value]]:
        """Return a block's phis, each with its value for each predecessor."""
        return {
            each.result: dict(zip(each.origins, each.operands, strict=True))
            for each in self._blocks[label].instructions
            if each.result and each.operation == "phi"
        }

    def _followed_by(self, first: _Region, labels: list[str]) -> _Region:
        statements, exits = first
        for label in labels:
            region, flag = self.region(label), _entry_flag(label)
            if exits == {label}:  # Every thread comes here, so no test is needed.
                statements += region.statements
            else:
                statements += [If(flag, region.statements), _assign(flag, FALSE)]
            exits = exits - {label} | region.exits
        return _Region(statements, exits)

    def _block(self, label: str) -> Iterator[Instruction]:
        """Yield a block's instructions, and then what it tells its successors.

        A phi's value waits in a register of its own. Were it put straight into the phi's, it could
        replace a value that another phi, or the code after a loop, still needs.
        """
        block = self._blocks[label]
        for instruction in block.instructions:
            if instruction.result and instruction.operation == "phi":
                yield _assign(instruction.result, _incoming(instruction.result))
            else:
                yield instruction
        for successor, condition in block.successors.items():
            for phi, values in self._phis(successor).items():
                yield _assign(_incoming(phi), values[label])
            repeats = self._graph.goes_back(label, successor)
            yield _assign((_repeat_flag if repeats else _entry_flag)(successor), condition)


def _lift_rendezvous(statements: list[Statement]) -> list[Statement]:
    """Move each rendezvous out of the ifs and loops around it, so that all threads reach it.

    Where subgroups are narrower than 32 lanes, a shuffle goes through memory, between barriers. But
    a barrier needs the whole threadgroup, and a SIMD group may shuffle while the others skip it.
    """
    lifted: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Instruction):
            lifted.append(statement)
            continue
        condition, body = statement.condition, _lift_rendezvous(statement.body)
        if isinstance(statement, If):
            lifted += _guarded(condition, body)
        elif any(map(_is_for_all_threads, body)):
            # All threads go round, but only the active ones do the work.
            active = Register(f"{condition.name}.active", BOOL)
            shared = Loop(
                active, [*_guarded(active, body), _assign(active, condition)], shared=True
            )
            lifted += [_assign(active, TRUE), shared]
        else:
            lifted.append(Loop(condition, body))
    return lifted


def _guarded(condition: Register, body: list[Statement]) -> Iterator[Statement]:
    """Put a body under an if, which is cut in two at each statement that is for all threads."""
    for for_all, group in groupby(body, _is_for_all_threads):
        statements = list(group)
        yield from statements if for_all else [If(condition, statements)]


def _is_for_all_threads(statement: Statement) -> bool:
    if isinstance(statement, Instruction):
        return statement.operation == "gpu_rendezvous"
    return isinstance(statement, Loop) and statement.shared


def _entry_flag(label: str) -> Register:
    return Register(f"{label}.entered", BOOL)


def _repeat_flag(header: str) -> Register:
    return Register(f"{header}.repeated", BOOL)


def _incoming(phi: Register) -> Register:
    return Register(f"{phi.name}.incoming", phi.type)


def _assign(register: Register, value: Value) -> Instruction:
    return Instruction(register, "copy", (value,))
