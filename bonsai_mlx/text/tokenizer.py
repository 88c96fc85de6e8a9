"""Text to token ids and back.

Some tokens were added to the vocabulary whole. Those that give a prompt its structure, such as
<|im_end|>, are *markers*; the others are *added words*. A user's text must never become a marker.
So before it goes through the chat template it is *shielded*: a lone surrogate is put inside each
marker that it spells, and is taken out again when the prompt is encoded.
"""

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

_SHIELD = "\ud800"  # No valid text holds a lone surrogate.
MAX_MARKS = 1000  # Combining marks on one letter. Normalizing them takes quadratic time.
_CHUNK = 1 << 16  # `far_exceeds` encodes this many characters at a time.
_CUT_TOKENS = 32  # A cut between two chunks adds fewer tokens than this.
# Markers that a file may not call special, and that its template need not mention.
_STRUCTURE = re.compile(r"</?(think|tool_call|tool_response)>|<fim[-_]\w+>|<\|.*\|>")
# What follows the middle of a file when a model fills it in. llama.cpp ends a reply at these too.
_FIM_ENDS = (
    "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>",
    "<fim_pad>", "<repo_name>", "<reponame>", "<file_sep>",
)  # fmt: skip


def unshielded(text: str) -> str:
    return text.replace(_SHIELD, "")


class Tokenizer:
    """Turns text into token ids and back. `size` counts the logits, spare rows included."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self.vocabulary, self.size = vocabulary, size
        self._bpe, self._nfc = Bpe(vocabulary), PRE_TOKENIZERS[vocabulary.pre_tokenizer].nfc
        odd = [(index, kind) for index, kind in enumerate(vocabulary.types) if kind != NORMAL]
        # Rows of the embedding that have no token. Qwen3 has 267.
        self.spare_ids = [index for index, kind in odd if kind == UNUSED]
        self.spare_ids += range(len(vocabulary.tokens), size)
        added = [n for n, kind in odd if kind in (CONTROL, USER_DEFINED) and vocabulary.tokens[n]]
        self.markers = {vocabulary.tokens[n]: n for n in added if _is_marker(vocabulary, n)}
        words = (n for n in added if vocabulary.tokens[n] not in self.markers)
        self.words = {self._normal(vocabulary.tokens[n]): n for n in words}
        self._marker, self._word = _any_of(self.markers), _any_of(self.words)
        named = (self.markers.get(name) for name in (*END_MARKERS, *_FIM_ENDS))
        self._end_ids = {*vocabulary.end_ids, *(index for index in named if index is not None)}

    def __len__(self) -> int:
        return self.size

    @property
    def end_ids(self) -> list[int]:
        """The tokens that end a reply."""
        return sorted(self._end_ids)

    def encode(self, text: str, *, markers: bool = True) -> list[int]:
        """The text's token ids. With `markers=False`, "<|im_end|>" and its kin are plain text."""
        text = check_text(text, "The text")
        return self.encode_shielded(text if markers else self.shield(text))

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, self.check_ids(ids))).decode(errors="replace")

    def shield(self, text: str) -> str:
        """Mark text so that `encode_shielded` finds no marker in it, whatever it is put into."""
        return self._marker.sub(lambda found: _SHIELD.join(found[0]), text)

    def encode_shielded(self, text: str) -> list[int]:
        """Encode text, of which parts may have been through `shield`."""
        parts: list[str] = []  # Text and added tokens in turn, with text at both ends.
        for n, part in enumerate(self._marker.split(text)):
            is_marker = n % 2
            parts += [part] if is_marker else self._word.split(self._normal(part))
        first, *others = self._bpe.encode(parts[::2])
        for added, ids in zip(parts[1::2], others, strict=True):
            first += [self.markers[added] if added in self.markers else self.words[added], *ids]
        return first

    def spell(self, text: str) -> list[int]:
        """Return tokens whose bytes are exactly the text's, with no markers and no normalizing."""
        return self._bpe.encode([text])[0]

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Whether the text surely has over `tokens` tokens. A huge text is not encoded whole."""
        if len(text) < 8 * tokens:  # It is cheap enough to encode.
            return False
        count = 0
        for start in range(0, len(text), _CHUNK):
            count += len(self.encode_shielded(text[start : start + _CHUNK])) - _CUT_TOKENS
            if count > tokens:
                return True
        return False

    def _normal(self, text: str) -> str:
        text = SURROGATE.sub("", text)
        if not self._nfc or unicodedata.is_normalized("NFC", text):
            return text
        categories = "".join(unicodedata.category(character)[0] for character in text)
        if "M" * (MAX_MARKS + 1) in categories:
            raise InputError(
                f"The text has over {MAX_MARKS:,} combining marks in a row to reorder."
            )
        return unicodedata.normalize("NFC", text)

    def with_bos(self, ids: list[int]) -> list[int]:
        """The ids with the start token first, if the model uses one."""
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
        """A token's text. A spare row has none, and nor has a control token without `controls`."""
        kind = self.vocabulary.types[index] if index < len(self.vocabulary.types) else None
        if kind == NORMAL:
            return spelled_bytes(self.vocabulary.tokens[index])
        shown = kind == USER_DEFINED or (kind == CONTROL and controls)
        return self.vocabulary.tokens[index].encode(errors="replace") if shown else b""


def _is_marker(vocabulary: Vocabulary, index: int) -> bool:
    token = vocabulary.tokens[index]
    if vocabulary.types[index] == CONTROL or index in (*vocabulary.end_ids, vocabulary.bos_id):
        return True
    # A plain word or white space may well stand in a template, and marks nothing there.
    is_tag = bool(re.search(r"[^\w\s]", token)) and token in (vocabulary.chat_template or "")
    return is_tag or token in _FIM_ENDS or bool(_STRUCTURE.fullmatch(token))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
