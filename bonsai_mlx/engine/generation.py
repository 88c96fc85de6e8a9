"""One reply in the making: logits come in, and pieces go out."""

import hashlib
import time
from collections import deque

from bonsai_mlx.engine.reply import FinishReason, Piece, Reply
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.sampler import Sampler
from bonsai_mlx.engine.sampling import Sampling
from bonsai_mlx.formats.matrix import Floats
from bonsai_mlx.text.parser import Parsed, ReplyParser
from bonsai_mlx.text.tokenizer import Codec

_MAX_UNREAD = 64


class Generation(Request):
    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        parser: ReplyParser,
        codec: Codec,
        *,
        context: int,
        backend: str,
        fingerprint: bool,
    ) -> None:
        super().__init__(list(prompt), len(prompt) - 1)
        self.pieces: deque[Piece] = deque()
        self._prompt_length = len(prompt)
        self._limit = min(len(prompt) + sampling.max_tokens, context)
        self._end_ids = set() if sampling.ignore_eos else codec.end_ids
        self._sampler = Sampler(sampling, len(prompt))
        self._parser, self._codec, self._backend = parser, codec, backend
        self._hash = hashlib.sha256() if fingerprint else None
        self._whole = Parsed()
        self._started = self._first_token = time.perf_counter()

    @property
    def paused(self) -> bool:
        return len(self.pieces) >= _MAX_UNREAD

    def accept(self, logits: Floats) -> None:
        if len(self.tokens) == self._prompt_length:
            self._first_token = time.perf_counter()
        if self._hash:
            self._hash.update(logits.astype("<f4", copy=False).data)
        token = self._sampler.choose(logits, self.tokens)
        ended = token in self._end_ids
        if not ended:
            self.tokens.append(token)
        full = len(self.tokens) >= self._limit

        data = b"" if ended else self._codec.token_bytes(token, controls=False)
        new = self._parser.feed(data, last=ended or full)
        self._whole.text += new.text
        self._whole.reasoning += new.reasoning
        self._whole.tool_calls += new.tool_calls

        reply = None
        if ended or self._parser.stop is not None:
            reply = self._reply("tool_calls" if self._whole.tool_calls else "stop", ended)
        elif full:
            reply = self._reply("length", ended)
        self.pieces.append(Piece(**vars(new), token_id=None if ended else token, reply=reply))
        self.done = self.done or reply is not None

    def _reply(self, reason: FinishReason, ended: bool) -> Reply:
        generated = len(self.tokens) - self._prompt_length + ended
        return Reply(
            text=self._whole.text,
            reasoning=self._whole.reasoning or None,
            tool_calls=self._whole.tool_calls,
            token_ids=self.tokens[self._prompt_length :],
            prompt_tokens=self._prompt_length,
            cached_tokens=0,
            generated_tokens=generated,
            finish_reason=reason,
            stop=self._parser.stop,
            backend=self._backend,
            prompt_tps=self._prompt_length / (self._first_token - self._started),
            # The first token comes from the prompt's step, so it is not counted here.
            generation_tps=(generated - 1) / (time.perf_counter() - self._first_token),
            logits_sha256=self._hash.hexdigest() if self._hash else None,
        )
