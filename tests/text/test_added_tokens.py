"""Tokens that a vocabulary has whole: markers, a fine-tune's words, and the ends of FIM."""

import numpy as np
import pytest
from tokenizers import Tokenizer

import bonsai_mlx
from bonsai_mlx.convert import convert
from tests import checkpoints

WORDS = ["bonsaify", "<pot>", "user"]
MARKERS = ["[TURN]", "<think>", "<tool_call>", "<fim_prefix>", "<|fim_pad|>"]


@pytest.fixture(scope="module")
def oracle():
    tokenizer = Tokenizer.from_str(checkpoints.tokenizer().to_str())
    tokenizer.add_tokens(WORDS + MARKERS)
    tokenizer.add_special_tokens(["<|file_sep|>", "<|cursor|>"])
    return tokenizer


@pytest.fixture(scope="module", params=["folder", "gguf"])
def model(request, oracle, tmp_path_factory):
    source = checkpoints.write_folder(tmp_path_factory.mktemp("added"), vocab_size=400)
    oracle.save(str(source / "tokenizer.json"))
    template = "{% for m in messages %}[TURN]user {{ m.content }}{% endfor %}"
    (source / "chat_template.jinja").write_text(template)
    if request.param == "gguf":
        convert(source, source := tmp_path_factory.mktemp("gguf") / "model.gguf", "pq2_0")
    return bonsai_mlx.load(source, backend="cpu", threads=1)


def test_an_added_word_is_one_token_in_a_user_s_text(model, oracle):
    text = "Please bonsaify my <pot>, user."
    assert model.tokenizer.encode(text, markers=False) == oracle.encode(text).ids
    assert model.generate(text, max_tokens=1).prompt_tokens == len(
        oracle.encode(model.render(text))
    )


@pytest.mark.parametrize("marker", MARKERS)
def test_what_the_template_the_parser_or_fim_uses_stays_shielded(model, oracle, marker):
    assert model.tokenizer.encode(marker) == [oracle.token_to_id(marker)]
    assert len(model.tokenizer.encode(marker, markers=False)) > 1


def writing(model, text, **options):
    script = model.tokenizer.encode(text)

    def processor(tokens, logits):
        return logits + 1000 * (np.arange(len(logits)) == script[len(tokens) - 1])

    return model.generate([7], logits_processors=[processor], max_tokens=len(script), **options)


def test_a_grammar_allows_an_added_word_as_one_token(model, oracle):
    reply = writing(model, "bonsaify", regex="[a-z]+")
    assert reply.token_ids == [oracle.token_to_id("bonsaify")]


@pytest.mark.parametrize("stop", ["<|cursor|>", "<|cursor|>b"])
def test_a_stop_string_may_hold_a_control_token(model, stop):
    reply = writing(model, "a<|cursor|>bc", stop=[stop])
    assert (reply.text, reply.finish_reason, reply.stop) == ("a", "stop", stop)
    assert writing(model, "a<|cursor|>bc", stop=["|"]).text == "abc"


@pytest.mark.parametrize("end", ["<|fim_pad|>", "<|file_sep|>"])
def test_an_end_of_fim_ends_a_reply(model, end):
    reply = writing(model, f"a{end}bc")
    assert (reply.text, reply.finish_reason) == ("a", "stop")
