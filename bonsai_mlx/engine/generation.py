"""One reply in the making: logits come in, and pieces go out."""

import hashlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bonsai_mlx.engine.processors import LogitsProcessor, processed
from bonsai_mlx.engine.reply import FinishReason, Piece, Reply, TokenLogprob
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.sampler import Sampler, log_probabilities, top_ids
from bonsai_mlx.engine.sampling import Sampling
from bonsai_mlx.formats.matrix import Floats
from bonsai_mlx.text.parser import THINK, THINK_END, Parsed, ReplyParser
from bonsai_mlx.text.tokenizer import Codec

if TYPE_CHECKING:
    from bonsai_mlx.engine.constraint import Constraint

MAX_UNREAD = 64


@dataclass(frozen=True)
class Form:
    """How a reply is shaped and read, and what is reported with it."""

    parser: ReplyParser
    constraint: "Constraint | None" = None
    thinking_budget: int | None = None
    processors: Sequence[LogitsProcessor] = ()
    single_call: bool = False
    logprobs: int | None = None  # How many alternatives.
    fingerprint: bool = False


class Generation(Request):
    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        form: Form,
        codec: Codec,
        context: int,
        backend: str,
    ) -> None:
        super().__init__(
            list(prompt), len(prompt) - 1, min(len(prompt) + sampling.max_tokens, context)
        )
        self.pieces: deque[Piece] = deque()
        self.notify: Callable[[], None] = lambda: None  # Called for each piece, and on failure.
        self.sampler = Sampler(sampling, len(prompt), codec.spare_ids)
        self.prompt_length = len(prompt)
        self.prompt_logprobs: list[TokenLogprob] | None = None
        self._end_ids = set() if sampling.ignore_eos else codec.end_ids
        self._form, self._codec, self._backend = form, codec, backend
        self._hash = hashlib.sha256() if form.fingerprint else None
        self._whole = Parsed()
        self._logprobs: list[TokenLogprob] = []
        self._first_token_at = 0.0
        self._dictated: deque[int] = deque()  # Tokens that come next, whatever the logits.
        self._thoughts = 0  # Tokens of reasoning.

    @property
    def paused(self) -> bool:
        return len(self.pieces) >= MAX_UNREAD

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self.notify()

    def score_every_token(self) -> None:
        """Before it runs: report on the prompt, from its second token on, and on the end token."""
        self.next_output, self.prompt_logprobs = 0, []

    def accept(self, logits: Floats) -> None:
        if self.prompt_logprobs is not None and self.next_output < self.prompt_length - 1:
            self.prompt_logprobs.append(self._score(logits, self.tokens[self.next_output + 1]))
            return
        self._first_token_at = self._first_token_at or time.perf_counter()
        if self._hash:
            self._hash.update(logits.astype("<f4", copy=False).data)
        thinking = self._form.parser.thinking
        if thinking and self._thoughts == self._form.thinking_budget:
            self._close_reasoning()
        self._thoughts += thinking
        token = self._dictated.popleft() if self._dictated else self._choose(logits)
        ended = token in self._end_ids
        if not ended:
            self.tokens.append(token)
        full = len(self.tokens) >= self.limit
        data = b"" if ended else self._codec.token_bytes(token, controls=False)
        new = self._parse(data, last=ended or full, whole=ended)
        if thinking and not self._form.parser.thinking:
            self._leave_reasoning()
        logprob = None
        if self._form.logprobs is not None and (not ended or self.prompt_logprobs is not None):
            self._logprobs.append(logprob := self._score(logits, token))

        calls, reply = self._whole.tool_calls, None
        if ended or self._form.parser.stop is not None or (calls and self._form.single_call):
            reply = self._reply("tool_calls" if calls else "stop", ended)
        elif full:
            reply = self._reply("length", ended)
        self.pieces.append(
            Piece(**vars(new), token_id=None if ended else token, logprob=logprob, reply=reply)
        )
        if reply:
            self.done = True
        self.notify()

    def _close_reasoning(self) -> None:
        ends_a_line = self._codec.token_bytes(self.tokens[-1]).endswith(b"\n")
        self._dictated += self._codec.encode(THINK_END if ends_a_line else f"\n{THINK_END}")

    def _leave_reasoning(self) -> None:
        constraint = self._form.constraint
        if constraint and self._form.parser.interrupting:
            constraint.open_call()
        elif constraint and constraint.verbatim:  # Its grammar has no place for the usual gap.
            self._dictated += self._codec.encode("\n\n")

    def _choose(self, logits: Floats) -> int:
        parser, constraint = self._form.parser, self._form.constraint
        may_think = parser.may_think and len(self.tokens) == self.prompt_length
        allowed = constraint and constraint.allowed(thinking=parser.thinking, may_think=may_think)
        # Not in the sampler, which a draft model shares: each token gets one call, and no guess.
        if self._form.processors:
            usable = self.sampler.usable(len(logits), allowed)
            logits = processed(self._form.processors, self.tokens, logits, usable)
        token = self.sampler.choose(logits, self.tokens, allowed)
        reasons = parser.thinking or (may_think and token == self._codec.markers[THINK])
        if constraint and not reasons:
            if constraint.verbatim and not constraint.begun:
                parser.begin_answer()
            constraint.advance(token)
        return token

    def _parse(self, data: bytes, last: bool, whole: bool) -> Parsed:
        parser = self._form.parser
        # A token that runs past the end of the reasoning was not held to the grammar there.
        bound = bool(self._form.constraint)
        new = parser.feed(data, last=last, whole=whole, only_reasoning=parser.thinking and bound)
        self._whole.text += new.text
        self._whole.reasoning += new.reasoning
        self._whole.tool_calls += new.tool_calls
        return new

    def _score(self, logits: Floats, token: int) -> TokenLogprob:
        scores, count = log_probabilities(logits), self._form.logprobs

        def entry(index: int, top: list[TokenLogprob]) -> TokenLogprob:
            text = self._codec.token_bytes(index).decode(errors="replace")
            return TokenLogprob(index, text, float(scores[index]), top)

        best = top_ids(logits, count).tolist() if count else []
        return entry(token, [entry(index, []) for index in best])

    def _reply(self, reason: FinishReason, ended: bool) -> Reply:
        generated = len(self.tokens) - self.prompt_length + ended
        return Reply(
            text=self._whole.text,
            reasoning=self._whole.reasoning or None,
            tool_calls=self._whole.tool_calls,
            token_ids=self.tokens[self.prompt_length :],
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached,
            generated_tokens=generated,
            finish_reason=reason,
            stop=self._form.parser.stop,
            backend=self._backend,
            kv=self.precision.label,
            prompt_tps=(self.prompt_length - self.cached)
            / (self._first_token_at - (self.admitted_at or 0)),
            # The first token comes from the prompt's step, so it is not counted here.
            generation_tps=(generated - 1) / max(time.perf_counter() - self._first_token_at, 1e-9),
            logprobs=None if self._form.logprobs is None else self._logprobs,
            logits_sha256=self._hash.hexdigest() if self._hash else None,
        )
