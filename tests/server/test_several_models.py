"""One server for language, embedding and image models, and the commands that manage it."""

import json
import os
import re
import shutil
from contextlib import closing
from http.client import HTTPConnection

import pytest

import bonsai_mlx
from bonsai_mlx.hub.sources import DEMO
from bonsai_mlx.server.app import create_app
from bonsai_mlx.server.pool import Pool
from bonsai_mlx.server.settings import Settings
from scripts.load_test import load_pool
from tests.checkpoints import ROOT
from tests.cli.inline import call
from tests.embedders import write_embedder
from tests.helpers import engine_of
from tests.hub.mock import Hub
from tests.hub.stores import add_to_ollama
from tests.image import packs
from tests.serving import Server, eventually, patched

HYBRID, VISION = ROOT / "tests/toy_hybrid.gguf", ROOT / "tests/toy_vision.gguf"
CHAT, EMBED, PAINT = "/v1/chat/completions", "/v1/embeddings", "/v1/images/generations"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 8}
TREE = {"prompt": "A tree", "size": "32", "steps": 1}


def text_of(answer):
    return answer["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("models") / "embedder").mkdir()
    return write_embedder(folder)


@pytest.fixture(scope="module")
def server(embedder):
    with Server("--threads", 1, "--log-format", "json", model=[embedder, "demo", HYBRID]) as made:
        yield made


def test_a_request_s_model_chooses_and_labels_the_log_and_the_metrics(server, demo, embedder):
    assert server.offered() == ["embedder", "demo", "toy_hybrid"] and not server.loaded()
    status, answer, _ = server.ask(CHAT, HELLO | {"model": "Demo:latest"})
    assert (status, answer["model"]) == (200, "demo")
    assert text_of(answer) == demo.generate("Hello", temperature=0, max_tokens=8).text
    (vector,) = server.ask(EMBED, {"model": "embedder", "input": "oak"})[1]["data"]
    assert vector["embedding"] == bonsai_mlx.load(embedder).embed("oak")[0].tolist()

    assert server.loaded() == {"demo", "embedder"}
    made = answer["usage"]["completion_tokens"]
    assert server.by_model("bonsai_generated_tokens_total") == {"demo": made, "embedder": 0}
    assert f'model="embedder",route="{EMBED}",status="200"' in server.ask("/metrics")[1]
    lines = [json.loads(line) for line in server.log.splitlines()]
    named = {(line["message"], line["model"]) for line in lines if "model" in line}
    assert named == {("reply", "demo"), ("request", "demo"), ("request", "embedder")}


def test_a_request_can_name_no_path_or_repo(server):
    for name in ("bonsai", str(HYBRID), str(VISION), "ternary-1.7b", "owner/repo"):
        status, answer, _ = server.ask(CHAT, HELLO | {"model": name})
        assert (status, answer["error"]["code"]) == (404, "model_not_found")
        assert "'toy_hybrid'" in answer["error"]["message"]


def test_with_no_name_the_page_gets_the_first_chat_model_and_embeddings_get_none(server):
    assert server.ask("/page/model", {})[1]["name"] == "demo"
    assert server.events("/page/reply", HELLO)[-1]["ending"]
    assert server.ask(EMBED, {"input": "oak"})[0] == 404


def test_ps_shows_what_is_loaded_and_stop_unloads_it(server):
    server.ask(CHAT, HELLO | {"model": "demo", "keep_alive": "3h"})
    assert re.search(
        r"demo\S* .* CPU .* 3 hours from now", call("ps", "--port", server.port).stdout
    )
    assert call("stop", "demo", "--port", server.port).returncode == 0
    assert "demo" not in server.loaded() and "demo" not in call("ps", "--port", server.port).stdout
    assert "There is no model 'oak'" in call("stop", "oak", "--port", server.port).stderr
    assert server.ask("/models/load", {"model": "demo"})[1] == {"success": True}
    assert "demo" in server.loaded()


def test_no_get_loads_a_model(server, demo):
    server.ask("/models/unload", {"model": "demo"})
    routes = ("/props?model=demo", "/tokenizer_info?model=demo")
    props, info = (server.ask(route)[1] for route in routes)
    assert "demo" not in server.loaded()
    engine = engine_of(demo)
    assert props["default_generation_settings"]["n_ctx"] == engine.context
    assert props["chat_template"] == info["chat_template"] == engine.prompts.template.source
    server.ask("/models/load", {"model": "demo"})
    assert [server.ask(route)[1] for route in routes] == [props, info]


def test_a_bad_keep_alive_gets_a_400(server):
    status, answer, _ = server.ask(CHAT, HELLO | {"model": "demo", "keep_alive": "soon"})
    assert status == 400 and "keep_alive" in answer["error"]["message"]


def test_the_key_from_a_file_and_the_host_and_origin_checks_cover_every_route(tmp_path):
    settings = Settings("127.0.0.1", 0, 1, "text", ["demo"])
    routes = create_app(Pool(settings), settings).routes
    asked = {(m, re.sub("{.*}", "x", route.path)) for route in routes for m in route.methods}
    assert {("POST", "/api/pull"), ("DELETE", "/api/delete"), ("POST", "/infill")} <= asked
    (tmp_path / "key").write_text("sesame\n")

    with Server("--api-key-file", tmp_path / "key") as guarded:

        def statuses(**headers):
            found = {}
            for method, path in asked:
                with closing(HTTPConnection("127.0.0.1", guarded.port, timeout=60)) as connection:
                    connection.request(method, path, None, headers)
                    found[method, path] = connection.getresponse().status
            return found

        key = {"authorization": "Bearer sesame"}
        assert {path for (_, path), status in statuses().items() if status != 401} == {
            "/",
            "/health",
        }
        assert set(statuses(**key, host="other.example").values()) == {403}
        assert set(statuses(**key, origin="https://other.example").values()) == {403}
        assert 401 not in statuses(**key).values()
        assert "API key" in call("ps", "--port", guarded.port).stderr
        variables = {"BONSAI_API_KEY_FILE": str(tmp_path / "key")}
        assert "forever" in call("ps", "--port", guarded.port, variables=variables).stdout
    assert "No bonsai-mlx server answers" in call("ps", "--port", guarded.port).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["demo", HYBRID, "--mmproj", "x"], "--mmproj is for a server with one model"),
        (["demo", "--keep-alive", "soon"], "keep_alive must be"),
        (["demo", "--api-key", "k", "--api-key-file", "k"], "Give one key"),
        (["demo", "--api-key-file", os.devnull], "is empty"),
        (["demo", "--api-key-file", DEMO], "not a file of one key"),
    ],
)
def test_flags_that_cannot_work_stop_the_server_before_it_listens(flags, message):
    done = call("serve", *flags, "--port", 0)
    assert done.returncode and message in done.stderr and "Listening" not in done.stderr


@pytest.mark.slow
def test_a_lone_model_unloads_at_a_request_s_keep_alive_and_comes_back():
    with Server() as lone:
        before = text_of(lone.ask(CHAT, HELLO | {"model": "gpt-4o", "keep_alive": 0})[1])
        eventually(lambda: not lone.loaded())
        assert lone.ask("/health")[0] == 200
        assert text_of(lone.ask(CHAT, HELLO)[1]) == before
        assert lone.metric("bonsai_model_loads_total") == 2 and lone.loaded() == {"demo"}


@pytest.mark.slow
def test_an_image_model_takes_turns_with_a_language_model_and_a_damaged_one_harms_neither(tmp_path):
    (pack := tmp_path / "painter").mkdir()
    packs.write_pack(pack, 2)
    spoiled = shutil.copy(DEMO, tmp_path / "spoiled.gguf")
    with Server("--max-models", 1, model=["demo", pack, spoiled]) as both:
        assert both.ask(PAINT, TREE)[0] == 200 and both.loaded() == {"painter"}
        assert both.ask(CHAT, HELLO)[0] == 200 and both.loaded() == {"demo"}
        assert both.ask(PAINT, TREE | {"model": "demo"})[0] == 400
        assert both.ask(CHAT, HELLO | {"model": "painter"})[0] == 404
        os.truncate(spoiled, 100_000)
        status, answer, _ = both.ask(CHAT, HELLO | {"model": "spoiled"})
        assert status == 500 and "incomplete" in answer["error"]["message"]
        assert both.loaded() == {"demo"}


@pytest.mark.slow
def test_a_request_that_waits_for_a_load_ends_at_the_timeout_or_when_its_client_leaves():
    stuck = (
        "import threading, bonsai_mlx.engine.loading.startup as s\n"
        "s.start_engine = lambda *_: threading.Event().wait()"
    )
    with Server("--timeout", 2, model=["demo", HYBRID], command=patched(stuck)) as slow:
        connection = slow.send(CHAT, HELLO | {"model": "demo"})
        eventually(lambda: slow.metric("bonsai_memory_reserved_bytes"))
        connection.close()
        eventually(lambda: "status=499" in slow.log)
        assert slow.ask(CHAT, HELLO | {"model": "demo"})[0] == 504


@pytest.mark.slow
def test_all_offers_the_machine_s_models_and_pulls_and_deletes_only_short_names(tmp_path):
    add_to_ollama(tmp_path / "ollama", "registry.ollama.ai/library/tiny/1b", model=DEMO)
    (tmp_path / "mine").mkdir()
    shutil.copy(HYBRID, tmp_path / "mine")
    hub = Hub(tmp_path)
    places = {"HOME": str(tmp_path), "OLLAMA_MODELS": str(tmp_path / "ollama")}
    flags, env = ("--all", "--models-dir", tmp_path / "mine"), os.environ | hub.variables | places
    with Server(*flags, model=[], env=env) as every:

        def delete(name):
            with closing(HTTPConnection("127.0.0.1", every.port, timeout=60)) as connection:
                connection.request("DELETE", "/api/delete", json.dumps({"model": name}))
                return connection.getresponse().status

        assert every.offered() == ["toy_hybrid", "tiny:1b"]
        assert every.ask(CHAT, HELLO | {"model": "tiny:1b"})[1]["model"] == "tiny:1b"
        assert every.ask("/api/pull", {"model": "a/b", "stream": False})[0] == 404
        assert delete("tiny:1b") == 404 and not hub.requests
        assert every.ask("/api/pull", {"model": "ternary-1.7b", "stream": False})[0] == 200
        assert every.ask(CHAT, HELLO)[1]["model"] == "ternary-1.7b"
        assert delete("ternary-1.7b") == 200 and not hub.held()
        assert every.offered() == ["toy_hybrid", "tiny:1b"]
    hub.stop()


@pytest.mark.slow
def test_64_mixed_clients_get_their_solo_replies_under_a_budget_for_two_of_three_models():
    flags = ["--max-memory", 100, "--kv-memory", 40, "--threads", 1]
    seen = load_pool(["demo", HYBRID, VISION], flags, clients=64, rounds=3, tokens=8)
    assert seen["outcomes"] == {"same as solo": 192}
    assert seen["most_loaded"] == 2 and sum(seen["loads"].values()) > 3
    assert seen["most_reserved_mb"] <= 100 and seen["most_above_empty_mb"] <= 100
    assert seen["unloaded_above_empty_mb"] < 50
