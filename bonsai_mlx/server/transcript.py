"""One choice of /v1/completions, in that route's own form for log-probabilities."""

from collections.abc import Sequence

from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import Prompt
from bonsai_mlx.engine.reply import TokenLogprob
from bonsai_mlx.server.dialect import Json
from bonsai_mlx.text.tokenizer import Codec, Tokenizer


class Transcript:
    """Words a choice part by part. The first part starts with the `echoed` prompt, if any."""

    def __init__(self, codec: Codec, generation: Generation, echoed: Prompt | None) -> None:
        self._codec, self._generation, self._echoed = codec, generation, echoed
        self._offset = 0  # In characters of the choice's text.

    def part(self, text: str, entries: Sequence[TokenLogprob] | None) -> Json:
        prompt, self._echoed, first = self._echoed, None, None
        if prompt is not None:
            ids = self._generation.tokens[: self._generation.prompt_length]
            decode = Tokenizer(self._codec).decode
            prompt = prompt if isinstance(prompt, str) else decode(ids)
            # A start token that we added is not in the text, so it lies before its beginning.
            self._offset = len(prompt) - sum(map(self._length, ids))
            text, first = prompt + text, (decode(ids[:1]), None, None, self._place(ids[0]))
        if entries is None:
            return {"text": text, "logprobs": None}
        if first:
            entries = [*(self._generation.prompt_logprobs or ()), *entries]
        rows = [first] if first else []
        rows += [(e.text, e.logprob, _rivals(e), self._place(e.token_id)) for e in entries]
        columns = enumerate(("tokens", "token_logprobs", "top_logprobs", "text_offset"))
        return {"text": text, "logprobs": {key: [row[n] for row in rows] for n, key in columns}}

    def _place(self, token: int) -> int:
        place = max(self._offset, 0)
        self._offset += self._length(token)
        return place

    def _length(self, token: int) -> int:
        """A character belongs to the token that has its first byte."""
        return sum(byte >> 6 != 0b10 for byte in self._codec.token_bytes(token))


def _rivals(entry: TokenLogprob) -> dict[str, float]:
    """Parts of characters all have one text. The likeliest keeps it, so the maximum is true."""
    rivals: dict[str, float] = {}
    for rival in (*entry.top, entry):
        rivals.setdefault(rival.text, rival.logprob)
    return rivals
