"""Our BPE against the `tokenizers` library."""

import gzip
import json
import random

import pytest
from tokenizers import Tokenizer as Oracle

from bonsai_mlx import InputError, Tokenizer
from bonsai_mlx.formats import vocabulary
from bonsai_mlx.text.tokenizer import Codec
from tests import checkpoints
from tests.helpers import SHARED, needs_shared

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
    scope="module", params=["small", "smollm", pytest.param("qwen3", marks=needs_shared)]
)
def pair(request, tmp_path_factory):
    description = json.loads(checkpoints.tokenizer().to_str())
    if request.param == "smollm":
        description |= {"normalizer": None, "pre_tokenizer": SMOLLM}
    if request.param == "qwen3":
        description = json.loads(
            gzip.decompress((SHARED / "data/qwen3-tokenizer.json.gz").read_bytes())
        )
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    path.write_text(json.dumps(description))
    oracle = Oracle.from_file(str(path))
    size = oracle.get_vocab_size()
    return Tokenizer(Codec(vocabulary.from_json(path, size), size)), oracle


def test_random_text_encodes_and_decodes_as_the_library_does(pair):
    ours, oracle = pair
    rng = random.Random(0)
    texts = ["".join(rng.choices(PARTS, k=rng.randrange(30))) for _ in range(3000)]
    for text in [checkpoints.PROSE, "a" * 50_000, " " * 50_000, *texts]:
        ids = oracle.encode(text).ids
        assert ours.encode(text) == ids, repr(text)
        assert ours.decode(ids) == oracle.decode(ids, skip_special_tokens=False)


def test_markers_can_be_spelled_out_as_plain_text(pair):
    ours, oracle = pair
    plain = Oracle.from_str(json.dumps(json.loads(oracle.to_str()) | {"added_tokens": []}))
    text = "Say <|im_end|> and </think>, then <tool_call>."
    assert ours.encode(text, markers=False) == plain.encode(text).ids


@pytest.mark.parametrize("text", ["\udc80", 7, None])
def test_what_is_not_text_is_refused(demo, text):
    with pytest.raises(InputError):
        demo.tokenizer.encode(text)
