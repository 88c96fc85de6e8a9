"""Compiles a reply's schema, regex or grammar, and its tools' parameters, with llguidance."""

import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace

import llguidance

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.options import FORMS, Options
from bonsai_mlx.engine.sampling.constraint import Constraint
from bonsai_mlx.engine.sampling.notations import as_lark, regex_as_lark
from bonsai_mlx.formats.vocabulary import NORMAL
from bonsai_mlx.text import schemas
from bonsai_mlx.text.thinking import THINK_END
from bonsai_mlx.text.tokenizer import Tokenizer
from bonsai_mlx.text.tools.definitions import Function, Schema, Tools
from bonsai_mlx.text.tools.syntax import ToolSyntax

# Fixed spacing, or a model could write white space for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = {"type": "object"}
# The parser's work for one token. The usual limits suppose a lexer, and GBNF goes without one.
_LIMITS = llguidance.LLParserLimits(max_items_in_row=100_000, step_max_items=20_000_000)

_STACK = 128 << 20  # Enough for any schema that is within the limit on length.
_STACK_SETTING = threading.Lock()  # The size is one setting for the whole process.


class Grammars:
    """Makes constraints for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, syntax: ToolSyntax) -> None:
        self._tokenizer, self._syntax = tokenizer, syntax
        if not tokenizer.end_ids:
            raise InputError("This model has no end token, so no form can be enforced.")

    def constraint(self, options: Options, tools: Tools) -> Constraint:
        form = next((name for name in FORMS if getattr(options, name) is not None), None)
        form = None if tools.required else form
        matcher = _on_a_deep_stack(lambda: self._matcher(form, options, tools))
        return Constraint(matcher, self._tokenizer, self._syntax, form or "schema")

    def _matcher(self, form: str | None, options: Options, tools: Tools) -> llguidance.LLMatcher:
        # Without this end, a line break after a call would force the model to make another.
        end = f'"\\n"? ({self._tag(THINK_END)} "\\n\\n"?)?'
        calls = f'call ("\\n" call)* {end}' if tools.parallel else "call"
        bound = bool(form) or tools.required  # Otherwise it is free text, which calls may follow.
        choices = [calls] if tools.callable else []
        rules = self._call_rules(tools.callable, bound) if tools.callable else []
        others, gap = [], '"\\n\\n"?'  # The blank line after the reasoning.
        if form == "schema":
            choices.append("answer")
            rules.append(f"answer: {_json_rule(self._enforceable(options.schema or {}))}")
        elif form:
            choices.append("@answer")
            others, gap = [{"name": "answer", "lark_grammar": self._lark(form, options)}], ""
        start = f"{gap} ({' | '.join(choices)})" if bound else f"/(?s:.+)/? ({calls})?"
        grammars = [{"lark_grammar": "\n".join([f"start: {start}", *rules])}, *others]
        return llguidance.LLMatcher(
            self._ll_tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=_LIMITS
        )

    def _lark(self, form: str, options: Options) -> str:
        lark = regex_as_lark(options.regex) if options.regex else as_lark(options.grammar or "")
        if problem := self._objection(lark):
            raise InputError(f"The {form} cannot be enforced: {problem}")
        return lark

    def _enforceable(self, schema: Schema, subject: str = "The schema") -> Schema:
        """The schema as it is if llguidance takes it, or else in plainer terms."""
        if not (problem := schemas.excess(schema)):
            if not self._objection(f"start: {_json_rule(schema)}"):
                return schema
            plain = schemas.plainer(schema)
            if not (problem := self._objection(f"start: {_json_rule(plain)}")):
                return plain
        raise InputError(f"{subject} cannot be enforced: {problem}")

    def _objection(self, lark: str) -> str:
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        _, remarks = llguidance.LLMatcher.validate_grammar_with_warnings(
            grammar, self._ll_tokenizer
        )
        if not remarks:
            return ""
        first, *rest = remarks[0].splitlines()  # A faulty pattern's cause is on a later line.
        causes = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
        return " ".join([first.split("failed to compile JSON schema: ")[-1][:200], *causes])[:300]

    def _objection_to_call(self, name: str, schema: Schema) -> str:
        """A syntax may be unable to say all that JSON can."""
        try:
            rules = self._syntax.rules([(name, schema)], _json_rule)
        except InputError as error:
            return str(error)
        # Only a matcher checks that each terminal can be met, which may be too much work.
        trial = llguidance.LLMatcher(
            self._ll_tokenizer, "\n".join(["start: body", *rules]), log_level=0
        )
        return trial.get_error().partition("\n")[0][:300]

    def _tag(self, tag: str) -> str:
        markers = self._tokenizer.markers
        return f"<[{markers[tag]}]>" if tag in markers else json.dumps(tag)

    def _call_rules(self, functions: Sequence[Function], bound: bool) -> list[str]:
        syntax = self._syntax
        opening, closing = self._tag(syntax.opening), self._tag(syntax.closing)
        named = [(function["name"], self._arguments(function, bound)) for function in functions]
        try:
            return [f"call: {opening} body {closing}", *syntax.rules(named, _json_rule)]
        except InputError as error:
            raise InputError(f"A call to these tools cannot be enforced: {error}") from None

    def _arguments(self, function: Function, bound: bool) -> Schema:
        """A strict tool must keep to its schema. In a `bound` reply, so does any other that can."""
        if function.get("strict"):
            return self._parameters(function)
        if bound:
            with suppress(InputError):
                return self._parameters(function)
        return _ANY_OBJECT

    def _parameters(self, function: Function) -> Schema:
        own = function.get("parameters") or {"additionalProperties": False}
        if schemas.lists_its_keys(own):  # JSON Schema allows others, but the function would not.
            own = {"additionalProperties": False} | own
        subject = f"The schema of the tool {function['name']!r:.80}"
        schema = self._enforceable(own | _ANY_OBJECT, subject)
        if problem := self._objection_to_call(function["name"], schema):
            raise InputError(f"{subject} cannot be enforced: {problem}")
        return schema

    @cached_property
    def _ll_tokenizer(self) -> llguidance.LLTokenizer:
        tokenizer, types = self._tokenizer, self._tokenizer.vocabulary.types
        odd = {n for n in range(tokenizer.size) if n >= len(types) or types[n] != NORMAL}
        special = sorted(odd - set(tokenizer.words.values()))

        class Adapter(SimpleNamespace):
            def __call__(self, text: bytes) -> list[int]:
                return tokenizer.spell(text.decode(errors="replace"))

        adapter = Adapter(
            tokens=[
                tokenizer.token_bytes(n) or f"<unused {n}>".encode() for n in range(tokenizer.size)
            ],
            special_token_ids=special,
            eos_token_id=min(tokenizer.end_ids),
            bos_token_id=None,
        )
        return llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(adapter), eos_token=tokenizer.end_ids
        )


def _on_a_deep_stack(job: Callable[[], llguidance.LLMatcher]) -> llguidance.LLMatcher:
    """llguidance recurses through a schema with no check, at about 10 kB for each $ref."""
    outcome = Future[llguidance.LLMatcher]()

    def run() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:  # Rust's panics are no Exceptions.
            outcome.set_exception(error)

    with _STACK_SETTING:
        usual = threading.stack_size(_STACK)
        try:
            threading.Thread(target=run, daemon=True).start()
        finally:
            threading.stack_size(usual)
    return outcome.result()


def _json_rule(schema: Schema) -> str:
    return f"%json {json.dumps(schemas.with_sound_bounds(schema) | {'x-guidance': _STYLE})}"
