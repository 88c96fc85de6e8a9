import base64
import io
import select

import openai
import pytest
from PIL import Image

from bonsai_mlx import image
from tests.helpers import run
from tests.serving import SHORT_STALL, Server, eventually, patched

ROUTE = "/v1/images/generations"
SMALL = {"prompt": "A tree", "size": "48x32", "steps": 1}


@pytest.fixture(scope="module")
def server(pack):
    with Server("--max-requests", 1, "--threads", 1, "--api-key", "k", model=pack()[0]) as running:
        yield running


def ask(server, body):
    return server.ask(ROUTE, body, x_api_key="k")[:2]


def test_openai_s_client_gets_the_pictures_that_python_makes(server, pack):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="k", max_retries=0)
    assert [model.id for model in client.models.list()] == [pack()[0].name]
    made = client.images.generate(
        model="dall-e-3",
        prompt="A tree",
        n=2,
        size="48x32",
        quality="hd",
        safety_identifier="someone",
        response_format="b64_json",
        extra_body={"seed": 5, "steps": 1},
    )
    first, second = (Image.open(io.BytesIO(base64.b64decode(item.b64_json))) for item in made.data)
    expected = image.load(pack()[0]).generate("A tree", seed=6, steps=1, width=48, height=32)
    assert first.tobytes() != second.tobytes() == expected.tobytes()
    assert [item.seed for item in made.data] == [5, 6] and second.text["seed"] == "6"


def test_a_url_holds_the_picture_itself(server):
    _, made = ask(server, SMALL | {"response_format": "url", "output_format": "webp", "seed": -1})
    head, text = made["data"][0]["url"].split(",")
    assert head == "data:image/webp;base64"
    assert Image.open(io.BytesIO(base64.b64decode(text))).format == "WEBP"


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": None},
        {"size": "500x500"},
        {"size": 512},
        {"n": 11},
        {"steps": "4"},
        {"stream": True},
        {"background": "transparent"},
        {"output_format": "gif"},
        {"negative_prompt": "Snow"},
    ],
)
def test_a_bad_field_gets_a_400(server, change):
    status, body = ask(server, SMALL | change)
    assert status == 400 and next(iter(change)).replace("size", "") in body["error"]["message"]


def test_a_prompt_that_the_model_cannot_read_whole_gets_a_400(server):
    status, body = ask(server, SMALL | {"prompt": "tree " * 2000})
    assert status == 400 and "reads at most 512" in body["error"]["message"]


@pytest.mark.slow
def test_by_default_a_picture_may_take_any_time(pack):
    slow = (
        "import time; from bonsai_mlx.models.flux2 import Flux2; velocity = Flux2.velocity\n"
        "Flux2.velocity = lambda *given: time.sleep(0.2) or velocity(*given)"
    )
    flags, command = ("--threads", 1), patched(f"{SHORT_STALL}\n{slow}")
    with Server(*flags, model=pack()[0], command=command) as running:
        assert ask(running, SMALL | {"steps": 20})[0] == 200


def test_the_key_is_needed_and_text_routes_point_to_ours(server):
    assert server.ask(ROUTE, SMALL)[0] == 401
    status, body, _ = server.ask("/v1/chat/completions", {}, x_api_key="k")
    assert status == 404 and ROUTE in body["error"]["message"]


def test_a_full_queue_is_refused_and_a_client_that_leaves_frees_the_model(server):
    hours = SMALL | {"size": "1024x1024", "steps": 100, "n": 10}
    both = [server.send(ROUTE, hours, x_api_key="k") for _ in range(2)]
    (answered,), _, _ = select.select([each.sock for each in both], [], [], 120)
    assert answered.recv(12) == b"HTTP/1.1 429"
    for connection in both:
        connection.close()
    assert eventually(lambda: ask(server, SMALL)[0] == 200)


def test_a_language_model_s_flag_is_refused(pack):
    assert "--kv is for language models" in run("serve", pack()[0], "--kv", "q8").stderr
