"""Embeddings: each text's final hidden states, pooled and scaled to length 1."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.checks import check_number, check_text
from bonsai_mlx.base.errors import ContextLengthError, InputError, ModelError
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.scheduler import MAX_RUNNING

Text = str | Iterable[int]


class _Pooling(NamedTuple):
    """How states become one vector. A mean needs no division, as the vector is scaled later."""

    positions: slice = slice(None)
    fold: np.ufunc = np.add
    by_position: bool = False  # Whether the nth state counts n times.


_POOLINGS = {
    "lasttoken": _Pooling(slice(-1, None)),
    "cls": _Pooling(slice(1)),
    "mean": _Pooling(),
    "mean_sqrt_len_tokens": _Pooling(),
    "weightedmean": _Pooling(by_position=True),
    "max": _Pooling(fold=np.maximum),
}


class Embeddings:
    """The job of embedding several texts. Every text is checked before any is computed.

    The scheduler gets a batch of texts at a time, so that other requests need not wait for all.
    """

    def __init__(
        self,
        engine: Engine,
        texts: Iterable[Text],
        dimensions: object = None,
        truncate: bool = False,
    ) -> None:
        """With `truncate`, a text that exceeds the context loses its end, and is not refused."""
        self._core, hidden = engine.core, engine.checkpoint.config.hidden
        wanted = hidden if dimensions is None else dimensions
        self.width = check_number("dimensions", wanted, int, 1, hidden)
        pooling = _pooling_of(engine)
        ids = [_ids(engine, text, f"Text {n + 1:,}", truncate) for n, text in enumerate(texts)]
        self.tokens = sum(map(len, ids))
        self.error: Exception | None = None
        self.notify: Callable[[], None] = lambda: None  # Called once the job is done.
        self._unread = deque(_Embedding(own, pooling, self.width, self._ended) for own in ids)
        self._unstarted, self._unfinished = self._unread.copy(), len(ids)

    @property
    def done(self) -> bool:
        return not self._unfinished or self.error is not None

    def start(self) -> None:
        """Queue the first batch. Each text that ends then queues another."""
        if self.done:
            return
        first = [self._unstarted.popleft() for _ in range(min(len(self._unstarted), MAX_RUNNING))]
        for request in first:
            self._core.add(request)

    def cancel(self) -> None:
        for request in self._unread:
            request.done = True

    def vectors(self) -> Generator[Floats, None, None]:
        """Yield the vectors in order, taking steps while the next is not ready."""
        try:
            self.start()
            while self._unread:
                self._core.run_until(lambda: self.error or len(self._unread[0].vector))
                if self.error:
                    raise self.error
                yield self._unread.popleft().vector
        finally:
            self.cancel()

    def _ended(self, request: Request) -> None:
        self.error, self._unfinished = self.error or request.error, self._unfinished - 1
        if self.done:
            self.notify()
        elif self._unstarted:
            self._core.add(self._unstarted.popleft())


class _Embedding(Request):
    """The request for one text. States are pooled as they come, so they take no memory."""

    def __init__(
        self, ids: list[int], pooling: _Pooling, width: int, ended: Callable[[Request], None]
    ) -> None:
        start, stop, _ = pooling.positions.indices(len(ids))
        super().__init__(ids[:stop], start, stop)
        self.wants_states = True
        self.vector: Floats = np.empty(0, np.float32)
        self._pooling, self._width, self._ended = pooling, width, ended
        self._pooled: NDArray[np.float64] | None = None

    def accept(self, row: Floats) -> None:
        state = row[: self._width].astype(np.float64)
        if self._pooling.by_position:
            state *= self.next_output + 1
        self._pooled = state if self._pooled is None else self._pooling.fold(self._pooled, state)
        if self.next_output == len(self.tokens) - 1:
            self.vector, self.done = _unit(self._pooled), True
            self._ended(self)

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._ended(self)


def _unit(vector: NDArray[np.float64]) -> Floats:
    length = math.sqrt(math.fsum(vector * vector))  # Exact, so the same on every machine.
    if not math.isfinite(length):
        raise ModelError("The model's states are not finite: its weights are probably damaged.")
    return (vector / (length or 1)).astype(np.float32)


def _pooling_of(engine: Engine) -> _Pooling:
    name = engine.checkpoint.pooling or "lasttoken"
    if name not in _POOLINGS:
        raise ModelError(
            f"{engine.checkpoint.name} makes its vectors by {name!r:.80}, which is not supported. "
            f"bonsai-mlx pools by one of {', '.join(_POOLINGS)}."
        )
    return _POOLINGS[name]


def _ids(engine: Engine, text: Text, what: str, truncate: bool) -> list[int]:
    """Tokenize a text, and add the tokenizer's start and end tokens if they are missing."""
    tokenizer, room = engine.tokenizer, engine.context
    too_long = f"the context holds ({room:,}). Split it into shorter texts."
    if isinstance(text, str):
        text = tokenizer.shield(check_text(text, what))
        while truncate and tokenizer.far_exceeds(half := text[: len(text) // 2], room):
            text = half
        if not truncate and tokenizer.far_exceeds(text, room):
            raise ContextLengthError(f"{what} has more tokens than {too_long}")
        ids = tokenizer.encode_shielded(text)
    elif isinstance(text, Iterable) and not isinstance(text, Mapping | bytes):
        ids = tokenizer.check_ids(text)
    else:
        raise InputError(f"{what} must be text or a list of token ids, not {type(text).__name__}.")
    if not ids:
        raise InputError(f"{what} is empty.")
    ids, ending = tokenizer.with_bos(ids), tokenizer.vocabulary.end_ids[:1]
    if tokenizer.vocabulary.add_eos and ids[-1:] != ending:
        ids += ending
    if len(ids) > room and truncate:
        return ids[: room - 1] + ending if tokenizer.vocabulary.add_eos and ending else ids[:room]
    if len(ids) > room:
        raise ContextLengthError(f"{what} has {len(ids):,} tokens, more than {too_long}")
    return ids
