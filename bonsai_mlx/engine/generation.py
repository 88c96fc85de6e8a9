"""One reply in the making: logits come in, and pieces go out."""

import hashlib
import time
from collections import deque
from collections.abc import Callable

from bonsai_mlx.engine.reply import FinishReason, Piece, Reply, TokenLogprob
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.sampling.guided_sampler import GuidedSampler, ReplySpec
from bonsai_mlx.engine.sampling.parameters import SamplingParams
from bonsai_mlx.engine.sampling.sampler import Sampler, log_probabilities, top_ids
from bonsai_mlx.formats.matrix import Floats
from bonsai_mlx.text.parser import Parsed
from bonsai_mlx.text.tokenizer import Tokenizer

MAX_UNREAD = 64


class Generation(Request):
    def __init__(
        self,
        prompt: list[int],
        sampling: SamplingParams,
        form: ReplySpec,
        tokenizer: Tokenizer,
        context: int,
        backend: str,
    ) -> None:
        super().__init__(
            list(prompt), len(prompt) - 1, min(len(prompt) + sampling.max_tokens, context)
        )
        self.pieces: deque[Piece] = deque()
        self.notify: Callable[[], None] = lambda: None  # Called for each piece, and on failure.
        self.sampler = Sampler(sampling, len(prompt), tokenizer.spare_ids)
        self.prompt_length = len(prompt)
        self.prompt_logprobs: list[TokenLogprob] | None = None
        self._guided_sampler = GuidedSampler(self.sampler, form, tokenizer)
        self._end_ids = [] if sampling.ignore_eos else tokenizer.end_ids
        self._form, self._tokenizer, self._backend = form, tokenizer, backend
        self._hash = hashlib.sha256() if form.fingerprint else None
        self._whole = Parsed()
        self._logprobs: list[TokenLogprob] = []
        self._first_token_at = 0.0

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
        token = self._guided_sampler.choose(logits, self.tokens)
        ended = token in self._end_ids
        if not ended:
            self.tokens.append(token)
        full = len(self.tokens) >= self.limit
        new = self._parse(b"" if ended else self._shown(token), last=ended or full, whole=ended)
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

    def _shown(self, token: int) -> bytes:
        """A control token has no text, unless a stop string looks for it."""
        if text := self._tokenizer.token_bytes(token, controls=False):
            return text
        name, stops = self._tokenizer.token_bytes(token), self.sampler.settings.stop
        is_sought = not self._form.parser.thinking and any(name in stop.encode() for stop in stops)
        return name if is_sought else b""

    def _parse(self, data: bytes, last: bool, whole: bool) -> Parsed:
        parser = self._form.parser
        # A token that runs past the end of the reasoning was not held to the grammar there.
        bound = bool(self._form.constraint)
        new = parser.feed(data, last=last, whole=whole, only_reasoning=parser.thinking and bound)
        if self._form.single_call:  # Calls that lack their tags are all found at once.
            del new.tool_calls[1:]
        self._whole.text += new.text
        self._whole.reasoning += new.reasoning
        self._whole.tool_calls += new.tool_calls
        return new

    def _score(self, logits: Floats, token: int) -> TokenLogprob:
        scores, count = log_probabilities(logits), self._form.logprobs

        def entry(index: int, top: list[TokenLogprob]) -> TokenLogprob:
            text = self._tokenizer.token_bytes(index).decode(errors="replace")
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
