"""A tokenizer's data, and how tokenizer.json and GGUF keys store it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.base.files import read_text
from bonsai_mlx.formats.fields import Fields

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
END_MARKERS = ("<|im_end|>", "<|endoftext|>")

_END_KEYS = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]


class PreTokenizer(NamedTuple):
    """The rules that split text, by each pattern in turn, before its bytes are merged."""

    patterns: tuple[str, ...]
    nfc: bool = False
    ignore_merges: bool = False  # Whether a word that is a token skips the merges.
    ends: tuple[str, ...] = ()  # Markers that end a reply, though a file may not say so.


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_DIGIT = r"\p{N}"
_LLAMA3 = _QWEN2.replace(f"|{_DIGIT}|", f"|{_DIGIT}{{1,3}}|")
_LLAMA3_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
PRE_TOKENIZERS = {
    "qwen2": PreTokenizer((_QWEN2,), nfc=True),
    "qwen35": PreTokenizer((_QWEN35,), nfc=True),
    "smollm": PreTokenizer((_DIGIT, _GPT2)),
    "gpt-2": PreTokenizer((_GPT2,)),
    "llama-bpe": PreTokenizer((_LLAMA3,), ignore_merges=True, ends=_LLAMA3_ENDS),
    "smaug-bpe": PreTokenizer((_LLAMA3,), ends=_LLAMA3_ENDS),
}
_ALIASES = dict.fromkeys(("llama3", "llama-v3"), "llama-bpe")


@dataclass(frozen=True, repr=False)
class Vocabulary:
    """A byte-level BPE vocabulary. A token's index is its id, and a merge's index its rank."""

    tokens: list[str]
    types: list[int]
    merges: list[str]  # "left right"
    pre_tokenizer: str
    end_ids: list[int]
    bos_id: int | None
    add_bos: bool
    chat_template: str | None
    add_eos: bool = False  # Whether a text to be embedded closes with the first of `end_ids`.


def from_gguf(fields: Fields, usual_pre_tokenizer: str | None) -> Vocabulary:
    model = fields.get("tokenizer.ggml.model", str)
    pre = fields.get("tokenizer.ggml.pre", str, usual_pre_tokenizer or "no pre-tokenizer")
    pre = _ALIASES.get(pre, pre)
    if model != "gpt2" or pre not in PRE_TOKENIZERS:
        raise _unsupported(fields.source, f"{model}/{pre}")
    tokens = fields.items("tokenizer.ggml.tokens", str)
    ends = (fields.find(key, int) for key in _END_KEYS)
    vocabulary = Vocabulary(
        tokens=tokens,
        types=fields.items("tokenizer.ggml.token_type", int),
        merges=fields.items("tokenizer.ggml.merges", str, []),
        pre_tokenizer=pre,
        end_ids=[end for end in ends if end is not None],
        bos_id=fields.find("tokenizer.ggml.bos_token_id", int),
        # Early Llama 3 files leave this out, and llama.cpp then adds it.
        add_bos=fields.get("tokenizer.ggml.add_bos_token", bool, pre == "llama-bpe"),
        chat_template=fields.find("tokenizer.chat_template", str),
        add_eos=fields.get("tokenizer.ggml.add_eos_token", bool, False),
    )
    return _finished(vocabulary, fields.source)


def to_gguf(vocabulary: Vocabulary, size: int) -> dict[str, object]:
    """Return the GGUF keys, with filler tokens up to the embedding's `size`, as llama.cpp needs."""
    spare = range(len(vocabulary.tokens), size)
    keys = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": vocabulary.pre_tokenizer,
        "tokenizer.ggml.tokens": vocabulary.tokens + [_filler(index) for index in spare],
        "tokenizer.ggml.token_type": vocabulary.types + [UNUSED] * len(spare),
        "tokenizer.ggml.merges": vocabulary.merges,
        "tokenizer.ggml.bos_token_id": vocabulary.bos_id,
        "tokenizer.ggml.add_bos_token": vocabulary.add_bos,
        "tokenizer.ggml.add_eos_token": vocabulary.add_eos or None,
        "tokenizer.chat_template": vocabulary.chat_template,
    }
    # Where a file names no end, llama.cpp ends replies at token 11, which is Qwen's comma.
    ends = vocabulary.end_ids or [
        vocabulary.tokens.index(marker) for marker in END_MARKERS if marker in vocabulary.tokens
    ]
    keys.update(zip(_END_KEYS, ends, strict=False))
    return {key: value for key, value in keys.items() if value is not None}


def from_json(path: Path, size: int) -> Vocabulary:
    """Read a tokenizer.json and the files beside it, for an embedding of `size` rows."""
    fields = Fields.read(path)
    settings = Fields.read(path.with_name("tokenizer_config.json"), optional=True)
    model = fields.section("model")
    if not model.values:
        raise ModelError(f"{path} is not a tokenizer.json: it has no model.")
    added = [Fields(token, path) for token in fields.get("added_tokens", list, [])]
    pre_tokenizer = _pre_tokenizer(fields)

    ids = model.get("vocab", dict) | {t.get("content", str): t.get("id", int) for t in added}
    if not all(type(index) is int and 0 <= index < size for index in ids.values()):
        raise ModelError(f"{path} has token ids outside the model's {size:,}: is it this model's?")
    by_id = {index: token for token, index in ids.items()}
    count = max(by_id, default=-1) + 1
    types = [NORMAL if index in by_id else UNUSED for index in range(count)]
    for token in added:
        control = token.find("special", bool) or token.get("content", str).startswith("<|")
        types[ids[token.get("content", str)]] = CONTROL if control else USER_DEFINED

    leading, trailing = (_added_token(fields.section("post_processor"), end) for end in (0, -1))
    ends = [ids.get(trailing), ids.get(_token_text(settings, "eos_token"))]
    for name in ("generation_config.json", "config.json"):
        ends += Fields.read(path.with_name(name), optional=True).token_ids("eos_token_id", count)
    vocabulary = Vocabulary(
        tokens=[by_id.get(index) or _filler(index) for index in range(count)],
        types=types,
        merges=[_merge(pair) for pair in model.get("merges", list)],
        pre_tokenizer=pre_tokenizer,
        end_ids=list(dict.fromkeys(end for end in ends if end is not None)),
        bos_id=ids.get(leading or _token_text(settings, "bos_token")),
        add_bos=bool(leading) or settings.get("add_bos_token", bool, False),
        chat_template=_chat_template(settings),
        add_eos=bool(trailing) or settings.get("add_eos_token", bool, False),
    )
    return _finished(vocabulary, path)


def _filler(index: int) -> str:
    return f"[PAD{index}]"


def _merge(pair: Any) -> str:
    return f"{pair[0]} {pair[1]}" if type(pair) is list and len(pair) == 2 else str(pair)


def _token_text(settings: Fields, key: str) -> str | None:
    if isinstance(settings.values.get(key), dict):
        return settings.section(key).find("content", str)
    return settings.find(key, str)


def _added_token(post_processor: Fields, end: int) -> str | None:
    """The token put at the start (0) or end (-1) of every text, as transformers 5 saves it."""
    for step in post_processor.get("processors", list, [post_processor.values]):
        match step:
            case {"type": "TemplateProcessing", "single": [_, _, *_] as parts}:
                match parts[end]:
                    case {"SpecialToken": {"id": token}}:
                        return str(token)
    return None


def _chat_template(settings: Fields) -> str | None:
    path = settings.source.with_name("chat_template.jinja")
    if path.exists():
        return read_text(path, ModelError)
    if isinstance(settings.values.get("chat_template"), list):
        named = (Fields(item, settings.source) for item in settings.values["chat_template"])
        defaults = (t.get("template", str) for t in named if t.find("name", str) == "default")
        return next(defaults, None)
    return settings.find("chat_template", str)


def _pre_tokenizer(fields: Fields) -> str:
    """Recognize a tokenizer.json's splitting rules as one of the sets that GGUF has a name for."""
    pre = fields.section("pre_tokenizer")
    steps = [Fields(step, fields.source) for step in pre.get("pretokenizers", list, [pre.values])]
    patterns: list[object] = []
    for step in steps:
        match step.values:
            case {"type": "Split", "pattern": {"Regex": pattern}}:
                patterns.append(pattern)
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(_DIGIT)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                if step.get("use_regex", bool, True):
                    patterns.append(_GPT2)
            case _:
                patterns.append(None)
    model = fields.section("model").get("type", str, "BPE")
    normalizer = fields.section("normalizer")
    for step in normalizer.get("normalizers", list, [normalizer.values]):
        if step not in ({}, {"type": "NFC"}):
            raise _unsupported(fields.source, f"{model} with a normalizer other than NFC")
    names = [name for name, known in PRE_TOKENIZERS.items() if known.patterns == tuple(patterns)]
    if model != "BPE" or not names:
        raise _unsupported(fields.source, f"{model} with other splitting rules")
    ignores = fields.section("model").get("ignore_merges", bool, False)
    return next((name for name in names if PRE_TOKENIZERS[name].ignore_merges == ignores), names[0])


def _unsupported(source: Path, found: str) -> ModelError:
    return ModelError(
        f"{source} has a tokenizer ({found}) that is not supported. "
        f"bonsai-mlx reads byte-level BPE as in {', '.join(PRE_TOKENIZERS)}."
    )


def _finished(vocabulary: Vocabulary, source: Path) -> Vocabulary:
    """Check a vocabulary, and add the end tokens of its family, which a file may not list."""
    count = len(vocabulary.tokens)
    if len(vocabulary.types) != count or not all(0 <= code < 8 for code in set(vocabulary.types)):
        raise ModelError(f"{source} is damaged: its token types do not match its {count:,} tokens.")
    for index in (*vocabulary.end_ids, vocabulary.bos_id or 0):
        if not 0 <= index < count:
            raise ModelError(f"{source} is damaged: it names token {index:,} of {count:,}.")
    tokens, markers = vocabulary.tokens, PRE_TOKENIZERS[vocabulary.pre_tokenizer].ends
    usual = [tokens.index(marker) for marker in markers if marker in tokens]
    more = [end for end in usual if end not in vocabulary.end_ids]
    return replace(vocabulary, end_ids=vocabulary.end_ids + more)
