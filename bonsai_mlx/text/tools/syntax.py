"""How a family of models spells a tool call. One object both reads a call and describes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from bonsai_mlx.text.tools import json_calls, xml_calls
from bonsai_mlx.text.tools.definitions import Schema
from bonsai_mlx.text.tools.json_grammar import JsonGrammar
from bonsai_mlx.text.tools.written import CLOSING, OPENING, CallHeader, WrittenCall


class ToolSyntax(ABC):
    opening, closing = OPENING, CLOSING
    header: CallHeader
    bare_opening: str | None = None  # What begins a call whose opening tag was left out.
    ends_reasoning = False  # Whether a call may stand in for the end of the reasoning.

    @abstractmethod
    def is_spoken_by(self, template: str) -> bool:
        """Whether a chat template asks for calls in this syntax."""

    @abstractmethod
    def closes(self, parts: list[str], *, exact: bool) -> bool:
        """Whether a call has ended. Each of the `parts` of its text ends with a closing tag."""

    @abstractmethod
    def read(
        self, text: str, at: int, tools: Mapping[str, Schema], *, whole: bool, exact: bool
    ) -> WrittenCall | None:
        """The call that begins at `at`, with the types that its tool wants; None if it is no call.

        Its end may be missing if the text is `whole`. Nothing is repaired in an `exact` reading.
        """

    def for_template(self, arguments: object) -> object:
        """An earlier call's arguments, which a client may have sent back in any state."""
        return arguments

    @abstractmethod
    def rules(
        self, functions: Sequence[tuple[str, Schema]], json_rule: Callable[[Schema], str]
    ) -> list[str]:
        """Lark rules for what may stand between the tags. The first is named `body`."""


class JsonSyntax(ToolSyntax):
    """Qwen3's, after Hermes."""

    header = CallHeader(json_calls.FORM)

    def is_spoken_by(self, template: str) -> bool:
        return True  # A model that knows no other may still be prompted into this one.

    def closes(self, parts: list[str], *, exact: bool) -> bool:
        return json_calls.closes(parts)

    def read(
        self, text: str, at: int, tools: Mapping[str, Schema], *, whole: bool, exact: bool
    ) -> WrittenCall | None:
        return json_calls.read(text, at, whole)

    def rules(
        self, functions: Sequence[tuple[str, Schema]], json_rule: Callable[[Schema], str]
    ) -> list[str]:
        return JsonGrammar(json_rule).rules(functions)


class XmlSyntax(ToolSyntax):
    """Qwen3.5's. Its models now and then fall back on their forerunners' JSON."""

    header = CallHeader(*xml_calls.FORMS, json_calls.FORM)
    bare_opening, ends_reasoning = xml_calls.FUNCTION, True

    def is_spoken_by(self, template: str) -> bool:
        return "<function=" in template and "<parameter=" in template

    def closes(self, parts: list[str], *, exact: bool) -> bool:
        in_json = json_calls.START.match(parts[0])
        return json_calls.closes(parts) if in_json else xml_calls.closes(parts, exact)

    def read(
        self, text: str, at: int, tools: Mapping[str, Schema], *, whole: bool, exact: bool
    ) -> WrittenCall | None:
        return json_calls.read(text, at, whole) or xml_calls.read(text, at, tools, whole, exact)

    def for_template(self, arguments: object) -> object:
        return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}

    def rules(
        self, functions: Sequence[tuple[str, Schema]], json_rule: Callable[[Schema], str]
    ) -> list[str]:
        from bonsai_mlx.text.tools.xml_grammar import XmlGrammar  # It loads llguidance.

        return XmlGrammar(json_rule).rules(functions)


SYNTAXES: list[ToolSyntax] = [XmlSyntax(), JsonSyntax()]  # The first that a template speaks.


def syntax_of(template: str | None) -> ToolSyntax:
    return next(syntax for syntax in SYNTAXES if syntax.is_spoken_by(template or ""))
