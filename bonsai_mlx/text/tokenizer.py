"""Text to token ids and back, and the markers, such as <|im_end|>, that are tokens of their own."""

import re
import unicodedata
from collections.abc import Iterable
from numbers import Integral

from bonsai_mlx.base.checks import SURROGATE, check_text
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.formats.vocabulary import (
    CONTROL,
    END_MARKERS,
    NORMAL,
    PRE_TOKENIZERS,
    UNUSED,
    USER_DEFINED,
    Vocabulary,
)
from bonsai_mlx.text.bpe import Bpe, spelled_bytes

# Put inside a marker to keep it from being one. No valid text holds a lone surrogate.
_SHIELD = "\ud800"
MAX_MARKS = 1000  # On one letter. Normalizing them takes quadratic time.
# Characters that are counted at a time, and more tokens than a cut between them can add.
_PIECE, _CUT_TOKENS = 1 << 16, 32


def unshielded(text: str) -> str:
    return text.replace(_SHIELD, "")


class Tokenizer:
    """Turns text into token ids and back."""

    def __init__(self, codec: "Codec") -> None:
        self._codec = codec

    def __len__(self) -> int:
        return self._codec.size

    @property
    def end_ids(self) -> list[int]:
        """The tokens that end a reply."""
        return sorted(self._codec.end_ids)

    def encode(self, text: str, *, markers: bool = True) -> list[int]:
        """With `markers=False`, text such as "<|im_end|>" is spelled out like any other."""
        text = check_text(text, "The text")
        return self._codec.encode(text if markers else self._codec.shield(text))

    def decode(self, ids: Iterable[int]) -> str:
        pieces = map(self._codec.token_bytes, self._codec.check_ids(ids))
        return b"".join(pieces).decode(errors="replace")


class Codec:
    """The tokenizer as the engine uses it. `size` is the number of logits, which may exceed it."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self.vocabulary, self.size = vocabulary, size
        self._bpe, self._nfc = Bpe(vocabulary), PRE_TOKENIZERS[vocabulary.pre_tokenizer].nfc
        odd = [(index, kind) for index, kind in enumerate(vocabulary.types) if kind != NORMAL]
        # Rows of the embedding that have no token. Stock Qwen3 has 267.
        self.spare_ids = [index for index, kind in odd if kind == UNUSED]
        self.spare_ids += range(len(vocabulary.tokens), size)
        marked = (index for index, kind in odd if kind in (CONTROL, USER_DEFINED))
        self.markers = {token: index for index in marked if (token := vocabulary.tokens[index])}
        longest_first = sorted(self.markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        named = (self.markers.get(name) for name in END_MARKERS)
        self.end_ids = {*vocabulary.end_ids, *(index for index in named if index is not None)}

    def shield(self, text: str) -> str:
        """Mark text so that `encode` finds no marker in it, whatever it is put into."""
        return self._marker.sub(lambda found: _SHIELD.join(found[0]), text)

    def encode(self, text: str) -> list[int]:
        parts = self._marker.split(text)  # Text and markers in turn, with text at both ends.
        first, *others = self._bpe.encode([self._normal(part) for part in parts[::2]])
        for marker, ids in zip(parts[1::2], others, strict=True):
            first += [self.markers[marker], *ids]
        return first

    def spell(self, text: str) -> list[int]:
        """Return tokens whose bytes are exactly the text's, with no markers and no normalizing."""
        return self._bpe.encode([text])[0]

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Whether the text surely has more tokens. The cost is bounded by theirs, not its own."""
        if len(text) < 8 * tokens:  # It is cheap enough to encode.
            return False
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self.encode(text[start : start + _PIECE])) - _CUT_TOKENS
            if count > tokens:
                return True
        return False

    def _normal(self, text: str) -> str:
        text = SURROGATE.sub("", text)
        if not self._nfc or unicodedata.is_normalized("NFC", text):
            return text
        marks = bytes(unicodedata.category(character)[0] == "M" for character in text)
        if b"\1" * (MAX_MARKS + 1) in marks:
            raise InputError(
                f"The text has over {MAX_MARKS:,} combining marks in a row to reorder."
            )
        return unicodedata.normalize("NFC", text)

    def with_bos(self, ids: list[int]) -> list[int]:
        bos = self.vocabulary.bos_id if self.vocabulary.add_bos else None
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def check_ids(self, ids: Iterable[object]) -> list[int]:
        if isinstance(ids, str):
            raise InputError("This takes token ids, which `model.tokenizer.encode` makes of text.")
        if not isinstance(ids, Iterable):
            raise InputError(f"Token ids come in a list, not as {type(ids).__name__}.")
        checked = []
        for value in ids:
            if not isinstance(value, Integral) or not 0 <= int(value) < self.size:
                raise InputError(f"{value!r:.40} is not a token id from 0 to {self.size - 1:,}.")
            checked.append(int(value))
        return checked

    def token_bytes(self, index: int, *, controls: bool = True) -> bytes:
        kind = self.vocabulary.types[index] if index < len(self.vocabulary.types) else None
        if kind == NORMAL:
            return spelled_bytes(self.vocabulary.tokens[index])
        shown = kind == USER_DEFINED or (kind == CONTROL and controls)
        return self.vocabulary.tokens[index].encode(errors="replace") if shown else b""
