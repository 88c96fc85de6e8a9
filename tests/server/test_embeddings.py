"""/v1/embeddings."""

import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse

from bonsai_mlx.hub.sources import DEMO
from tests.helpers import assert_same_bits, token_ids
from tests.serving import Server, eventually

ROUTE, TEXTS = "/v1/embeddings", ["oak", "An elm is a tree."]


@pytest.fixture(scope="module")
def server():
    with Server("--backend", "cpu", "--allow-token-ids") as running:
        yield running


@pytest.fixture(scope="module")
def embed(server):
    client = openai.OpenAI(base_url=server.url, api_key="unused", max_retries=0)

    def ask(texts, model="bonsai", **fields):
        data = client.embeddings.create(input=texts, model=model, **fields).data
        assert [item.index for item in data] == list(range(len(data)))
        return np.array([item.embedding for item in data], np.float32)

    return ask


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_every_form_of_input_gives_python_s_vectors(embed, demo, fields):
    expected, ids = demo.embed(TEXTS), [demo.tokenizer.encode(text) for text in TEXTS]
    for many in (TEXTS, ids):
        assert_same_bits(embed(many, **fields), expected)
        assert_same_bits(embed(many[0], **fields), expected[:1])
    assert_same_bits(embed(TEXTS, dimensions=5, **fields), demo.embed(TEXTS, dimensions=5))


def test_the_answer_has_openai_s_shape_and_counts_the_tokens(server, demo):
    answer = CreateEmbeddingResponse.model_validate(server.ask(ROUTE, {"input": TEXTS})[1])
    assert answer.usage.prompt_tokens == sum(len(demo.tokenizer.encode(text)) for text in TEXTS)


@pytest.mark.parametrize("route", [ROUTE, "/embeddings"])
@pytest.mark.parametrize("name", ["nomic-embed-text", "text-embedding-3-small", "demo-2"])
def test_another_model_s_name_gets_a_404_that_names_ours(server, route, name):
    status, answer, _ = server.ask(route, {"input": "oak", "model": name})
    assert (status, answer["error"]["code"]) == (404, "model_not_found")
    assert name in answer["error"]["message"] and "'demo'" in answer["error"]["message"]


@pytest.mark.slow
def test_a_model_has_its_own_names_and_by_default_takes_no_token_ids(tmp_path):
    (path := tmp_path / "Oak.gguf").symlink_to(DEMO)
    with Server(model=path) as running:
        listed = running.ask("/v1/models")[1]["data"][0]["id"]
        for name in (listed, listed.upper(), str(path), "bonsai", "", None):
            assert running.ask(ROUTE, {"input": "oak", "model": name})[0] == 200
        for ids in ([64, 65], [[64, 65]], ["oak", [64]]):
            status, answer, _ = running.ask(ROUTE, {"input": ids, "model": "bonsai"})
            assert status == 400 and "--allow-token-ids" in answer["error"]["message"]
            assert "check_embedding_ctx_length=False" in answer["error"]["message"]
            # The name picks the model, so it is checked first.
            assert running.ask(ROUTE, {"input": ids, "model": "text-embedding-ada-002"})[0] == 404


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"input": []},
        {"input": ["oak", ""]},
        {"input": ["oak"] * 2049},
        {"input": [[1] * 5000]},
        {"input": [10**6]},
        {"input": "oak", "dimensions": 0},
        {"input": "oak", "encoding_format": "int8"},
    ],
)
def test_a_wrong_request_gets_400(server, fields):
    assert server.ask(ROUTE, fields)[0] == 400


def test_a_large_job_lets_a_reply_through_and_ends_when_its_client_leaves(server):
    job = server.send(ROUTE, {"input": [token_ids(600, seed) for seed in range(800)]})
    eventually(lambda: server.metric("bonsai_active_requests"))
    assert server.ask("/v1/completions", {"prompt": "Hi", "max_tokens": 1})[0] == 200
    assert 0 < server.metric("bonsai_active_requests") < 40
    job.close()
    eventually(lambda: "route=/v1/embeddings status=499" in server.log)
    assert not server.metric("bonsai_active_requests")
