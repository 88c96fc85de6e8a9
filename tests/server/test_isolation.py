"""What one request may not do to the server or to others, and what it may not learn."""

import base64
import io
import json
import os
import select
import shutil
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
from PIL import Image
from starlette.exceptions import HTTPException

from bonsai_mlx.base.errors import BackendError, InputError, ModelError
from bonsai_mlx.engine.vision.reader import ImageReader
from bonsai_mlx.formats.images import ImageFile
from bonsai_mlx.hub.sources import DEMO
from bonsai_mlx.server.errors import explain
from bonsai_mlx.server.faults import UnknownModelError, public_message
from bonsai_mlx.server.guards.bodies import BodyLimit
from bonsai_mlx.server.offers import Offer
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.shares import Planner
from tests.checkpoints import ROOT
from tests.hub.mock import Hub
from tests.serving import Server, eventually, patched

VISION, TOWER = ROOT / "tests/toy_vision.gguf", ROOT / "tests/toy_vision-mmproj-Q8_0.gguf"
CHAT, SHORT_NAME, MAX_REQUESTS = "/v1/chat/completions", "ternary-1.7b", 4
# One shared thread, 4 MB for bodies, and towers that do not open while the file `stall` exists.
CRAMPED = """
import os, time
import bonsai_mlx.server.threads as threads; threads._REQUEST_THREADS = 1
import bonsai_mlx.server.guards.bodies as bodies
bodies.BodyLimit.__init__.__defaults__ = (4_000_000,)
import bonsai_mlx.engine.loading.startup as startup
def open_vision(*given, real=startup.open_vision):
    while os.path.exists(os.path.expanduser("~/stall")):
        time.sleep(0.01)
    return real(*given)
startup.open_vision = open_vision
"""


def png():
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def chat(model, *, image=False):
    images = [base64.b64encode(png()).decode()] if image else []
    message = {"role": "user", "content": "Hi", "images": images}
    return {"model": model, "messages": [message], "max_tokens": 1}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def hub(home):
    yield (hub := Hub(home))
    hub.stop()


@pytest.fixture(scope="module")
def server(home, hub):
    copies = {"unpaired": VISION, "gone": DEMO, "spoiled": DEMO}
    models = [shutil.copy(source, home / f"{name}.gguf") for name, source in copies.items()]
    shutil.copy(TOWER, home / "secret-project-mmproj.gguf")
    env = os.environ | hub.variables | {"HOME": str(home), "OLLAMA_MODELS": str(home / "ollama")}
    flags = ("--all", "--threads", 1, "--max-requests", MAX_REQUESTS)
    models += [SHORT_NAME, VISION, "demo"]
    with Server(*flags, model=models, env=env, command=patched(CRAMPED)) as running:
        yield running


def test_only_a_pull_brings_back_a_deleted_model(server, hub):
    def delete():
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
            connection.request("DELETE", "/api/delete", json.dumps({"model": SHORT_NAME}))
            assert connection.getresponse().status == 200

    def remove_from_outside():
        for folder in hub.cache.glob("models--*"):
            shutil.rmtree(folder)

    for remove in (delete, remove_from_outside):
        remove()
        hub.requests = 0
        for route in (CHAT, "/api/show"):
            assert server.ask(route, chat(SHORT_NAME))[0] == 404
        assert SHORT_NAME not in str(server.ask("/api/tags")[1]) and not hub.requests
        assert server.ask("/api/pull", {"model": SHORT_NAME, "stream": False})[0] == 200
        assert server.ask(CHAT, chat(SHORT_NAME))[0] == 200


def test_a_load_opens_the_offer_s_files_and_never_its_name(tmp_path):
    planner = Planner(Settings("127.0.0.1", 0, 1, "text", ["demo"]))
    plan = planner.plan(Offer("demo", "demo", tmp_path / "deleted.gguf", 0, 0, False))
    with pytest.raises(UnknownModelError):
        plan.load()


def test_text_does_not_wait_for_images_which_count_as_requests_on_every_route(server, home):
    for model in ("toy_vision", "demo"):
        server.ask("/models/load", {"model": model})
    (home / "stall").touch()
    image = {
        "type": "image",
        "source": {"type": "base64", "data": base64.b64encode(png()).decode()},
    }
    counted = {"model": "toy_vision", "messages": [{"role": "user", "content": [image]}]}
    with ExitStack() as connections:

        def send(route, body):
            return connections.enter_context(closing(server.send(route, body)))

        waiting = [
            send(route, chat("toy_vision", image=True)) for route in (CHAT, "/apply-template")
        ]
        waiting.append(send("/v1/messages/count_tokens", counted))
        for model in ("toy_vision", "demo"):
            assert server.ask(CHAT, chat(model))[0] == 200
        waiting += [send("/v1/messages/count_tokens", counted) for _ in range(2)]
        select.select([each.sock for each in waiting], [], [], 60)  # Until one has been refused.
        (home / "stall").unlink()
        statuses = sorted(each.getresponse().status for each in waiting)
    assert statuses == [200] * MAX_REQUESTS + [429]


def test_the_log_gets_the_paths_and_a_client_gets_the_model_s_name(server, home):
    (home / "gone.gguf").unlink()
    os.truncate(home / "spoiled.gguf", 100_000)
    for route, body, status, words in [
        (CHAT, chat("gone"), 404, "no model 'gone'"),
        (CHAT, chat("spoiled"), 500, "incomplete"),
        ("/api/show", {"model": "spoiled"}, 500, "incomplete"),
        (CHAT, chat("unpaired", image=True), 400, "vision tower"),
    ]:
        given, answer, _ = server.ask(route, body)
        assert given == status and words in str(answer) and body["model"] in str(answer)
        assert home.name not in str(answer) and ".gguf" not in str(answer)
    assert "secret-project-mmproj.gguf" in server.log and f"{home}/spoiled.gguf" in server.log


@pytest.mark.parametrize(
    "error",
    [
        ModelError("/My Secret Files/tower gave rows that are not finite. It is damaged."),
        ModelError("models holds several models. Name one of them: a.gguf, secret.gguf."),
        BackendError(r"Cannot load C:\secret\kernels."),
    ],
)
def test_an_error_from_the_engine_loses_its_paths(error):
    status, message = explain({"state": {"log": {"model": "oak"}}}, error)
    assert (
        status == 500 and message.startswith("oak cannot run") and "secret" not in message.lower()
    )


def test_a_message_with_only_the_model_s_own_path_keeps_its_reason():
    error = ModelError("/a b/c.gguf is cut short.")
    assert public_message(error, "me/oak", Path("/a b/c.gguf")) == "me/oak is cut short."


def test_any_failure_to_open_a_tower_is_the_tower_s_and_so_never_becomes_a_note():
    def open_tower():
        raise InputError("Cannot write /secret.")

    with pytest.raises(InputError) as raised:
        ImageReader(open_tower, 64, hash_weights=False).read(ImageFile(png()))
    assert raised.value.options == ["mmproj"]


def test_a_stalled_upload_holds_off_large_bodies_but_not_small_ones(server):
    def status(size):
        return server.ask(
            "/v1/messages/count_tokens", json.dumps(chat("demo")).encode().ljust(size)
        )[0]

    assert status(1_100_000) == 200
    with ExitStack() as stalled:
        for _ in range(2):
            upload = server.send(CHAT, b" " * 1_000_000, content_length="100000000")
            stalled.callback(upload.close)
        eventually(lambda: status(1_100_000) == 429)
        assert status(900_000) == 200
    eventually(lambda: status(2_900_000) == 200)


def test_a_tiny_body_passes_even_at_the_limit():
    limit = BodyLimit(1_000_000)
    with limit.counter() as first, limit.counter() as second:
        first(1_000_000)
        second(64_000)
        with pytest.raises(HTTPException, match="429"):
            second(1)
