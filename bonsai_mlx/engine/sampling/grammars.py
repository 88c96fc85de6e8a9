"""Compiles a reply's schema, regex or grammar, and its tools' parameters, with llguidance."""

import json
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.option_declarations import OUTPUT_FORMS
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.sampling import gbnf, gbnf_lark
from bonsai_mlx.engine.sampling.constraint import Constraint
from bonsai_mlx.formats.vocabulary import NORMAL
from bonsai_mlx.text import schemas
from bonsai_mlx.text.thinking import THINK_END
from bonsai_mlx.text.tokenizer import Tokenizer
from bonsai_mlx.text.tools.definitions import Function, Schema, Tools
from bonsai_mlx.text.tools.syntax import ToolSyntax

# Fixed spacing, or a model could write white space for ever.
_JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = {"type": "object"}
# Limits on llguidance's work for one token. Its defaults are too low for GBNF, which has no lexer.
_LIMITS = LLParserLimits(max_items_in_row=100_000, step_max_items=20_000_000)

MAX_OPTIONAL = 3000  # Parts that may be empty. A run of them takes llguidance quadratic time.
_OPTIONAL = re.compile(r"[*?]|\{0?,|\(\||\|\)")

_STACK_BYTES = 128 << 20  # Enough for any schema that is within the limit on length.
_STACK_SIZE_LOCK = threading.Lock()  # The size is one setting for the whole process.


class Grammars:
    """Compiles constraints for one vocabulary and one syntax of tool calls."""

    def __init__(self, tokenizer: Tokenizer, syntax: ToolSyntax) -> None:
        self._tokenizer, self._syntax = tokenizer, syntax
        if not tokenizer.end_ids:
            raise InputError("This model has no end token, so no form can be enforced.")

    def constraint(self, options: Options, tools: Tools) -> Constraint:
        form = next((name for name in OUTPUT_FORMS if getattr(options, name) is not None), None)
        form = None if tools.required else form
        matcher = _on_a_deep_stack(lambda: self._matcher(form, options, tools))
        return Constraint(matcher, self._tokenizer, self._syntax, form or "schema")

    def _matcher(self, form: str | None, options: Options, tools: Tools) -> LLMatcher:
        """Compile the Lark grammar of a whole reply: an answer in its `form`, or tool calls."""
        # Allow a line break after the last call, or writing one would force a further call.
        trailer = f'"\\n"? ({self._tag(THINK_END)} "\\n\\n"?)?'
        calls = f'call ("\\n" call)* {trailer}' if tools.parallel else "call"
        structured = bool(form) or tools.required  # If not: free text, and then any calls.
        choices = [calls] if tools.callable else []
        rules = self._call_rules(tools.callable, structured) if tools.callable else []
        others, gap = [], '"\\n\\n"?'  # The blank line after the reasoning.
        if form == "schema":
            choices.append("answer")
            rules.append(f"answer: {_json_rule(self._enforceable(options.schema or {}))}")
        elif form:
            choices.append("@answer")
            others, gap = [{"name": "answer", "lark_grammar": self._lark(form, options)}], ""
        start = f"{gap} ({' | '.join(choices)})" if structured else f"/(?s:.+)/? ({calls})?"
        grammars = [{"lark_grammar": "\n".join([f"start: {start}", *rules])}, *others]
        return LLMatcher(
            self._ll_tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=_LIMITS
        )

    def _lark(self, form: str, options: Options) -> str:
        lark = (
            _regex_as_lark(options.regex)
            if options.regex
            else _grammar_as_lark(options.grammar or "")
        )
        if problem := self._compile_error(lark):
            raise InputError(f"The {form} cannot be enforced: {problem}")
        return lark

    def _enforceable(self, schema: Schema, subject: str = "The schema") -> Schema:
        """Return the schema as it is if llguidance takes it, or else in plainer terms."""
        if not (problem := schemas.excess(schema)):
            if not self._compile_error(f"start: {_json_rule(schema)}"):
                return schema
            plain = schemas.plainer(schema)
            if not (problem := self._compile_error(f"start: {_json_rule(plain)}")):
                return plain
        raise InputError(f"{subject} cannot be enforced: {problem}")

    def _compile_error(self, lark: str) -> str:
        """Return why llguidance refuses a grammar, or an empty string if it does not."""
        grammar = LLMatcher.grammar_from_lark(lark)
        _, remarks = LLMatcher.validate_grammar_with_warnings(grammar, self._ll_tokenizer)
        if not remarks:
            return ""
        first, *rest = remarks[0].splitlines()  # A faulty pattern's cause is on a later line.
        causes = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
        return " ".join([first.split("failed to compile JSON schema: ")[-1][:200], *causes])[:300]

    def _call_error(self, name: str, schema: Schema) -> str:
        """Return why the tool syntax cannot enforce a schema, or an empty string if it can."""
        try:
            rules = self._syntax.rules([(name, schema)], _json_rule)
        except InputError as error:
            return str(error)
        # Build a matcher: only that checks that each terminal can match, and it may hit a limit.
        trial = LLMatcher(self._ll_tokenizer, "\n".join(["start: body", *rules]), log_level=0)
        return trial.get_error().partition("\n")[0][:300]

    def _tag(self, tag: str) -> str:
        markers = self._tokenizer.markers
        return f"<[{markers[tag]}]>" if tag in markers else json.dumps(tag)

    def _call_rules(self, functions: Sequence[Function], structured: bool) -> list[str]:
        syntax = self._syntax
        opening, closing = self._tag(syntax.opening), self._tag(syntax.closing)
        named = [
            (function["name"], self._arguments(function, structured)) for function in functions
        ]
        try:
            return [f"call: {opening} body {closing}", *syntax.rules(named, _json_rule)]
        except InputError as error:
            raise InputError(f"A call to these tools cannot be enforced: {error}") from None

    def _arguments(self, function: Function, structured: bool) -> Schema:
        """Return the schema for a tool's arguments.

        A strict tool gets its own schema. In a `structured` reply, so does any enforceable tool.
        """
        if function.get("strict"):
            return self._parameters(function)
        if structured:
            with suppress(InputError):
                return self._parameters(function)
        return _ANY_OBJECT

    def _parameters(self, function: Function) -> Schema:
        own = function.get("parameters") or {"additionalProperties": False}
        if schemas.lists_its_keys(own):  # JSON Schema allows extra keys, but a function does not.
            own = {"additionalProperties": False} | own
        subject = f"The schema of the tool {function['name']!r:.80}"
        schema = self._enforceable(own | _ANY_OBJECT, subject)
        if problem := self._call_error(function["name"], schema):
            raise InputError(f"{subject} cannot be enforced: {problem}")
        return schema

    @cached_property
    def _ll_tokenizer(self) -> LLTokenizer:
        tokenizer, types = self._tokenizer, self._tokenizer.vocabulary.types
        not_normal = {n for n in range(tokenizer.size) if n >= len(types) or types[n] != NORMAL}
        special = sorted(not_normal - set(tokenizer.words.values()))

        class Adapter(SimpleNamespace):
            def __call__(self, text: bytes) -> list[int]:
                return tokenizer.spell(text.decode(errors="replace"))

        texts = [tokenizer.token_bytes(n) or b"<unused %d>" % n for n in range(tokenizer.size)]
        adapter = Adapter(
            tokens=texts,
            special_token_ids=special,
            eos_token_id=min(tokenizer.end_ids),
            bos_token_id=None,
        )
        return LLTokenizer(TokenizerWrapper(adapter), eos_token=tokenizer.end_ids)


def _on_a_deep_stack(job: Callable[[], LLMatcher]) -> LLMatcher:
    """Run a job on a thread with a large stack.

    llguidance recurses through a schema with no check, at about 10 kB for each $ref.
    """
    outcome = Future[LLMatcher]()

    def run() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:  # Rust's panics are no Exceptions.
            outcome.set_exception(error)

    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, daemon=True).start()
        finally:
            threading.stack_size(usual)
    return outcome.result()


def _json_rule(schema: Schema) -> str:
    return f"%json {json.dumps(schemas.with_sound_bounds(schema) | {'x-guidance': _JSON_SPACING})}"


def _regex_as_lark(regex: str) -> str:
    if "\n" in regex and re.search(r"\(\?[a-z]*x", regex):
        raise InputError("A verbose regex must be on one line.")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it in silence.
        raise InputError("The regex ends with a lone backslash.")
    return _within_limit(f"start: /{regex_to_lark(regex)}/", "regex")


def _grammar_as_lark(grammar: str) -> str:
    """Return a grammar in Lark or GBNF as the Lark that llguidance reads."""
    _within_limit(grammar, "grammar")
    if re.search(r"(?m)^[ \t]*[?!]?start[ \t]*(\[[^\]\n]*\])?:(?!:=)", grammar):
        return grammar
    if not re.search(r"(?:^|[\r\n])[ \t]*root[ \t]*::=", grammar):
        raise InputError(
            "A grammar needs a rule `start:` in Lark, or `root ::=` in GBNF. "
            "In Python, a grammar's file is given as a Path."
        )
    return gbnf_lark.as_lark(gbnf.parse(grammar))


def _within_limit(text: str, form: str) -> str:
    if len(_OPTIONAL.findall(text)) > MAX_OPTIONAL:
        raise InputError(
            f"A {form} may have up to {MAX_OPTIONAL:,} optional parts, as with * or ?."
        )
    return text
