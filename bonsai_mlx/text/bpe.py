"""Byte-level BPE, by the `tokenizers` library.

The library takes a third of a second to load Qwen3's vocabulary, and holds the GIL meanwhile, so a
thread cannot hide that behind the loading of the weights. The first few short texts therefore get
an *excerpt*: a tokenizer of only the tokens that occur in them. An excerpt gives the same ids in a
tenth of the time.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import count

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.vocabulary import PRE_TOKENIZERS, Vocabulary

# For more texts than this, or longer ones, the whole vocabulary is the cheaper way.
_EXCERPTS, _SHORT_BYTES = 8, 4000

# Each byte is spelled as a printable character: itself where it can, and U+0100 onwards if not.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_SPELLING = dict(zip(_UNPRINTABLE, count(256)))
_BYTES = dict(zip(count(256), _UNPRINTABLE))


def spelled_bytes(token: str) -> bytes:
    """The bytes that a token of the vocabulary stands for."""
    return token.translate(_BYTES).encode("latin-1", "replace")


class Bpe:
    """Encodes plain text, which has no added tokens in it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._rules = vocabulary, PRE_TOKENIZERS[vocabulary.pre_tokenizer]
        self._excerpts_left = _EXCERPTS

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        data = "".join(texts).encode()
        tokenizer = self._tokenizer_for(data)
        if len(data) <= _SHORT_BYTES:
            return [tokenizer.encode(text).ids for text in texts]
        # The batch call starts a thread for each core, but releases the GIL.
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(list(texts))]

    def _tokenizer_for(self, data: bytes) -> Tokenizer:
        if self._excerpts_left and len(data) <= _SHORT_BYTES:
            self._excerpts_left -= 1
            text, vocabulary = data.decode("latin-1").translate(_SPELLING), self._vocabulary
            ids = {token: n for n, token in enumerate(vocabulary.tokens) if token in text}
            # A byte with no token is dropped, and its neighbours may then merge into any token.
            if set(text) <= ids.keys():
                return self._built(
                    ids, [m for m in vocabulary.merges if m.replace(" ", "") in text]
                )
        self._excerpts_left = 0
        return self._whole

    @cached_property
    def _whole(self) -> Tokenizer:
        return self._built(dict(zip(self._vocabulary.tokens, count())), self._vocabulary.merges)

    def _built(self, ids: dict[str, int], merges: Sequence[str]) -> Tokenizer:
        halves = (merge.partition(" ") for merge in merges)
        pairs = [(left, right) for left, _, right in halves if left in ids and right in ids]
        if lacking := [left + right for left, right in pairs if left + right not in ids]:
            raise ModelError(f"The model's tokenizer is damaged: it lacks {lacking[0]!r:.40}.")
        tokenizer = Tokenizer(models.BPE(ids, pairs, ignore_merges=self._rules.ignore_merges))
        splits = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in self._rules.patterns]
        bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, bytewise])
        return tokenizer
