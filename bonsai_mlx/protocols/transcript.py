"""The choices of /v1/completions, in that route's own form for log-probabilities."""

from bisect import bisect
from collections.abc import Iterable, Sequence

from bonsai_mlx.engine.cache.snapshots import common_length
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import Prompt
from bonsai_mlx.engine.reply import TokenLogprob
from bonsai_mlx.protocols.protocol import Json
from bonsai_mlx.text.tokenizer import Tokenizer

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_WORTH_WAITING = 16  # Shared tokens. Fewer cost less than another step does.


class Transcript:
    """Words one choice, part by part. The first part starts with the `echoed` prompt, if any."""

    def __init__(self, tokenizer: Tokenizer, generation: Generation, echoed: Prompt | None) -> None:
        self.ids = generation.tokens.copy()
        self._tokenizer, self._generation, self._echoed = tokenizer, generation, echoed
        self._offset = 0  # In characters of the choice's text.
        self._scores: list[TokenLogprob] = []  # Of the prompt's tokens but the first.
        self._lender: Transcript | None = None
        self._borrowed = 0

    def score_prompt(self, lenders: Iterable["Transcript"] = ()) -> None:
        """Before it runs. Where it starts as one of the `lenders` does, it takes that one's
        scores, and so may use the prefix cache. They must be worded before it is."""
        self._generation.score_every_token()
        for other in lenders:
            if (shared := common_length(self.ids, other.ids) - 1) > self._borrowed:
                self._lender, self._borrowed = other, shared
        self._generation.next_output = self._borrowed
        source = self._lender
        while (
            source and source._borrowed >= self._borrowed
        ):  # It does not compute that part either.
            source = source._lender
        if source and self._borrowed >= _WORTH_WAITING:
            self._generation.fork_from(source._generation, self._borrowed)

    def part(self, text: str, entries: Sequence[TokenLogprob] | None) -> Json:
        rows: list[tuple[object, ...]] = []
        if self._echoed is not None:
            prompt, rows = self._echo(self._echoed)
            text, self._echoed = prompt + text, None
        if entries is None:
            return {"text": text, "logprobs": None}
        rows += map(self._row, entries)
        columns = {key: [row[n] for row in rows] for n, key in enumerate(_COLUMNS)}
        return {"text": text, "logprobs": columns}

    def _echo(self, prompt: Prompt) -> tuple[str, list[tuple[object, ...]]]:
        decode = self._tokenizer.decode
        text = prompt if isinstance(prompt, str) else decode(self.ids)
        # A start token that we added is not in the text, so it lies before its beginning.
        self._offset = len(text) - sum(map(self._length, self.ids))
        borrowed = self._lender._scores[: self._borrowed] if self._lender else []
        self._scores = borrowed + (self._generation.prompt_logprobs or [])
        first = (decode(self.ids[:1]), None, None, self._place(self.ids[0]))
        return text, [first, *map(self._row, self._scores)]

    def _row(self, entry: TokenLogprob) -> tuple[object, ...]:
        # Parts of characters all have one text. The likeliest keeps it, so the maximum is true.
        rivals: dict[str, float] = {}
        for rival in (*entry.top, entry):
            rivals.setdefault(rival.text, rival.logprob)
        return entry.text, entry.logprob, rivals, self._place(entry.token_id)

    def _place(self, token: int) -> int:
        place = max(self._offset, 0)
        self._offset += self._length(token)
        return place

    def _length(self, token: int) -> int:
        """A character belongs to the token that has its first byte."""
        return sum(byte >> 6 != 0b10 for byte in self._tokenizer.token_bytes(token))


def score_together(transcripts: Iterable[Transcript]) -> None:
    """The answers to a multiple-choice question differ only at their ends."""
    earlier: list[Transcript] = []  # Sorted, so the one that is most alike is a neighbour.
    for transcript in transcripts:
        place = bisect(earlier, transcript.ids, key=lambda other: other.ids)
        transcript.score_prompt(earlier[max(place - 1, 0) : place + 1])
        earlier.insert(place, transcript)
