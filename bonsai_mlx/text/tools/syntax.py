"""The syntaxes of tool calls. Each has a parser, and a grammar for constrained decoding."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from bonsai_mlx.text.tools import json_parser, xml_parser
from bonsai_mlx.text.tools.call_text import CLOSING, OPENING, CallHeader, ParsedCall
from bonsai_mlx.text.tools.definitions import Schema
from bonsai_mlx.text.tools.json_grammar import JsonGrammar


class ToolSyntax(ABC):
    """How one family of models writes a tool call."""

    opening, closing = OPENING, CLOSING
    header: CallHeader
    bare_opening: str | None = None  # The tag that begins a call when the opening one is left out.
    ends_reasoning = False  # Whether a call may stand in for the end of the reasoning.

    @property
    def openings(self) -> list[str]:
        return [self.opening, self.bare_opening] if self.bare_opening else [self.opening]

    @abstractmethod
    def is_spoken_by(self, template: str) -> bool:
        """Whether a chat template asks for calls in this syntax."""

    @abstractmethod
    def closes(self, parts: list[str], *, exact: bool) -> bool:
        """Whether a call has ended. Each of the `parts` of its text ends with a closing tag."""

    @abstractmethod
    def parse(
        self, text: str, at: int, tools: Mapping[str, Schema], *, whole: bool, exact: bool
    ) -> ParsedCall | None:
        """The call that begins at `at`, with the types that its tool wants; None if it is no call.

        If the text is `whole`, the call's closing tags may be missing. `exact` forbids repairs.
        """

    def for_template(self, arguments: object) -> object:
        """An earlier call's arguments in the form that the template needs, whatever was sent."""
        return arguments

    @abstractmethod
    def rules(
        self, functions: Sequence[tuple[str, Schema]], json_rule: Callable[[Schema], str]
    ) -> list[str]:
        """Lark rules for what may stand between the tags. The first is named `body`."""


class JsonSyntax(ToolSyntax):
    """Qwen3's syntax, after Hermes: a JSON object between the tags."""

    header = CallHeader(json_parser.FORM)

    def is_spoken_by(self, template: str) -> bool:
        return True  # A model that knows no other may still be prompted into this one.

    def closes(self, parts: list[str], *, exact: bool) -> bool:
        return json_parser.closes(parts)

    def parse(
        self, text: str, at: int, tools: Mapping[str, Schema], *, whole: bool, exact: bool
    ) -> ParsedCall | None:
        return json_parser.parse(text, at, whole)

    def rules(
        self, functions: Sequence[tuple[str, Schema]], json_rule: Callable[[Schema], str]
    ) -> list[str]:
        return JsonGrammar(json_rule).rules(functions)


class XmlSyntax(ToolSyntax):
    """Qwen3.5's syntax. Its models sometimes fall back on JSON, so that is parsed too."""

    header = CallHeader(*xml_parser.FORMS, json_parser.FORM)
    bare_opening, ends_reasoning = xml_parser.FUNCTION, True

    def is_spoken_by(self, template: str) -> bool:
        return "<function=" in template and "<parameter=" in template

    def closes(self, parts: list[str], *, exact: bool) -> bool:
        in_json = json_parser.START.match(parts[0])
        return json_parser.closes(parts) if in_json else xml_parser.closes(parts, exact)

    def parse(
        self, text: str, at: int, tools: Mapping[str, Schema], *, whole: bool, exact: bool
    ) -> ParsedCall | None:
        return json_parser.parse(text, at, whole) or xml_parser.parse(text, at, tools, whole, exact)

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
