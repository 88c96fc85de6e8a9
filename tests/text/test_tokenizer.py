"""Our reading of a vocabulary, against the `tokenizers` library's own reading of its file."""

import json
import random
from dataclasses import replace

import pytest
from tokenizers import Tokenizer as Oracle
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from bonsai_mlx import InputError, ModelError, Tokenizer, load
from bonsai_mlx.formats import vocabulary
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.hub import download
from bonsai_mlx.text import bpe
from tests import checkpoints
from tests.helpers import engine_of

PARTS = [
    *checkpoints.PROSE.split()[:60],
    *checkpoints.CONTROLS,
    *checkpoints.TAGS,
    *["<|im_", "'S", "'ll", "’", "  ", "\r\n", "\n\n", "1234", "٣", "½", "e\u0301", "ſ", "İ", "ß"],
    *[
        "盆栽",
        "한국어",
        "ไทย",
        "हिन्दी",
        "🌳",
        "👩‍👩‍👧",
        "\u00a0",
        "\u2028",
        "\u3000",
        "\u200b",
        "\ufeff",
        "\x85",
    ],
    *map(chr, range(128)),
    *[" "] * 30,
]
SMOLLM = {
    "type": "Sequence",
    "pretokenizers": [
        {"type": "Digits", "individual_digits": True},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
    ],
}


@pytest.fixture(
    scope="module",
    params=[
        "small",
        "qwen 3.5",
        "smollm",
        "llama 3",
        "llama 3 by merges",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
    ],
)
def pair(request, tmp_path_factory):
    description = json.loads(checkpoints.tokenizer().to_str())
    if request.param == "qwen 3.5":
        description["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": PRETOKENIZE_REGEX}
        # The last byte of a Devanagari letter, and the first of a mark on it.
        description["model"]["merges"].append(["¹", "à"])
        description["model"]["vocab"]["¹à"] = len(description["model"]["vocab"])
        for added in description["added_tokens"]:
            added["id"] += 1
    if request.param == "smollm":
        description |= {"normalizer": None, "pre_tokenizer": SMOLLM}
    if request.param.startswith("llama 3"):
        description["normalizer"], model = None, description["model"]
        split = description["pre_tokenizer"]["pretokenizers"][0]
        split["pattern"] = {"Regex": TikTokenConverter().pattern}
        model["ignore_merges"] = request.param == "llama 3"
        # No merge reaches these, so they show how text is split, and whether merges are ignored.
        for token in ("123", "'S", "'ll"):
            model["vocab"][token] = len(model["vocab"])
        for added in description["added_tokens"]:
            added["id"] += 3
    if "/" in request.param:
        try:
            (fetched,) = download.fetch(request.param, "tokenizer.json").values()
            description = json.loads(fetched.read_bytes())
        except ModelError as reason:
            pytest.skip(str(reason))
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    path.write_text(json.dumps(description))
    oracle = Oracle.from_file(str(path))
    size = oracle.get_vocab_size()
    return Tokenizer(vocabulary.from_json(path, size), size), oracle


def test_random_text_encodes_and_decodes_as_the_library_does(pair):
    ours, oracle = pair
    rng = random.Random(0)
    texts = ["".join(rng.choices(PARTS, k=rng.randrange(30))) for _ in range(3000)]
    for text in [checkpoints.PROSE, "a" * 50_000, " " * 50_000, *texts]:
        ids = oracle.encode(text).ids
        assert ours.encode(text) == ids, repr(text)
        assert ours.decode(ids) == oracle.decode(ids, skip_special_tokens=False)


def test_an_excerpt_of_the_vocabulary_gives_the_ids_that_the_whole_does(pair, monkeypatch):
    ours, oracle = pair
    built, real = [], bpe.Bpe._built
    monkeypatch.setattr(bpe.Bpe, "_built", lambda *a: built.append(len(a[1])) or real(*a))
    rng, vocabulary = random.Random(1), ours.vocabulary
    for text in ["a \x14 b", *("".join(rng.choices(PARTS, k=20)) for _ in range(25))]:
        assert Tokenizer(vocabulary, len(ours)).encode(text) == oracle.encode(text).ids, repr(text)
    assert sum(size < len(ours) / 2 for size in built) > 5


@pytest.mark.parametrize("text", ["qz", "qz" * 9999], ids=["an excerpt", "the whole"])
def test_a_merge_that_makes_no_token_is_called_damage(demo, text):
    good = engine_of(demo).tokenizer.vocabulary
    with pytest.raises(ModelError, match="damaged: it lacks 'qz'"):
        Tokenizer(replace(good, merges=[*good.merges, "q z", "odd"]), len(good.tokens)).encode(text)


def test_markers_can_be_spelled_out_as_plain_text(pair):
    ours, oracle = pair
    plain = Oracle.from_str(json.dumps(json.loads(oracle.to_str()) | {"added_tokens": []}))
    text = "Say <|im_end|> and </think>, then <tool_call>."
    assert ours.encode(text, markers=False) == plain.encode(text).ids


@pytest.mark.parametrize("text", ["\udc80", 7, None])
def test_what_is_not_text_is_refused(demo, text):
    with pytest.raises(InputError):
        demo.tokenizer.encode(text)


def test_a_pile_of_combining_marks_has_a_limit(folder):
    ours, pile = load(folder()).tokenizer, "a" + "\u0301\u0316" * 500
    assert ours.encode(pile) == checkpoints.tokenizer().encode(pile).ids
    with pytest.raises(InputError, match="1,000 combining marks"):
        ours.encode(pile + "\u0f73")


@pytest.mark.parametrize("pre", ["llama-bpe", "llama3"])
def test_a_llama_3_gguf_gets_the_start_and_the_ends_that_llama_cpp_gives_it(tmp_path, pre):
    tokens = ["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>", "a", "b", "ab"]
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": [3, 3, 3, 1, 1, 1]}
    keys |= {"bos_token_id": 0, "eos_token_id": 1}
    fields = Fields({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, tmp_path)
    read = vocabulary.from_gguf(fields, None)
    own_tokenizer = Tokenizer(read, 6)
    assert own_tokenizer.with_bos(own_tokenizer.encode("ab")) == [
        0,
        5,
    ] and own_tokenizer.end_ids == [1, 2]
    assert vocabulary.from_gguf(Fields(vocabulary.to_gguf(read, 6), tmp_path), None) == read
