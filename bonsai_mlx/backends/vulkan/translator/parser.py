"""Stage 1: reads the text of LLVM IR, as far as Clang writes it for our kernels.

Structures and arrays end here, since they matter only for the offsets that they give. So do the
kinds of branch, which all become a condition for each successor.
"""

import re
import struct
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple, TypeVar

from bonsai_mlx.backends.vulkan.translator.ir import (
    BOOL,
    FLOAT,
    I64,
    POINTER,
    TRUE,
    Block,
    Blocks,
    Constant,
    Function,
    GlobalAddress,
    Instruction,
    Parameter,
    Register,
    Type,
    Unsupported,
    Value,
    integer,
)

Item = TypeVar("Item")

_TOKEN = re.compile(r'[%@]"[^"]*"|[%@]?[-+.$\w]+|\S')
_LABEL = re.compile(r"([-.$\w]+):")
# Comments, metadata and promises to the optimizer, none of which changes what the code does.
_REMARKS = re.compile(r";.*|, !.*|#\d+|\b(range|captures|dereferenceable|nofpclass)\([^)]*\)")
_PROMISES = {
    "disjoint", "exact", "inbounds", "nneg", "noalias", "nonnull", "noundef", "nsw", "nusw", "nuw",
    "readnone", "readonly", "samesign", "signext", "tail", "writeonly", "zeroext",
}  # fmt: skip
_HINTS = ("@llvm.assume", "@llvm.experimental.noalias.", "@llvm.lifetime.")

_BINARY = {
    "add", "sub", "mul", "udiv", "sdiv", "urem", "srem", "shl", "lshr", "ashr", "and", "or", "xor",
    "fadd", "fsub", "fmul",
}  # fmt: skip
_CASTS = {"trunc", "zext", "sext", "bitcast", "fptoui", "fptosi", "uitofp", "sitofp"}
_NAMED_CONSTANTS = {"true": 1, "false": 0, "undef": 0, "poison": 0}  # Any value serves as undef.


def parse(text: str) -> Function:
    """Parse a module that defines one function."""
    text = _REMARKS.sub("", text)
    definitions = re.findall(r"(?ms)^define [^(]*(.*?) \{\n(.*?)^\}", text)
    if len(definitions) != 1:
        raise Unsupported(f"a module of {len(definitions)} functions")
    ((parameter_list, body),) = definitions
    structures = dict(re.findall(r"(?m)^(%.*) = type (.*)", text))
    arrays = dict(_global_array(_Line(line, structures)) for line in re.findall(r"(?m)^@.*", text))
    line = _Line(parameter_list, structures)
    parameters = line.bracketed("(", line.parameter, ")")
    # LLVM numbers the parameters from 0, and gives the next number to the entry block.
    return Function(parameters, arrays, _blocks(body, f"%{len(parameters)}", structures))


class _Layout(NamedTuple):
    """How a type lies in memory."""

    size: int
    alignment: int
    element: "_Layout | None" = None  # Of an array.
    fields: "tuple[tuple[int, _Layout], ...]" = ()  # Of a structure, each after its offset.


def _structure(members: list[_Layout]) -> _Layout:
    """Lay out a structure as C does."""
    end, fields = 0, []
    for member in members:
        offset = end + -end % member.alignment
        fields.append((offset, member))
        end = offset + member.size
    alignment = max((member.alignment for member in members), default=1)
    return _Layout(end + -end % alignment, alignment, fields=tuple(fields))


class _Line:
    """A line's tokens. Each method reads one thing from the front."""

    def __init__(self, text: str, structures: dict[str, str]) -> None:
        self._text, self._structures = text, structures
        self._tokens = deque[str](token for token in _TOKEN.findall(text) if token not in _PROMISES)

    def unsupported(self) -> Unsupported:
        return Unsupported(f"`{' '.join(self._text.split())[:200]}`")

    def peek(self) -> str:
        return self._tokens[0] if self._tokens else ""

    def token(self) -> str:
        if not self._tokens:
            raise self.unsupported()
        return self._tokens.popleft()

    def accept(self, token: str) -> bool:
        """Read this token if it is next."""
        return self.peek() == token and bool(self.token())

    def expect(self, *tokens: str) -> None:
        if not all(map(self.accept, tokens)):
            raise self.unsupported()

    def separated(self, item: Callable[[], Item]) -> list[Item]:
        """Read one item or more, with commas between them."""
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def bracketed(self, opening: str, item: Callable[[], Item], closing: str) -> list[Item]:
        self.expect(opening)
        items = [] if self.peek() == closing else self.separated(item)
        self.expect(closing)
        return items

    def type(self) -> Type:
        name = self.token()
        if re.fullmatch(r"i\d+", name) and int(name[1:]) <= 64:
            return Type("integer", int(name[1:]))
        if name in ("float", "ptr"):
            return FLOAT if name == "float" else POINTER
        raise self.unsupported()

    def layout(self) -> _Layout:
        """Read any type that memory can hold."""
        if self.peek() in self._structures:
            return _Line(self._structures[self.token()], self._structures).layout()
        if self.peek() == "{":
            return _structure(self.bracketed("{", self.layout, "}"))
        if self.accept("["):
            length = int(self.token())
            self.expect("x")
            element = self.layout()
            self.expect("]")
            return _Layout(length * element.size, element.alignment, element)
        bits = self.type().bits
        if bits not in (8, 16, 32, 64):
            raise self.unsupported()
        return _Layout(bits // 8, bits // 8)

    def value(self, type: Type) -> Value:
        token = self.token()
        if token.startswith("%"):
            return Register(token, type)
        if token.startswith("@"):
            return GlobalAddress(token)
        if token == "getelementptr":
            return self._constant_address()
        if token in _NAMED_CONSTANTS:
            return Constant(_NAMED_CONSTANTS[token], type)
        try:
            return (
                Constant(_float_bits(token), type) if type == FLOAT else integer(int(token), type)
            )
        except ValueError:
            raise self.unsupported() from None

    def typed_value(self) -> Value:
        return self.value(self.type())

    def label(self) -> str:
        self.expect("label")
        return self.token()

    def alignment(self) -> int:
        self.expect(",", "align")
        return int(self.token())

    def parameter(self) -> Parameter:
        self.expect("ptr")
        passed = self.bracketed("(", self.layout, ")") if self.accept("byval") else []
        if self.accept("align"):
            self.token()
        return Parameter(Register(self.token(), POINTER), passed[0].size if passed else None)

    def address_terms(self) -> tuple[Value, ...]:
        """Read a getelementptr as a pointer, and then pairs of an index and its stride in bytes."""
        outer = _Layout(0, 0, element=self.layout())  # The first index counts whole values.
        self.expect(",")
        pointer, *indexes = self.separated(self.typed_value)
        terms = [pointer]
        for index in indexes:
            if outer.element:
                outer = outer.element
                terms += [index, integer(outer.size, I64)]
            else:
                assert isinstance(index, Constant)
                offset, outer = outer.fields[index.bits]
                terms += [integer(offset, I64), integer(1, I64)]
        return tuple(terms)

    def _constant_address(self) -> GlobalAddress:
        self.expect("(")
        terms = self.address_terms()
        self.expect(")")
        match terms:
            case GlobalAddress(name, start), Constant(index), Constant(stride):
                return GlobalAddress(name, start + index * stride)
        raise self.unsupported()


def _float_bits(literal: str) -> int:
    """LLVM writes a float in decimal, or as the hexadecimal bits of the equal double."""
    if literal.startswith("0x"):
        (number,) = struct.unpack("d", struct.pack("Q", int(literal, 16)))
    else:
        number = float(literal)
    return int(struct.unpack("I", struct.pack("f", number))[0])


def _global_array(line: _Line) -> tuple[str, int]:
    """Return a global's name and size. It must be `extern`, since nothing would initialize it."""
    name = line.token()
    line.expect("=", "external")
    while not line.accept("global"):
        line.token()
    return name, line.layout().size


def _blocks(body: str, entry: str, structures: dict[str, str]) -> Blocks:
    blocks = {entry: (block := Block())}
    conditions = (Register(f"%condition.{n}", BOOL) for n in count())
    # Only a switch takes several lines: its cases are indented further, and end with a bracket.
    for text in re.sub(r"\n    |\n  (?=\])", " ", body).splitlines():
        if label := _LABEL.match(text):
            blocks[f"%{label[1]}"] = block = Block()
        elif text.strip() and not any(hint in text for hint in _HINTS):
            line = _Line(text, structures)
            if line.peek() in ("br", "switch", "ret", "unreachable"):
                _end_block(line, block, conditions)
            else:
                block.instructions.append(_instruction(line))
            if line.peek():
                raise line.unsupported()
    return blocks


def _instruction(line: _Line) -> Instruction:
    name = ""
    if line.peek().startswith("%"):
        name = line.token()
        line.expect("=")
    operation = line.token()

    if operation in _BINARY or operation in ("icmp", "fcmp"):
        compares = operation not in _BINARY
        if compares:
            operation += f" {line.token()}"
        type = line.type()
        operands = line.separated(lambda: line.value(type))
        return Instruction(Register(name, BOOL if compares else type), operation, tuple(operands))
    if operation in _CASTS:
        source = line.typed_value()
        line.expect("to")
        return Instruction(Register(name, line.type()), operation, (source,))
    match operation:
        case "select" | "fneg" | "freeze":
            operands = line.separated(line.typed_value)
            return Instruction(Register(name, operands[-1].type), operation, tuple(operands))
        case "phi":
            result = Register(name, line.type())
            values, origins = zip(*line.separated(lambda: _incoming(line, result)), strict=True)
            return Instruction(result, operation, values, origins)
        case "call":
            return _call(line, name)
        case "alloca":
            size = integer(line.layout().size)
            return Instruction(Register(name, POINTER), operation, (size,), (), line.alignment())
        case "getelementptr":
            return Instruction(Register(name, POINTER), operation, line.address_terms())
        case "load":
            result = Register(name, line.type())
            line.expect(",")
            return Instruction(result, operation, (line.typed_value(),), (), line.alignment())
        case "store":
            value = line.typed_value()
            line.expect(",")
            return Instruction(None, operation, (line.typed_value(), value), (), line.alignment())
    raise line.unsupported()


def _call(line: _Line, name: str) -> Instruction:
    """Read a call. Its alignment is the least that its pointers are said to have."""
    result = None if line.accept("void") else Register(name, line.type())
    function, alignments = line.token().removeprefix("@"), []

    def argument() -> Value:
        type = line.type()
        if type == POINTER:
            alignments.append(int(line.token()) if line.accept("align") else 1)
        return line.value(type)

    arguments = tuple(line.bracketed("(", argument, ")"))
    return Instruction(result, function, arguments, alignment=min(alignments, default=0))


def _incoming(line: _Line, phi: Register) -> tuple[Value, str]:
    """Read one of a phi's values, and the block that it comes from."""
    line.expect("[")
    value = line.value(phi.type)
    line.expect(",")
    origin = line.token()
    line.expect("]")
    return value, origin


def _end_block(line: _Line, block: Block, conditions: Iterator[Register]) -> None:
    """Read a block's last instruction as its successors, and compute the condition for each."""

    def condition(operation: str, *operands: Value) -> Register:
        result = next(conditions)
        block.instructions.append(Instruction(result, operation, operands))
        return result

    def go_to(label: str, when: Value) -> None:
        earlier = block.successors.get(label)
        block.successors[label] = condition("or", earlier, when) if earlier else when

    match line.token():
        case "ret":
            line.expect("void")
        case "br" if line.peek() == "label":
            go_to(line.label(), TRUE)
        case "br":
            chosen = line.typed_value()
            for when in (chosen, condition("xor", chosen, TRUE)):
                line.expect(",")
                go_to(line.label(), when)
        case "switch":
            selector = line.typed_value()
            line.expect(",")
            default = line.label()
            unmatched: Value = TRUE
            line.expect("[")
            while not line.accept("]"):
                case = line.typed_value()
                line.expect(",")
                go_to(line.label(), condition("icmp eq", selector, case))
                unmatched = condition("and", unmatched, condition("icmp ne", selector, case))
            go_to(default, unmatched)
