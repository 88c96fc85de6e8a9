"""How a family of models spells a tool call. One object both reads a call and describes it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bonsai_mlx.text.tools import Schema, check_sendable
from bonsai_mlx.text.xml_values import typed_arguments


class Unfinished(Exception):
    """What looked like a call's closing tag is part of an argument."""


class ToolSyntax(ABC):
    opening, closing = "<tool_call>", "</tool_call>"
    # Where a call may stand in for the end of the reasoning: what follows its opening tag.
    interruption: str | None = None

    @abstractmethod
    def is_spoken_by(self, template: str) -> bool:
        """Whether a chat template asks for calls in this syntax."""

    @abstractmethod
    def parse(self, text: str) -> tuple[str, dict[str, Any]] | None:
        """The name and the arguments in what stands between the tags; None if it is no call."""

    def typed(self, arguments: dict[str, Any], parameters: Schema) -> dict[str, Any]:
        """Give parsed arguments their types, if their spelling does not."""
        return arguments

    def for_template(self, arguments: object) -> object:
        """An earlier call's arguments, which a client may have sent back in any state."""
        return arguments

    @abstractmethod
    def rules(
        self, functions: Sequence[tuple[str, Schema]], json_rule: Callable[[Schema], str]
    ) -> list[str]:
        """Lark rules for what may stand between the tags. The first is named `body`."""


class JsonSyntax(ToolSyntax):
    """Qwen3's, after Hermes: {"name": ..., "arguments": {...}} on a line of its own."""

    def is_spoken_by(self, template: str) -> bool:
        return True  # A model that knows no other may still be prompted into this one.

    def parse(self, text: str) -> tuple[str, dict[str, Any]] | None:
        try:
            call = check_sendable(json.loads(text, strict=False))  # Models write line breaks raw.
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated string"):
                raise Unfinished from None
            return None
        except (ValueError, RecursionError):
            return None
        match call:
            case {"name": str(name), "arguments": dict(arguments)}:
                return name, arguments
        return None

    def rules(
        self, functions: Sequence[tuple[str, Schema]], json_rule: Callable[[Schema], str]
    ) -> list[str]:
        names = " | ".join(f"tool{n}" for n in range(len(functions)))
        rules = [f'body: "\\n" ({names}) "}}\\n"']
        for n, (name, parameters) in enumerate(functions):
            start = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
            rules += [f"tool{n}: {start} arguments{n}", f"arguments{n}: {json_rule(parameters)}"]
        return rules


class XmlSyntax(ToolSyntax):
    """Qwen3.5's: <function=NAME>, and in it each <parameter=KEY> with its bare value."""

    interruption = "<function="
    _FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
    _PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>")

    def is_spoken_by(self, template: str) -> bool:
        return "<function=" in template and "<parameter=" in template

    def parse(self, text: str) -> tuple[str, dict[str, Any]] | None:
        if not (function := self._FUNCTION.match(text)):
            return None
        arguments, at = {}, function.end()
        while parameter := self._PARAMETER.match(text, at):
            start = parameter.end()
            # A value that was begun on its tag's line may end on that line too.
            close = "\n</parameter>" if text.startswith("\n", start) else "</parameter>"
            if (end := text.find(close, start)) < 0:
                raise Unfinished
            value = text[start:end]
            arguments[parameter[1]] = value[1:] if close[0] == "\n" else value.removesuffix("\n")
            at = end + len(close)
        return (function[1], arguments) if text[at:].strip() == "</function>" else None

    def typed(self, arguments: dict[str, Any], parameters: Schema) -> dict[str, Any]:
        return typed_arguments(arguments, parameters)

    def for_template(self, arguments: object) -> object:
        return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}

    def rules(
        self, functions: Sequence[tuple[str, Schema]], json_rule: Callable[[Schema], str]
    ) -> list[str]:
        from bonsai_mlx.text.xml_grammar import XmlGrammar  # It loads llguidance.

        return XmlGrammar(json_rule).rules(functions)


SYNTAXES: list[ToolSyntax] = [XmlSyntax(), JsonSyntax()]  # The first that a template speaks.


def syntax_of(template: str | None) -> ToolSyntax:
    return next(syntax for syntax in SYNTAXES if syntax.is_spoken_by(template or ""))
