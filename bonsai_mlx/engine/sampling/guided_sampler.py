"""The guided sampler: the sampler, under a thinking budget, a grammar and logits processors."""

from collections import deque
from dataclasses import dataclass

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.sampling.constraint import Constraint
from bonsai_mlx.engine.sampling.processors import apply_processors
from bonsai_mlx.engine.sampling.sampler import Sampler
from bonsai_mlx.text.parser import ReplyParser
from bonsai_mlx.text.thinking import THINK, THINK_END
from bonsai_mlx.text.tokenizer import Tokenizer

_MAX_TOP_K = 100  # Up to this top_k, trying the likeliest tokens beats a grammar's full mask.
# If fewer of them pass, the grammar may be forcing fixed text, which needs the full mask.
_MIN_CANDIDATES = 20


@dataclass(frozen=True)
class ReplySpec:
    """How a reply is constrained and parsed."""

    parser: ReplyParser
    constraint: Constraint | None
    options: Options
    single_call: bool  # Whether the reply ends at its first tool call.


class GuidedSampler:
    """Picks the tokens of one reply. It never sees a draft, so it never has to undo a token."""

    def __init__(self, sampler: Sampler, spec: ReplySpec, tokenizer: Tokenizer) -> None:
        self._sampler, self._spec, self._tokenizer = sampler, spec, tokenizer
        self._forced: deque[int] = deque()  # Tokens that come next, whatever the logits.
        self._reasoning_tokens = 0
        self._first, self._was_thinking = True, False

    def sample(self, logits: Floats, tokens: list[int]) -> int:
        """Pick the next token. The spec's parser must have read the reply so far."""
        thinking = self._spec.parser.thinking
        if thinking and not self._forced and self._budget_is_spent():
            ends_a_line = self._tokenizer.token_bytes(tokens[-1]).endswith(b"\n")
            self._forced += self._tokenizer.encode(THINK_END if ends_a_line else f"\n{THINK_END}")
        elif self._was_thinking and not thinking:
            self._leave_reasoning()
        token = self._forced.popleft() if self._forced else self._draw(logits, tokens)
        if thinking:
            self._reasoning_tokens += 1
        self._first, self._was_thinking = False, thinking
        return token

    def _budget_is_spent(self) -> bool:
        """Whether to close the reasoning. Never in the middle of a tool call."""
        budget = self._spec.options.thinking_budget
        spent = budget is not None and self._reasoning_tokens >= budget
        return spent and not self._spec.parser.trying_a_call

    def _leave_reasoning(self) -> None:
        """Start the grammar at the right place, now that the reasoning has ended."""
        constraint = self._spec.constraint
        if constraint and self._spec.parser.interrupting:
            constraint.open_call()
        elif constraint and constraint.verbatim:  # Its grammar has no blank line after </think>.
            self._forced += self._tokenizer.encode("\n\n")

    def _draw(self, logits: Floats, tokens: list[int]) -> int:
        """Sample among the tokens that the grammar allows, and advance the grammar."""
        parser, constraint = self._spec.parser, self._spec.constraint
        may_think, allowed = parser.may_think and self._first, None
        top_k, processors = self._sampler.params.top_k, self._spec.options.logits_processors
        if constraint and 0 < top_k <= _MAX_TOP_K and not processors:
            needed = max(top_k, _MIN_CANDIDATES)
            best = self._sampler.top_tokens(logits, tokens, 4 * needed)
            allowed = constraint.allowed_among(best, needed)
        if constraint and allowed is None:
            allowed = constraint.allowed(thinking=parser.thinking, may_think=may_think)
        if processors:
            usable = self._sampler.usable(len(logits), allowed)
            logits = apply_processors(processors, tokens, logits, usable)
        token = self._sampler.sample(logits, tokens, allowed)
        is_reasoning = parser.thinking or (may_think and token == self._tokenizer.markers[THINK])
        if constraint and not is_reasoning:
            if constraint.verbatim and not constraint.begun:
                parser.begin_answer()
            constraint.advance(token)
        return token
