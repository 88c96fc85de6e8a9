"""The choices of /v1/completions, in that route's own form for log-probabilities."""

from bisect import bisect
from collections.abc import Iterable, Sequence

from bonsai_mlx.engine.cache.snapshots import common_length
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import Prompt
from bonsai_mlx.engine.reply import TokenLogprob
from bonsai_mlx.protocols.request import Json
from bonsai_mlx.text.tokenizer import Tokenizer

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_MIN_FORK_TOKENS = 16  # A shorter prefix costs less to compute again than to wait a step for.


class TextChoice:
    """Formats a choice, part by part. The first part starts with the `echoed` prompt, if any."""

    def __init__(self, tokenizer: Tokenizer, generation: Generation, echoed: Prompt | None) -> None:
        self.ids = generation.tokens.copy()
        self._tokenizer, self._generation, self._echoed = tokenizer, generation, echoed
        self._offset = 0  # In characters of the choice's text.
        self._scores: list[TokenLogprob] = []  # Of the prompt's tokens but the first.
        self._lender: TextChoice | None = None
        self._borrowed = 0  # How many of the first scores come from the lender.

    def score_prompt(self, lenders: Iterable["TextChoice"]) -> None:
        """Have the generation compute its prompt's log-probabilities. Call before it runs.

        Scoring a prompt bypasses the prefix cache. So for a prefix that this prompt shares with one
        of the `lenders`, the lender's scores are borrowed and its KV cache is reused. A lender must
        be formatted before its borrowers.
        """
        self._generation.score_every_token()
        for other in lenders:
            if (shared := common_length(self.ids, other.ids) - 1) > self._borrowed:
                self._lender, self._borrowed = other, shared
        self._generation.next_output = self._borrowed
        source = self._lender
        while source and source._borrowed >= self._borrowed:
            source = source._lender  # The lender borrows that prefix too, so does not compute it.
        if source and self._borrowed >= _MIN_FORK_TOKENS:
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
        first = (decode(self.ids[:1]), None, None, self._advance(self.ids[0]))
        return text, [first, *map(self._row, self._scores)]

    def _row(self, entry: TokenLogprob) -> tuple[object, ...]:
        # Tokens that are parts of characters all have the same text. The likeliest of them keeps
        # that key, so that the largest value is still right.
        top: dict[str, float] = {}
        for other in (*entry.top, entry):
            top.setdefault(other.text, other.logprob)
        return entry.text, entry.logprob, top, self._advance(entry.token_id)

    def _advance(self, token: int) -> int:
        """Return the token's offset in the choice's text, and move past the token."""
        start = max(self._offset, 0)
        self._offset += self._length(token)
        return start

    def _length(self, token: int) -> int:
        """Count the characters whose first byte is in the token."""
        return sum(byte >> 6 != 0b10 for byte in self._tokenizer.token_bytes(token))


def score_prompts(choices: Iterable[TextChoice], *, share: bool) -> None:
    """Have each choice score its prompt. If `share`, a common prefix is scored only once.

    Sharing pays in evaluations, where the answers to a multiple-choice question differ only at
    their ends. A stream cannot share, since any choice may be the first to be formatted.
    """
    earlier: list[TextChoice] = []  # Sorted by ids, so the longest common prefix is a neighbour's.
    for choice in choices:
        index = bisect(earlier, choice.ids, key=lambda other: other.ids)
        choice.score_prompt(earlier[max(index - 1, 0) : index + 1] if share else [])
        earlier.insert(index, choice)
