"""Models that a user already has, and copies for a machine with no network."""

import json
import shutil

import gguf
import pytest

import bonsai_mlx
from bonsai_mlx.hub.sources import DEMO
from tests import checkpoints
from tests.cli.inline import call
from tests.hub.mock import DEFAULT, REPO
from tests.hub.stores import add_to_ollama
from tests.image_files import red_circle

VISION = checkpoints.ROOT / "tests/toy_vision.gguf"
TOWER = checkpoints.ROOT / "tests/toy_vision-mmproj-Q8_0.gguf"
LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def home(tmp_path, monkeypatch, command):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "home/.ollama/models"))
    return tmp_path / "home"


def put(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, target)


def listed(*flags):
    models = json.loads(call("list", "--json", *flags).stdout)["models"]
    return {model["name"]: model for model in models if model["downloaded"]}


def test_list_shows_the_models_that_can_run_under_their_own_names(home, tmp_path):
    store = home / ".ollama/models"
    add_to_ollama(store, f"{LIBRARY}/tiny/latest", model=DEMO)
    add_to_ollama(store, "registry.ollama.ai/ann/tiny/1b", model=DEMO)
    add_to_ollama(store, "hf.co/ann/Toy-GGUF/Q2_0", model=VISION, projector=TOWER)
    checkpoints.finish(gguf.GGUFWriter(tmp_path / "gemma.gguf", "gemma3"))
    add_to_ollama(store, f"{LIBRARY}/gemma3/1b", model=tmp_path / "gemma.gguf")
    add_to_ollama(store, f"{LIBRARY}/cut/1b", model=DEMO).write_text('{"layers": [{"dig')
    add_to_ollama(store, f"{LIBRARY}/cloud/1b")
    put(VISION, home / ".lmstudio/models/ann/Eyes-GGUF/Eyes-Q2_0.gguf")
    put(TOWER, home / ".lmstudio/models/ann/Eyes-GGUF/mmproj-model-f16.gguf")
    put(DEMO, tmp_path / "mine/Oak.gguf")
    put(DEMO, tmp_path / "mine/old/Oak.gguf")
    (tmp_path / "mine/empty.gguf").touch()

    found = listed("--models-dir", tmp_path / "mine")
    assert {name: (model["repo"], bool(model["mmproj"])) for name, model in found.items()} == {
        "Oak": (str(tmp_path / "mine"), False),
        "old/Oak.gguf": (str(tmp_path / "mine"), False),
        "Eyes-Q2_0": ("LM Studio", True),
        "hf.co/ann/Toy-GGUF:Q2_0": ("Ollama", True),
        "ann/tiny:1b": ("Ollama", False),
        "tiny:latest": ("Ollama", False),
    }
    assert "not a folder" in call("list", "--models-dir", tmp_path / "absent").stderr


def test_an_ollama_model_sees_through_its_projector_and_its_store_never_changes(home, hub):
    add_to_ollama(home / ".ollama/models", f"{LIBRARY}/eyes/latest", model=VISION, projector=TOWER)
    before = {path: path.stat().st_mtime_ns for path in home.rglob("*")}
    asked = {"images": [red_circle()], "temperature": 0, "max_tokens": 8}
    model = bonsai_mlx.load("eyes")
    assert model.name == "eyes:latest" and "eyes:latest" in call("show", "eyes").stdout
    reply = model.generate("What is this?", **asked)
    assert reply.text == bonsai_mlx.load(VISION).generate("What is this?", **asked).text
    assert call("rm", "--force", "eyes:latest").returncode == 1
    assert {path: path.stat().st_mtime_ns for path in home.rglob("*")} == before


def test_lm_studio_s_copy_spares_a_download_but_a_download_of_ours_wins(home, hub):
    theirs = put(DEMO, home / ".lmstudio/models" / DEFAULT)

    def path_of(name):
        return json.loads(call("info", name, "--json").stdout)["path"]

    assert {path_of(name) for name in ("ternary-1.7b", REPO, DEFAULT)} == {str(theirs)}
    assert not hub.requests
    assert str(hub.pulled("ternary-1.7b")) == path_of("ternary-1.7b") != str(theirs)


@pytest.mark.slow
def test_pull_out_writes_plain_files_that_work_by_name_with_no_hub(home, hub, tmp_path, folder):
    out = tmp_path / "stick"
    hub.publish("a/Folder", folder())
    hub.files |= {"a/b/Toy-Q8_0.gguf": VISION.read_bytes(), "a/b/mmproj.gguf": TOWER.read_bytes()}
    assert hub.pulled("ternary-1.7b", "--out", out) == out / "Ternary-Bonsai-1.7B-PQ2_0.gguf"
    assert hub.pulled("a/Folder", "--out", out) == out / "Folder"
    hub.pulled("a/b", "--vision", "--out", tmp_path / "eyes")
    assert (tmp_path / "eyes/Toy-Q8_0-mmproj.gguf").read_bytes() == TOWER.read_bytes()
    assert not any(path.is_symlink() for path in out.rglob("*"))

    hub.pulled("a/b", "--out", tmp_path / "eyes")  # The same bytes may be there already.
    (tmp_path / "eyes/Toy-Q8_0.gguf").write_text("mine")
    assert "exists, and differs" in call("pull", "a/b", "--out", tmp_path / "eyes").stderr
    assert (tmp_path / "eyes/Toy-Q8_0.gguf").read_text() == "mine"

    shutil.rmtree(hub.cache)
    hub.files = {}
    assert bonsai_mlx.load("ternary-1.7b", models_dir=out).generate("Hi", max_tokens=2).text
    assert call("run", "folder", "Hi", "-n", 1, "--models-dir", out).returncode == 0


def test_a_chat_goes_on_with_another_model_and_keeps_its_own_if_that_fails(home, tmp_path):
    add_to_ollama(home / ".ollama/models", f"{LIBRARY}/tiny/1b", model=DEMO)
    spoiled = bytearray(DEMO.read_bytes())
    spoiled[-50_000:] = b"\xff" * 50_000  # Its header is sound, so only the load finds the NaNs.
    (tmp_path / "spoiled.gguf").write_bytes(spoiled)
    lines = ["Hi", "/model absent", "/model spoiled.gguf", "/model", "/load tiny:1b", "Hello"]
    typed = "\n".join([*lines, "/save chat.json", ""])
    done = call("chat", "demo", "-n", 4, input=typed, cwd=tmp_path)
    notes = ["no model at absent", "spoiled.gguf", "The model is demo", "The model is tiny:1b"]
    assert [note for note in notes if note not in done.stderr] == []
    saved = json.loads((tmp_path / "chat.json").read_text())
    assert [message["role"] for message in saved] == ["user", "assistant"] * 2
