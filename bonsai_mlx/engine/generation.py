"""A generation: the request that turns logits into the pieces of a reply."""

import hashlib
import time
from collections import deque
from collections.abc import Callable

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.engine.reply import FinishReason, Piece, Reply, TokenLogprob
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.sampling.guided_sampler import GuidedSampler, ReplySpec
from bonsai_mlx.engine.sampling.sampler import Sampler, SamplingParams, log_probabilities, top_ids
from bonsai_mlx.text.parser import Parsed
from bonsai_mlx.text.tokenizer import Tokenizer

MAX_UNREAD = 64  # Pieces that may wait for a reader before the request is paused.


class Generation(Request):
    """Samples each token, parses its text, and queues a `Piece` for the reader."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        spec: ReplySpec,
        tokenizer: Tokenizer,
        context: int,
        backend: str,
    ) -> None:
        limit = min(len(prompt) + params.max_tokens, context)
        super().__init__(list(prompt), len(prompt) - 1, limit)
        self.pieces: deque[Piece] = deque()
        self.notify: Callable[[], None] = lambda: None  # Called for each piece, and on failure.
        # Called with the reply's text after each token. If true, it ends the reply.
        self.is_long_enough: Callable[[str], bool] = lambda _: False
        self.sampler = Sampler(params, len(prompt), tokenizer.spare_ids)
        self.prompt_length = len(prompt)
        self.prompt_logprobs: list[TokenLogprob] | None = None
        self._guided_sampler = GuidedSampler(self.sampler, spec, tokenizer)
        self._end_ids = [] if params.ignore_eos else tokenizer.end_ids
        self._spec, self._tokenizer, self._backend = spec, tokenizer, backend
        self._hash = hashlib.sha256() if spec.options.fingerprint else None
        self._so_far = Parsed()
        self._logprobs: list[TokenLogprob] = []
        # How many alternatives each log-probability has, or None for no log-probabilities.
        self._top_logprobs = None if spec.options.logprobs is False else spec.options.logprobs
        self._first_token_at = 0.0

    @property
    def paused(self) -> bool:
        return len(self.pieces) >= MAX_UNREAD

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self.notify()

    def score_every_token(self) -> None:
        """Also score the prompt's tokens after the first, and the end token. Call before a step."""
        self.next_output, self.prompt_logprobs = 0, []

    def accept(self, logits: Floats) -> None:
        if self.prompt_logprobs is not None and self.next_output < self.prompt_length - 1:
            self.prompt_logprobs.append(self._score(logits, self.tokens[self.next_output + 1]))
            return
        self._first_token_at = self._first_token_at or time.perf_counter()
        if self._hash:
            self._hash.update(logits.astype("<f4", copy=False).data)
        token = self._guided_sampler.sample(logits, self.tokens)
        ended = token in self._end_ids
        if not ended:
            self.tokens.append(token)
        full = len(self.tokens) >= self.limit
        new = self._parse(b"" if ended else self._text_of(token), last=ended or full, whole=ended)
        logprob = None
        if self._top_logprobs is not None and (not ended or self.prompt_logprobs is not None):
            logprob = self._score(logits, token)
            self._logprobs.append(logprob)

        calls, reply = self._so_far.tool_calls, None
        is_long_enough = self.is_long_enough(self._so_far.text)
        if ended or self._spec.parser.stop is not None or (calls and self._spec.single_call):
            reply = self._reply("tool_calls" if calls else "stop", ended)
        elif full or is_long_enough:
            reply = self._reply("length", ended)
        self.pieces.append(
            Piece(**vars(new), token_id=None if ended else token, logprob=logprob, reply=reply)
        )
        if reply:
            self.done = True
        self.notify()

    def _text_of(self, token: int) -> bytes:
        """Return a token's bytes. A control token has none, unless a stop string contains it."""
        if text := self._tokenizer.token_bytes(token, controls=False):
            return text
        name, stops = self._tokenizer.token_bytes(token), self.sampler.params.stop
        in_a_stop = not self._spec.parser.thinking and any(name in stop.encode() for stop in stops)
        return name if in_a_stop else b""

    def _parse(self, data: bytes, last: bool, whole: bool) -> Parsed:
        """Feed bytes to the parser, and return what they add to the reply."""
        parser = self._spec.parser
        # The grammar does not check reasoning, so drop any text after </think> in the same token.
        only_reasoning = parser.thinking and bool(self._spec.constraint)
        new = parser.feed(data, last=last, whole=whole, only_reasoning=only_reasoning)
        if self._spec.single_call:  # One token may complete several calls. Keep the first.
            del new.tool_calls[1:]
        self._so_far.text += new.text
        self._so_far.reasoning += new.reasoning
        self._so_far.tool_calls += new.tool_calls
        return new

    def _score(self, logits: Floats, token: int) -> TokenLogprob:
        scores, count = log_probabilities(logits), self._top_logprobs

        def entry(index: int, top: list[TokenLogprob]) -> TokenLogprob:
            text = self._tokenizer.token_bytes(index).decode(errors="replace")
            return TokenLogprob(index, text, float(scores[index]), top)

        best = top_ids(logits, count).tolist() if count else []
        return entry(token, [entry(index, []) for index in best])

    def _reply(self, reason: FinishReason, ended: bool) -> Reply:
        generated = len(self.tokens) - self.prompt_length + (1 if ended else 0)  # The end token.
        return Reply(
            text=self._so_far.text,
            reasoning=self._so_far.reasoning or None,
            tool_calls=self._so_far.tool_calls,
            token_ids=self.tokens[self.prompt_length :],
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached,
            generated_tokens=generated,
            finish_reason=reason,
            stop=self._spec.parser.stop,
            backend=self._backend,
            kv=self.precision.label,
            prompt_tps=(self.prompt_length - self.cached)
            / (self._first_token_at - (self.admitted_at or 0)),
            # The first token comes from the prompt's step, so it is not counted here.
            generation_tps=(generated - 1) / max(time.perf_counter() - self._first_token_at, 1e-9),
            logprobs=None if self._top_logprobs is None else self._logprobs,
            logits_sha256=self._hash.hexdigest() if self._hash else None,
        )
