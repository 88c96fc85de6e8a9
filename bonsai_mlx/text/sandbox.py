"""Jinja as transformers sets it up, with limits, because a template is a stranger's program.

Jinja's sandbox keeps a template away from Python. This adds a deadline, and a bound on the size of
every value, which is checked beforehand wherever one operation could multiply it.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.compiler import CodeGenerator, Frame
from jinja2.exceptions import SecurityError
from jinja2.ext import loopcontrols
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SOURCE = 100_000  # Characters in a template.
MAX_SIZE = 1 << 24  # Characters in any value, and in the result.
SECONDS = 2.0

_FILTERS = """abs capitalize count d default dictsort first float int items last length list lower
    map max min reject rejectattr reverse safe select selectattr sort string title trim unique upper
    """.split()  # noqa: SIM905
_GROWING_METHODS = {"center", "ljust", "rjust", "zfill", "expandtabs", "translate", "to_bytes"}
_MEASURED = (nodes.Add, nodes.Call, nodes.Concat, nodes.Dict, nodes.Filter, nodes.List, nodes.Tuple)

_deadline: ContextVar[float] = ContextVar("deadline")


class Refusal(TemplateError):
    """The template called raise_exception: it does not accept these messages."""


def compile_template(source: str) -> Callable[[Mapping[str, object]], str]:
    if len(source) > MAX_SOURCE:
        raise SecurityError(f"it is longer than {MAX_SOURCE:,} characters")
    template = _Environment().from_string(source)

    def render(variables: Mapping[str, object]) -> str:
        _deadline.set(time.thread_time() + SECONDS)
        return _concat(template.generate(variables))

    return render


def _check(size: int = 0) -> None:
    if size > MAX_SIZE:
        raise SecurityError(f"it makes a value of over {MAX_SIZE:,} characters")
    if time.thread_time() > _deadline.get():
        raise SecurityError(f"it runs for over {SECONDS:g} seconds")


def _size(value: object) -> int:
    """Roughly the length of the value as text, counting shared parts each time that they occur."""
    total, pending = 0, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list | tuple):
            pending += item.items() if isinstance(item, dict) else item
            _check(total := total + 2)
        else:
            total += len(item) + 1 if isinstance(item, str | bytes) else 8
    _check(total)
    return total


def _measured(value: Any) -> Any:
    _size(value)
    return value


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check()
        yield item


def _concat(parts: Iterable[str]) -> str:
    kept, total = [], 0
    for part in parts:
        _check(total := total + len(part))
        kept.append(part)
    return "".join(kept)


def _join(items: Iterable[object], separator: str = "") -> str:
    return _concat(f"{separator if n else ''}{item}" for n, item in enumerate(items))


def _replace(text: object, old: str, new: str, count: int = -1) -> str:
    _check(str(text).count(old) * len(new))
    return str(text).replace(old, new, count)


def _tojson(
    value: object, ensure_ascii: bool = False, indent: int | None = None, **style: Any
) -> str:
    _check(indent or 0)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent and min(indent, 16), **style
    )
    return _concat(encoder.iterencode(value))


def _refuse(message: str) -> NoReturn:
    raise Refusal(message)


class _Generator(CodeGenerator):
    """Measures each value that a template builds, and looks at the clock in each loop."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(node, _MEASURED) or getattr(node, "ctx", "load") != "load":
            return super().visit(node, *args, **kwargs)
        self.write("environment.measured(")
        super().visit(node, *args, **kwargs)
        return self.write(")")

    def visit_For(self, node: nodes.For, frame: Frame) -> None:  # noqa: N802
        node.iter = nodes.Call(nodes.EnvironmentAttribute("timed"), [node.iter], [], None, None)
        super().visit_For(node, frame)


class _Environment(ImmutableSandboxedEnvironment):
    code_generator_class = _Generator
    intercepted_binops = frozenset(("*", "**", "%"))
    measured, timed, concat = staticmethod(_measured), staticmethod(_timed), staticmethod(_concat)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols], optimized=False
        )
        self.filters = {name: self.filters[name] for name in _FILTERS}
        # Taking the context keeps Jinja from running these on constants while it compiles.
        for name, function in {"join": _join, "replace": _replace, "tojson": _tojson}.items():
            self.filters[name] = pass_context(lambda _, *a, f=function, **k: f(*a, **k))
        del self.globals["lipsum"]
        self.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}

    def wrap_str_format(self, value: Any) -> None:
        if getattr(value, "__name__", None) in ("format", "format_map", *_GROWING_METHODS):
            raise SecurityError(f"it uses {value.__name__}, which is not allowed")

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
        if isinstance(owner, str) and name in ("join", "replace"):
            return _join(args[0], owner) if name == "join" else _replace(owner, *args)
        if isinstance(owner, bytes):
            raise SecurityError("it works on bytes, which is not allowed")
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        numbers = [abs(side) for side in (left, right) if isinstance(side, int | float)]
        if operator == "**" or not numbers or (operator == "%" and len(numbers) < 2):
            raise SecurityError(f"it uses {operator} in a way that is not allowed")
        if operator == "*":
            _check(int(max(numbers)) * (1 if len(numbers) == 2 else _size([left, right])))
        return super().call_binop(context, operator, left, right)
