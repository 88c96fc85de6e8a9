"""Picks a reply's tokens: the sampler, under a reasoning budget, a grammar and the user's code."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from bonsai_mlx.engine.sampling.constraint import Constraint
from bonsai_mlx.engine.sampling.processors import LogitsProcessor, processed
from bonsai_mlx.engine.sampling.sampler import Sampler
from bonsai_mlx.formats.matrix import Floats
from bonsai_mlx.text.parser import ReplyParser
from bonsai_mlx.text.thinking import THINK, THINK_END
from bonsai_mlx.text.tokenizer import Tokenizer

# Allowed tokens to look for among the best, before a whole mask is made. Where a grammar dictates
# the text, few are allowed, and only the mask knows how the tokenizer would spell it.
_FEWEST_TRIED, _MOST_TRIED = 20, 100


@dataclass(frozen=True)
class ReplySpec:
    """How a reply is shaped and read, and what is reported with it."""

    parser: ReplyParser
    constraint: Constraint | None = None
    thinking_budget: int | None = None
    processors: Sequence[LogitsProcessor] = ()
    single_call: bool = False
    logprobs: int | None = None  # How many alternatives.
    fingerprint: bool = False


class GuidedSampler:
    """It never sees a draft, which may use the sampler alone. So none of its state is undone."""

    def __init__(self, sampler: Sampler, form: ReplySpec, tokenizer: Tokenizer) -> None:
        self._sampler, self._form, self._tokenizer = sampler, form, tokenizer
        self._dictated: deque[int] = deque()  # Tokens that come next, whatever the logits.
        self._thoughts = 0  # Tokens of reasoning.
        self._first, self._was_thinking = True, False

    def choose(self, logits: Floats, tokens: list[int]) -> int:
        """The form's parser must have read the reply so far."""
        thinking = self._form.parser.thinking
        if thinking and not self._dictated and self._has_thought_enough():
            ends_a_line = self._tokenizer.token_bytes(tokens[-1]).endswith(b"\n")
            self._dictated += self._tokenizer.encode(THINK_END if ends_a_line else f"\n{THINK_END}")
        elif self._was_thinking and not thinking:
            self._leave_reasoning()
        token = self._dictated.popleft() if self._dictated else self._drawn(logits, tokens)
        self._thoughts += thinking
        self._first, self._was_thinking = False, thinking
        return token

    def _has_thought_enough(self) -> bool:
        """The budget waits for the end of a call, which it would otherwise cut in two."""
        budget = self._form.thinking_budget
        spent = budget is not None and self._thoughts >= budget
        return spent and not self._form.parser.trying_a_call

    def _leave_reasoning(self) -> None:
        constraint = self._form.constraint
        if constraint and self._form.parser.interrupting:
            constraint.open_call()
        elif constraint and constraint.verbatim:  # Its grammar has no place for the usual gap.
            self._dictated += self._tokenizer.encode("\n\n")

    def _drawn(self, logits: Floats, tokens: list[int]) -> int:
        parser, constraint = self._form.parser, self._form.constraint
        may_think, allowed = parser.may_think and self._first, None
        top_k = self._sampler.settings.top_k
        if constraint and 0 < top_k <= _MOST_TRIED and not self._form.processors:
            needed = max(top_k, _FEWEST_TRIED)
            allowed = constraint.allowed_among(
                self._sampler.best(logits, tokens, 4 * needed), needed
            )
        if constraint and allowed is None:
            allowed = constraint.allowed(thinking=parser.thinking, may_think=may_think)
        if self._form.processors:
            usable = self._sampler.usable(len(logits), allowed)
            logits = processed(self._form.processors, tokens, logits, usable)
        token = self._sampler.choose(logits, tokens, allowed)
        reasons = parser.thinking or (may_think and token == self._tokenizer.markers[THINK])
        if constraint and not reasons:
            if constraint.verbatim and not constraint.begun:
                parser.begin_answer()
            constraint.advance(token)
        return token
