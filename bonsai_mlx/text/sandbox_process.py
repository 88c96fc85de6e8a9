"""A program that renders chat templates, in Jinja's sandbox as transformers sets it up.

This file runs as a process of its own (see sandbox.py), and imports nothing of ours. Requests and
answers are lines of JSON. An answer holds an outcome, and the prompt or the reason for a failure.
"""

import json
import resource
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_CHARACTERS = 1 << 24  # In a prompt.
MAX_MEMORY = 1 << 30


class _Refusal(TemplateError):
    """What a template raises on purpose, with `raise_exception`."""


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _tojson(value: object, ensure_ascii: bool = False, indent: Any = None, **style: Any) -> str:
    """The `tojson` filter. Jinja's own would sort the keys, and escape for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **style)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    jinja.filters["tojson"] = _tojson
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
    return jinja.from_string(source)


def _answer(source: str, variables: Mapping[str, object]) -> tuple[str, str]:
    parts, size = [], 0
    try:
        for part in _compiled(source).generate(variables):
            if (size := size + len(part)) > MAX_CHARACTERS:
                return "failed", f"it writes over {MAX_CHARACTERS:,} characters"
            parts.append(part)
    except _Refusal as refusal:
        return "refused", str(refusal)[:1000]
    except MemoryError:
        return "failed", "it takes over 1 GiB of memory"
    except Exception as cause:  # A template can raise whatever Python can.
        return "failed", str(cause)[:1000]
    return "rendered", "".join(parts)


def main() -> None:
    with suppress(OSError, ValueError):  # macOS refuses, which leaves the deadline.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for request in sys.stdin:
        source, variables, seconds = json.loads(request)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal kills us, even in C code.
        answer = _answer(source, variables)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
