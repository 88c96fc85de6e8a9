"""The keywords of `generate`, and what they are parsed into. None always means "not given"."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from bonsai_mlx.base.checks import check_choice, check_names, check_number, check_switch, check_text
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import read_text
from bonsai_mlx.engine.sampling.parameters import PRESETS, SamplingParams
from bonsai_mlx.engine.sampling.processors import LogitsProcessor
from bonsai_mlx.text.messages import flatten
from bonsai_mlx.text.thinking import EFFORTS
from bonsai_mlx.text.tools.definitions import Schema, Tool, check_functions, check_schema

MAX_STOPS, MAX_STOP_LENGTH, MAX_LOGPROBS = 64, 256, 20
MAX_BIAS = 1e4
MAX_GRAMMAR = 100_000  # Characters, in a regex too.
FORMS = ("schema", "regex", "grammar")  # A reply can be held to one of these.

_COVERS = {
    "preset": tuple(PRESETS["balanced"]),
    "reasoning_effort": ("think",),
    **dict.fromkeys(FORMS, FORMS),
}
_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x"}

# Text, messages, or token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


class GenerateOptions(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logits_processors: Sequence[LogitsProcessor] | None
    seed: int | None
    stop: str | Sequence[str] | None
    preset: str | None
    ignore_eos: bool | None
    system: str | None
    think: bool | None
    thinking_budget: int | None
    reasoning_effort: str | None
    preserve_thinking: bool | None
    raw: bool | None
    continue_final_message: bool | None
    schema: Mapping[str, Any] | type | None
    regex: str | re.Pattern[str] | None
    grammar: str | os.PathLike[str] | None
    tools: Sequence[Tool] | None
    tool_choice: str | Tool | None
    parallel_tool_calls: bool | None
    logprobs: int | None
    fingerprint: bool | None


@dataclass(frozen=True)
class Options:
    """Checked as far as they can be without a model. Every front end makes them with `parse`."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    logits_processors: tuple[LogitsProcessor, ...] | None = None
    seed: int | None = None
    stop: tuple[str, ...] | None = None
    preset: str | None = None
    ignore_eos: bool | None = None
    system: str | None = None
    think: bool | None = None
    thinking_budget: int | None = None
    reasoning_effort: str | None = None
    preserve_thinking: bool | None = None
    raw: bool | None = None
    continue_final_message: bool | None = None
    schema: Schema | None = None
    regex: str | None = None
    grammar: str | None = None  # Its text, in Lark or GBNF.
    tools: list[dict[str, Any]] | None = None
    tool_choice: object = None  # It is checked against the tools, which may come from elsewhere.
    parallel_tool_calls: bool | None = None
    logprobs: int | None = None  # How many alternatives; False for no log-probabilities at all.
    fingerprint: bool | None = None
    # These are no keywords of `generate`. The server's clients send them.
    template_variables: Mapping[str, Any] | None = None
    repeat_last_n: int | None = None
    presence_context_size: int | None = None
    frequency_context_size: int | None = None

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> "Options":
        check_names(keywords, GenerateOptions.__annotations__)
        given = {name: value for name, value in keywords.items() if value is not None}
        if len(forms := [name for name in FORMS if name in given]) > 1:
            raise InputError(f"A reply can be held to a {' or a '.join(forms)}, but only to one.")
        return cls(**{name: _CHECKS[name](name, value) for name, value in given.items()})

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, general: "Options") -> "Options":
        """These beat the more general ones, also those that they cover or rule out."""
        given = self.given()
        covered: dict[str, Any] = {other: None for name in given for other in _COVERS.get(name, ())}
        return replace(general, **covered | given)

    def sampling(self, defaults: Mapping[str, float], vocabulary: int) -> SamplingParams:
        """The options beat their preset, which beats the model's own defaults."""
        for token in self.logit_bias or ():
            check_number("A logit_bias id", token, int, 0, vocabulary - 1)
        merged = {**defaults, **PRESETS.get(self.preset or "", {}), **self.given()}
        if self.presence_penalty is not None:
            merged["recent_penalty"] = 0.0
        return SamplingParams(
            **{f.name: merged[f.name] for f in fields(SamplingParams) if f.name in merged}
        )


def _stops(name: str, value: object) -> tuple[str, ...]:
    stops = value if isinstance(value, list | tuple) else [value]
    checked = tuple(check_text(stop, "A stop string") for stop in stops)
    if len(checked) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in checked):
        raise InputError(
            f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters."
        )
    return checked


def _logit_bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise InputError("logit_bias must map token ids to numbers.")
    biases = {}
    for token, bias in value.items():  # JSON spells the ids as strings.
        spelled = isinstance(token, str) and token.isdecimal() and len(token) < 10
        index = check_number("A logit_bias id", int(token) if spelled else token, int, 0, math.inf)
        biases[index] = check_number("A logit_bias", bias, float, -MAX_BIAS, MAX_BIAS)
    return biases


def _processors(name: str, value: object) -> tuple[LogitsProcessor, ...]:
    if not isinstance(value, list | tuple) or not all(map(callable, value)):
        raise InputError(f"{name} must be a list of functions: f(tokens, logits) -> logits.")
    return tuple(value)


def _regex(name: str, value: object) -> str:
    if not isinstance(value, re.Pattern):
        return _notation(name, value)
    flags = "".join(letter for flag, letter in _FLAGS.items() if value.flags & flag)
    return (f"(?{flags})" if flags else "") + _notation(name, value.pattern)


def _grammar(name: str, value: object) -> str:
    """A string is never a file's name, since the server's clients send strings."""
    return _notation(name, read_text(Path(value)) if isinstance(value, os.PathLike) else value)


def _notation(name: str, value: object) -> str:
    text = check_text(value, f"The {name}")
    if not 0 < len(text) <= MAX_GRAMMAR:
        raise InputError(f"A {name} takes 1 to {MAX_GRAMMAR:,} characters, not {len(text):,}.")
    return text


def _logprobs(name: str, value: object) -> int:
    if isinstance(value, bool):
        return 0 if value else False
    return check_number(name, value, int, 0, MAX_LOGPROBS)


def _number(kind: Any, low: float, high: float) -> Callable[[str, Any], Any]:
    return partial(check_number, kind=kind, low=low, high=high)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_tokens": _number(int, 1, math.inf),
    "temperature": _number(float, 0, 1e6),
    "top_k": _number(int, 0, math.inf),
    "top_p": _number(float, 0, 1),
    "min_p": _number(float, 0, 1),
    "repetition_penalty": _number(float, 1e-3, 1e6),
    "presence_penalty": _number(float, -100, 100),
    "frequency_penalty": _number(float, -100, 100),
    "logit_bias": _logit_bias,
    "logits_processors": _processors,
    "seed": _number(int, -(2**63), 2**64),
    "stop": _stops,
    "preset": partial(check_choice, choices=PRESETS),
    "ignore_eos": check_switch,
    "system": lambda _, value: flatten(value, "The system message"),
    "think": check_switch,
    "thinking_budget": _number(int, 0, math.inf),
    "reasoning_effort": partial(check_choice, choices=EFFORTS),
    "preserve_thinking": check_switch,
    "raw": check_switch,
    "continue_final_message": check_switch,
    "schema": lambda _, value: check_schema(value),
    "regex": _regex,
    "grammar": _grammar,
    "tools": lambda _, value: check_functions(value),
    "tool_choice": lambda _, value: value,
    "parallel_tool_calls": check_switch,
    "logprobs": _logprobs,
    "fingerprint": check_switch,
}
