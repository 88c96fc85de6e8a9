"""Images through Python, the commands, batch jobs and the server, on a model with a random tower.

Equal logits show that two ways of giving an image brought the same pixels to the same place.
"""

import asyncio
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bonsai_mlx
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.batch.answers import answer
from bonsai_mlx.batch.requests import read_requests
from bonsai_mlx.cli.terminal.dropped_files import dropped_paths
from bonsai_mlx.engine.options import Options
from bonsai_mlx.formats.images import ImageFile
from tests import seeing
from tests.checkpoints import ROOT
from tests.cli.inline import call
from tests.helpers import engine_of
from tests.image_files import (
    anthropic_part,
    chat_part,
    exif,
    in_base64,
    noise,
    responses_part,
    saved,
)
from tests.server.test_history import CHAT, HELLO, HI, MESSAGES, RESPONSES, exchange, user
from tests.serving import Server

PIXELS = noise(128, 64)  # 8 tokens.
CAT, DOG = saved(PIXELS), saved(noise(128, 64, seed=1))
BRIEF = {"max_tokens": 1, "temperature": 0, "fingerprint": True}
TEXT = {"type": "text", "text": "Hi"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return seeing.write_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def model(path):
    with bonsai_mlx.load(path, backend="cpu", threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def bits(model):
    return lambda *images: model.generate("Hi", images=images, **BRIEF).logits_sha256


@pytest.fixture
def cat(tmp_path):
    (file := tmp_path / "my cat's photo.png").write_bytes(CAT)
    return file


@pytest.fixture
def command(path):
    flags = ("-m", path, "--threads", 1, "-n", 1, "--temp", 0)
    return lambda name, *rest, **details: call(name, *flags, *rest, **details)


def test_every_form_of_an_image_gives_the_same_bits(model, bits, cat):
    expected, pillow = bits(CAT), Image.open(io.BytesIO(CAT))
    sideways = saved(np.rot90(PIXELS), "WEBP", lossless=True, exif=exif(6))
    for form in (cat, str(cat), pillow, chat_part(CAT)["image_url"]["url"], sideways):
        assert bits(form) == expected
    parts = [chat_part(CAT), responses_part(CAT), anthropic_part(CAT)]
    parts += [{"type": "image", "image": form} for form in (cat, CAT, pillow)]
    replies = model.generate_many([[user(part, TEXT)] for part in parts], **BRIEF)
    assert {reply.logits_sha256 for reply in replies} == {expected}

    async def streamed():
        return [piece async for piece in model.astream("Hi", images=[cat], **BRIEF)]

    assert asyncio.run(streamed())[-1].reply.logits_sha256 == expected
    assert len({expected, bits(), bits(DOG), bits(CAT, DOG), bits(DOG, CAT)}) == 5


def test_transparency_gives_the_same_bits_as_white(bits):
    alpha = np.where(PIXELS[..., :1] > 127, 255, 0).astype(np.uint8)
    assert bits(saved(np.dstack([PIXELS, alpha]))) == bits(saved(PIXELS | ~alpha))


@pytest.mark.parametrize(
    ("width", "height", "tokens"),
    [
        (1, 1, 9),
        (30, 305, 10),
        (203, 150, 30),
        pytest.param(6000, 4000, 1014, marks=pytest.mark.slow),
    ],
)
def test_an_image_of_any_size_becomes_a_grid_of_tokens(model, width, height, tokens):
    file = saved(Image.new("RGB", (width, height), "red"), "JPEG")
    with_image, without = (model.generate("Hi", images=i, **BRIEF) for i in ([file], []))
    assert with_image.prompt_tokens - without.prompt_tokens == tokens + 2


def test_a_typed_marker_beside_a_real_image_adds_only_its_letters(model):
    typed = "".join(seeing.MARKERS)
    counts = [model.generate(text, images=[CAT], **BRIEF).prompt_tokens for text in (typed, "")]
    assert counts[0] - counts[1] == len(model.tokenizer.encode(typed, markers=False))


def test_bad_uses_name_the_cause(model, demo, tmp_path):
    for attempt, reason in (
        (lambda: model.generate("Hi", images=[tmp_path / "no.png"]), "Cannot read .*no.png"),
        (lambda: model.generate("Hi", images=["http://127.0.0.1/a.png"]), "URL is not fetched"),
        (lambda: model.generate("Hi", images=[PIXELS]), "Pillow image, not ndarray"),
        (lambda: model.chat(images=[CAT]), "one turn"),
        (lambda: model.score([user(chat_part(CAT))], "a"), "score takes no images"),
        (lambda: demo.generate("Hi", images=[CAT]), "this model reads only text"),
    ):
        with pytest.raises(InputError, match=reason):
            attempt()


def test_a_saved_chat_holds_its_images(model, bits, cat, tmp_path):
    chat, resumed = model.chat(**BRIEF), model.chat(**BRIEF)
    assert chat.send("Hi", images=[cat]).logits_sha256 == bits(CAT)
    assert chat.messages[0] == user(chat_part(CAT), TEXT) and "[image]" in chat._repr_html_()
    chat.send([user({"type": "image", "image": cat})])
    chat.save(tmp_path / "chat.json")
    expected = chat.send("And?").logits_sha256
    cat.unlink()
    resumed.load(tmp_path / "chat.json")
    assert resumed.send("And?").logits_sha256 == expected


FORMS = [
    lambda image: user({"type": "image", "image": image}, TEXT),
    lambda image: user({"type": "image_url", "image_url": {"url": image}}, TEXT),
    lambda image: user({"type": "image", "source": {"data": image}}, TEXT),
    lambda image: HI | {"images": [image]},
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("way", ["start", "send", "append and send", "append and save"])
def test_a_chat_keeps_an_image_as_it_first_was(model, cat, tmp_path, form, way):
    buffer, drawn = bytearray(CAT), Image.fromarray(PIXELS).copy()
    given = [form(image) for image in (cat, buffer, memoryview(buffer), drawn)]
    chat = model.chat(given if way == "start" else [], **BRIEF)
    if way.startswith("append"):
        chat.messages += given
    if way.endswith("send"):
        chat.send(given if way == "send" else "Hi")
    if way.endswith("save"):
        chat.save(tmp_path / "chat.json")
    cat.unlink()
    buffer[:] = bytes(len(buffer))
    drawn.paste("black", (0, 0, *drawn.size))
    chat.save(tmp_path / "chat.json")
    urls = re.findall(r"data:[^\"]+", (tmp_path / "chat.json").read_text())
    kept = [ImageFile.from_base64(url).pixels(128, 64) for url in urls]
    assert np.array_equal(kept, [PIXELS] * 4)


@pytest.mark.parametrize("form", FORMS)
def test_a_chat_refuses_a_missing_image_in_a_question_and_keeps_a_note_elsewhere(model, cat, form):
    cat.unlink()
    history = [form(cat), HELLO]
    chat, expected = model.chat(history, **BRIEF), model.render([*history, HI])
    with pytest.raises(InputError, match=r"Message 3 has an image that cannot.*Cannot read"):
        chat.send([form(cat)])
    cat.write_bytes(CAT)
    assert model.render([*chat.messages, HI]) == expected and "cannot read" in expected


def test_a_stored_chat_with_an_image_opens_whole(model):
    chat = model.chat()
    chat.load(ROOT / "tests/stored/chat-images.json")
    assert model.render(chat.messages).count("<|image_pad|>") == 1


def test_a_chat_that_outgrows_the_context_decodes_each_image_once(path, monkeypatch):
    decoded, decode = [], ImageFile.pixels
    monkeypatch.setattr(ImageFile, "pixels", lambda *a: decoded.append(a[0].digest) or decode(*a))
    turns = [m for n in range(30) for m in (user(chat_part(saved(noise(128, 64, n)))), HELLO)]
    with bonsai_mlx.load(path, backend="cpu", threads=1, context=128) as small:
        chat = small.chat(turns, **BRIEF)
        assert chat.send("Hi").prompt_tokens < 128 and chat.send("Hi").prompt_tokens < 128
    assert 0 < len(decoded) == len(set(decoded)) <= 128 // 8 + 1


@pytest.mark.parametrize("name", ["generate", "run"])
def test_the_flag_puts_images_before_the_prompt(command, bits, cat, tmp_path, name):
    (dog := tmp_path / "dog").write_bytes(DOG)
    done = command(name, "--image", cat, "--image", dog, "Hi", "--json")
    assert json.loads(done.stdout)["logits_sha256"] == bits(CAT, DOG)


def test_a_bad_file_is_refused_before_the_model_is_looked_for(tmp_path):
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic")
    done = call("run", "./missing.gguf", "--image", "a.heic", "Hi", cwd=tmp_path)
    assert done.returncode == 1 and "a.heic is in the HEIC format" in done.stderr


def test_a_dotenv_names_the_tower_from_its_own_folder(command, bits, cat, tmp_path):
    seeing.write_tower(tmp_path / "other.gguf", seed=1)
    (tmp_path / ".env").write_text("BONSAI_MMPROJ=other.gguf")
    (tmp_path / "below").mkdir()
    done = command("generate", "--image", cat, "Hi", "--json", cwd=tmp_path / "below")
    assert json.loads(done.stdout)["logits_sha256"] != bits(CAT)


def test_a_chat_s_image_goes_with_the_next_message_only(command, cat, tmp_path):
    lines = [f"/image {shlex.quote(str(cat))}", "/image no.png", "Hi", "/retry", "Ho", "/save a"]
    done = command("run", "--image", cat, "--image-max-tokens", 9, cwd=tmp_path, input="")
    assert "128 x 64 pixels, 8 tokens" in done.stderr
    done = command("chat", input="\n".join(lines), cwd=tmp_path)
    assert "Cannot read no.png" in done.stderr
    asked = json.loads((tmp_path / "a").read_text())[::2]
    assert asked == [user(chat_part(CAT), TEXT), {"role": "user", "content": "Ho"}]
    assert "no place for images" in call("chat", "demo", input=lines[0]).stderr


def test_a_path_is_read_as_terminals_drop_it(cat):
    escaped = str(cat).replace(" ", "\\ ").replace("'", "\\'")
    for typed in (str(cat), escaped, f'"{cat}"', shlex.quote(str(cat)), cat.as_uri()):
        assert dropped_paths(typed) == [cat]
    assert dropped_paths(f"{escaped} {escaped} ") == [cat, cat]
    assert dropped_paths("no such.png") == [Path("no such.png")]


def test_a_batch_row_is_answered_again_if_its_image_changes(command, bits, cat, tmp_path):
    rows = [{"images": cat.name}, {"images": [chat_part(DOG)["image_url"]["url"]]}]
    rows += [{"image": "https://example.com/mine.png"}, {"images": ["no.png"]}, {"image": "a.png"}]
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(json.dumps({"prompt": "Hi"} | row) for row in rows))

    def job():
        resumed = json.loads(command("batch", source, out, "--json").stdout)["resumed"]
        records = map(json.loads, out.read_text().splitlines())
        return resumed, [r.get("logits_sha256") or r["error"]["message"] for r in records]

    _, first = job()
    assert first[:3] == [bits(CAT), bits(DOG), bits()]
    assert "Cannot read" in first[3] and "Did you mean 'images'?" in first[4]
    cat.write_bytes(DOG)
    assert job() == (2, [bits(DOG), *first[1:]])


def test_a_request_for_another_machine_carries_its_images(model, bits, cat, tmp_path):
    (source := tmp_path / "in.csv").write_text(f"Prompt,Images\nHi,{cat.name}\n")
    portable = [request.portable() for request in read_requests(source, None)]
    cat.unlink()
    (record,) = answer(engine_of(model), portable, Options.parse(BRIEF))
    assert record["logits_sha256"] == bits(CAT)


@pytest.fixture(scope="module")
def server(path):
    with Server("-n", 1, "--threads", 1, "--no-think", model=path) as running:
        yield running


def test_each_dialect_counts_a_tool_s_image(server):
    def usage(route, part):
        history = [HI, *exchange(route, [part], {} if route == MESSAGES else "{}")]
        status, reply, _ = server.ask(
            route, {"input" if route == RESPONSES else "messages": history}
        )
        assert status == 200, reply
        return history, reply["usage"]

    empty = usage(CHAT, TEXT | {"text": ""})[1]["prompt_tokens"]
    total = usage(CHAT, chat_part(CAT))[1]["prompt_tokens"]
    assert total == empty + 8 + 2
    assert usage(RESPONSES, responses_part(CAT))[1]["input_tokens"] == total
    history, used = usage(MESSAGES, anthropic_part(CAT))
    assert server.ask(f"{MESSAGES}/count_tokens", {"messages": history})[1]["input_tokens"] == total
    assert used["input_tokens"] + used["cache_read_input_tokens"] == total


def test_a_stored_response_keeps_its_image(server):
    first = server.ask(RESPONSES, {"input": [user(responses_part(DOG))]})[1]
    later = server.ask(RESPONSES, {"previous_response_id": first["id"], "input": "Hi"})[1]
    whole = server.ask(RESPONSES, {"input": [user(responses_part(DOG)), *first["output"], HI]})[1]
    assert later["usage"]["input_tokens"] == whole["usage"]["input_tokens"]
    assert later["usage"]["input_tokens_details"]["cached_tokens"] > 8


def test_the_server_opens_no_path_fetches_no_url_and_logs_no_image(server, cat):
    names = (str(cat), cat.as_uri(), f"{server.url}/fetched.png", in_base64(CAT[:2000]))
    for name in names:
        parts = ({"type": "image", "image": name}, {"type": "image_url", "image_url": name})
        for message in (HI | {"images": [name]}, *map(user, parts)):
            status, reply, _ = server.ask(CHAT, {"messages": [message]})
            assert status == 400 and "cannot be used" in reply["error"]["message"]
    assert server.ask(CHAT, {"messages": [HI], "images": [str(cat)]})[0] == 400
    assert "fetched.png" not in server.log and "iVBOR" not in server.log


@pytest.mark.slow
def test_a_long_conversation_of_large_images_fits_in_a_body(server):
    large = CAT + np.random.default_rng(0).bytes(5_000_000)
    history = [HI | {"images": [in_base64(large)]}, HELLO, user(chat_part(large)), HELLO] * 3
    escaped = (
        json.dumps({"messages": [*history, HI]}).replace("/", "\\/").encode()
    )  # As Swift does.
    assert len(escaped) > 40_000_000 and server.ask(CHAT, escaped)[0] == 200
    assert server.ask("/tokenize", {"content": ";base64," + "A" * 9_000_000})[0] == 413


def test_the_list_of_models_says_that_this_one_sees(server):
    (listed,) = server.ask("/v1/models")[1]["data"]
    assert listed["architecture"] == {"input_modalities": ["text", "image"]}


@pytest.mark.slow
def test_a_server_without_the_tower_says_so_and_refuses_only_new_images(path, tmp_path):
    with Server("-n", 1, "--threads", 1, model=shutil.copy(path, tmp_path)) as blind:
        assert blind.ask("/v1/models/any")[1]["architecture"] == {"input_modalities": ["text"]}
        status, reply, _ = blind.ask(CHAT, {"messages": [user(chat_part(CAT))]})
        assert status == 400 and "--mmproj" in reply["error"]["message"]
        assert blind.ask(CHAT, {"messages": [user(chat_part(CAT)), HELLO, HI]})[0] == 200
