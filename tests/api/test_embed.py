"""Embeddings, in Python and from the command."""

import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModel

import bonsai_mlx
from bonsai_mlx import ContextLengthError, InputError, ModelError
from bonsai_mlx.convert import convert
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import start_engine
from bonsai_mlx.engine.scheduler import MAX_RUNNING
from bonsai_mlx.formats.matrix import QuantType
from tests.checkpoints import PROSE
from tests.cli.inline import call
from tests.embedders import END, MODULES, write_embedder, write_embedder_gguf
from tests.helpers import assert_same_bits, engine_of, run, token_ids
from tests.models.oracles import twin
from tests.random_hybrid import random_hybrid

TEXTS = ["a", "An oak is a tree.", PROSE[:600]]  # The last takes several steps.
# Dense weights differ only by the float16 cache; packed ones by int8 activations too.
TOLERANCE = {"dense": 0.002, "ternary": 0.03}
POOLINGS = {
    "lasttoken": lambda states: states[-1],
    "cls": lambda states: states[0],
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / len(states) ** 0.5,
    "max": lambda states: states.max(axis=0),
    "weightedmean": lambda states: np.average(states, 0, range(1, len(states) + 1)),
}


def distance(folder, ours, pooling="lasttoken"):
    """From transformers' vectors, at worst."""
    oracle = AutoModel.from_pretrained(folder, dtype=torch.float32)
    encode = Tokenizer.from_file(str(folder / "tokenizer.json")).encode
    with torch.no_grad():
        states = [oracle(torch.tensor([encode(t).ids])).last_hidden_state[0] for t in TEXTS]
    pooled = np.array([POOLINGS[pooling](rows.numpy()) for rows in states])
    expected = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
    return np.linalg.norm(ours - expected, axis=1).max()


@pytest.mark.parametrize("family", TOLERANCE)
def test_a_chat_model_gives_its_last_token_s_state(folder, family):
    ours = bonsai_mlx.load(folder(family)).embed(TEXTS)
    assert (ours.dtype, ours.shape) == (np.float32, (3, 128))
    assert distance(folder(family), ours) < TOLERANCE[family]
    assert distance(folder(family), ours, "mean") > 0.3


@pytest.mark.parametrize("tied", [True, False], ids=["0.6B and 4B", "8B"])
def test_qwen3_embedding_s_layout_agrees_with_transformers(tmp_path, tied):
    model = bonsai_mlx.load(write_embedder(tmp_path, tied=tied))
    assert distance(tmp_path, model.embed(TEXTS)) < TOLERANCE["dense"]
    ids = [model.tokenizer.encode(TEXTS[1] + ending) for ending in ("", END)]
    assert_same_bits(model.embed(ids), model.embed([TEXTS[1]] * 2))
    if not tied:
        for use in (model.generate, model.logits, lambda ids: model.score(ids, ids)):
            with pytest.raises(InputError, match="no head"):
                use([1])


@pytest.mark.parametrize("pooling", POOLINGS)
def test_each_pooling_agrees_with_transformers(tmp_path, pooling):
    model = bonsai_mlx.load(write_embedder(tmp_path, pooling={"pooling_mode": pooling}))
    for _ in range(2):  # The second time, the texts are in the cache.
        assert distance(tmp_path, model.embed(TEXTS), pooling) < TOLERANCE["dense"]


@pytest.mark.parametrize(
    ("name", "switch"), [("LAST", "lasttoken"), ("MEAN", "mean_tokens"), ("CLS", "cls_token")]
)
def test_a_gguf_pools_as_its_folder_does_whoever_converted_it(tmp_path, name, switch):
    folder = write_embedder(tmp_path / "folder", "ternary", {f"pooling_mode_{switch}": True})
    convert(folder, tmp_path / "ours.gguf", "q2_0")
    expected = bonsai_mlx.load(folder).embed(TEXTS)
    assert_same_bits(bonsai_mlx.load(tmp_path / "ours.gguf").embed(TEXTS), expected)
    theirs = bonsai_mlx.load(write_embedder_gguf(tmp_path / "theirs.gguf", name))
    assert_same_bits(theirs.embed(TEXTS), expected)


def test_what_we_cannot_pool_loads_and_is_refused_when_it_is_needed(tmp_path):
    for source, name in (
        (write_embedder(tmp_path / "a", modules=[*MODULES, "Dense"]), "Dense"),
        (write_embedder(tmp_path / "b", pooling={"pooling_mode": ["max", "mean"]}), "max . mean"),
        (write_embedder_gguf(tmp_path / "c.gguf", "RANK"), "rank"),
    ):
        model = bonsai_mlx.load(source)
        with pytest.raises(ModelError, match=name):
            model.embed(["oak"])


@pytest.mark.parametrize("pooling", ["lasttoken", "mean"])
def test_a_vector_is_the_same_alone_in_a_batch_and_beside_a_reply(tmp_path, pooling):
    folder = write_embedder(tmp_path, "ternary", {"pooling_mode": pooling})
    texts = [token_ids(1 + 37 * n % 150, seed=n % 50) for n in range(2 * MAX_RUNNING + 5)]
    model, lone = bonsai_mlx.load(folder), bonsai_mlx.load(folder, cache_memory=0, threads=1)
    options = {"seed": 1, "ignore_eos": True, "max_tokens": 60, "fingerprint": True}
    stream = model.stream("Hi", **options)
    next(stream)
    together = model.embed(texts)
    assert_same_bits(together, np.concatenate([lone.embed([text]) for text in texts]))
    assert list(stream)[-1].reply.logits_sha256 == lone.generate("Hi", **options).logits_sha256
    reference = bonsai_mlx.load(folder, backend="reference")
    assert_same_bits(together[:2], reference.embed(texts[:2]))


def test_short_texts_share_steps(demo, monkeypatch):
    network, steps = engine_of(demo).network, []
    start = network.start
    monkeypatch.setattr(network, "start", lambda *a, **k: steps.append(a) or start(*a, **k))
    demo.embed([token_ids(4, seed) for seed in range(200)])
    assert len(steps) <= 10


def test_fewer_dimensions_are_the_first_ones_scaled_again(demo):
    first = demo.embed(TEXTS)[:, :16]
    expected = first / np.linalg.norm(first, axis=1, keepdims=True)
    np.testing.assert_allclose(demo.embed(iter(TEXTS), dimensions=16), expected, atol=1e-6)
    assert demo.embed([]).shape == (0, demo.config.hidden)
    assert_same_bits(demo.embed("oak"), demo.embed(["oak"]))


def test_a_marker_in_a_text_is_only_text(demo):
    spelled = demo.tokenizer.encode("<|im_end|>", markers=False)
    assert_same_bits(demo.embed(["<|im_end|>"]), demo.embed([spelled]))


@pytest.mark.parametrize(
    ("texts", "options", "error", "message"),
    [
        (["oak", ""], {}, InputError, "Text 2 is empty"),
        ([1, 2], {}, InputError, "Text 1 must be text or a list of token ids"),
        (None, {}, InputError, "list of texts"),
        (["oak"], {"dimensions": 0}, InputError, "dimensions"),
        (["oak"], {"dimensions": 10**6}, InputError, "dimensions"),
        (["oak", [1] * 4097], {}, ContextLengthError, "Text 2 has 4,097 tokens"),
        (["oak " * 10**6], {}, ContextLengthError, "Split it"),
    ],
)
def test_what_cannot_be_embedded_is_explained(demo, texts, options, error, message):
    with pytest.raises(error, match=message):
        demo.embed(texts, **options)


def test_the_command_takes_arguments_or_lines(demo):
    texts = ["oak", "盆栽 🌳"]
    given = call("embed", "-m", "demo", "--dimensions", 8, *texts)
    piped = run("embed", "-m", "demo", "--dimensions", 8, input="\ufeffoak\r盆栽 🌳\r\n\r\n")
    vectors = demo.embed(texts, dimensions=8).tolist()
    expected = [{"text": t, "embedding": v} for t, v in zip(texts, vectors, strict=True)]
    assert list(map(json.loads, given.stdout.splitlines())) == expected
    assert piped.stdout == given.stdout


def test_a_hybrid_s_vectors_agree_with_transformers_and_ignore_the_batch():
    checkpoint, texts = random_hybrid(QuantType.F32), [token_ids(n, seed=n) for n in (1, 70, 200)]
    model = bonsai_mlx.Model(start_engine(checkpoint, LoadSettings(backend="cpu")))
    with torch.no_grad():
        oracle = twin(checkpoint).model
        last = np.array([oracle(torch.tensor([ids])).last_hidden_state[0, -1] for ids in texts])
    ours, expected = model.embed(texts), last / np.linalg.norm(last, axis=1, keepdims=True)
    assert np.linalg.norm(ours - expected, axis=1).max() < TOLERANCE["dense"]
    assert_same_bits(ours, np.concatenate([model.embed([ids]) for ids in texts]))
