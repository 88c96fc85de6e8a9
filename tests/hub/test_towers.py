"""A vision tower on the Hub: fetched late and once, and known to `list`, `rm` and `--update`."""

import json

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download

import bonsai_mlx
from bonsai_mlx.base.errors import BonsaiError, ModelError
from bonsai_mlx.models.loading.opening import open_checkpoint
from bonsai_mlx.models.loading.vision import open_vision
from tests.hub.test_library import downloaded, freed
from tests.towers import SEEING, weights, write_folder, write_mmproj

MODEL, SIBLING, TOWER = "a/b/Toy-Q8_0.gguf", "a/b/Toy-Q4_0.gguf", "a/b/Toy-mmproj-Q8_0.gguf"
OLD, NEW = "c" * 40, "d" * 40


@pytest.fixture
def mmproj(tmp_path):
    return lambda tensors: write_mmproj(tmp_path / "eyes.gguf", tensors).read_bytes()


@pytest.fixture(autouse=True)
def published(hub, command, mmproj):
    hub.files = {MODEL: SEEING.read_bytes(), SIBLING: SEEING.read_bytes() + bytes(32)}
    hub.files |= {TOWER: mmproj(weights()), "a/b/Toy-mmproj-BF16.gguf": mmproj(weights(1))}


def tower_of(model, mmproj=None):
    return open_vision(model, open_checkpoint(model), mmproj).path.read_bytes()


def move_on(hub, changes):
    hub.branches["earlier"] = hub.commit, hub.files
    hub.commit, hub.files = NEW, hub.files | changes


def test_a_tower_is_fetched_only_when_asked_for_and_then_works_offline(hub, command):
    bonsai_mlx.load(MODEL).generate("Hello", max_tokens=1)
    assert json.loads(command(f"info {MODEL} --json").stdout)["vision"] is None
    assert [name for name, _ in hub.sent] == [MODEL]
    assert tower_of(MODEL) == hub.files[TOWER]
    assert [name for name, _ in hub.sent] == [MODEL, TOWER]
    hub.requests = 0
    assert tower_of(MODEL) == hub.files[TOWER] and not hub.requests


def test_a_tower_comes_from_its_model_s_commit_and_moves_no_ref(hub, mmproj):
    path, matching = hub.pulled(MODEL), hub.files[TOWER]
    move_on(hub, {TOWER: mmproj(weights(2))})
    assert tower_of(MODEL) == matching and hub.pulled(MODEL) == path
    assert {ref.name: ref.read_text() for ref in hub.cache.glob("*/refs/*")} == {"main": OLD}


@pytest.mark.parametrize(
    ("others", "message"),
    [([], "no vision tower came"), (["a/b/Other.gguf", "a/b/mmproj-F16.gguf"], "not clear")],
)
def test_the_hub_is_asked_only_once_about_a_model_with_no_tower_of_its_own(hub, others, message):
    hub.files = {MODEL: hub.files[MODEL]} | dict.fromkeys(others, hub.files[TOWER])
    hub.pulled(MODEL)
    if others:  # The cache alone would suggest that this tower is the model's.
        hf_hub_download("a/b", "mmproj-F16.gguf")
    hub.requests = 0
    for _ in range(3):
        with pytest.raises(ModelError, match=f"{message}.*--mmproj"):
            tower_of(MODEL)
    assert hub.requests == 1


def test_offline_only_a_cached_tower_opens_whoever_downloaded_it(hub, monkeypatch):
    hub.pulled(MODEL)
    with monkeypatch.context() as patch, pytest.raises(ModelError, match=r"OFFLINE.*pull --vision"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        tower_of(MODEL)
    hf_hub_download(*TOWER.rsplit("/", 1))
    hub.requests = 0
    assert tower_of(MODEL) == hub.files[TOWER] and not hub.requests


@pytest.mark.parametrize(
    ("address", "kind"), [("a/b", "Q8_0"), ("a/b:BF16", "BF16"), (TOWER, "Q8_0")]
)
def test_mmproj_may_be_an_address_and_is_then_listed_alone(hub, command, address, kind):
    name = f"a/b/Toy-mmproj-{kind}.gguf"
    assert tower_of(SEEING, address) == hub.files[name]
    hub.requests = 0
    assert tower_of(SEEING, address) == hub.files[name] and not hub.requests
    assert list(downloaded(command)) == [name] and freed(command, name) == len(hub.files[name])


def test_a_tower_is_no_model_and_is_not_downloaded_as_one(hub, command):
    with pytest.raises(ModelError, match="--mmproj"):
        bonsai_mlx.load(TOWER)
    assert "--vision" in command(f"pull {TOWER}").stderr and not hub.requests


def test_a_folder_s_tower_comes_with_its_weights(hub, command, tmp_path):
    hub.publish("c/d", write_folder(tmp_path / "folder"))
    pulled = json.loads(command("pull c/d --vision --json").stdout)
    assert pulled["mmproj"] == pulled["path"]


def test_a_tower_is_listed_with_its_models_and_removed_with_the_last(hub, command):
    sizes = {name: len(data) for name, data in hub.files.items()}
    path = json.loads(command(f"pull {MODEL} --vision --json").stdout)["mmproj"]
    hub.pulled(SIBLING)
    listed = {name: (entry["size"], entry["mmproj"]) for name, entry in downloaded(command).items()}
    assert listed == {name: (sizes[name] + sizes[TOWER], path) for name in (MODEL, SIBLING)}
    assert command("list").stdout.count("with vision") == 2
    assert freed(command, MODEL) == sizes[MODEL]
    assert freed(command, TOWER) == sizes[TOWER] and list(downloaded(command)) == [SIBLING]
    hub.pulled(SIBLING, "--vision")
    assert freed(command, SIBLING) == sizes[SIBLING] + sizes[TOWER]
    assert not list(hub.cache.glob("models--*"))


def test_rm_of_another_model_keeps_a_tower_that_was_fetched_for_itself(hub, command):
    hub.files["a/b/Other.gguf"] = SEEING.read_bytes()
    tower_of(SEEING, "a/b")
    for absent in ("a/b/typo.gguf", "a/b:Q2_0", MODEL):
        with pytest.raises(BonsaiError, match="not downloaded"):
            command(f"rm {absent}")
    hub.pulled("a/b/Other.gguf")
    assert freed(command, "a/b/Other.gguf") == SEEING.stat().st_size
    assert list(downloaded(command)) == [TOWER]
    assert freed(command, "a/b") == len(hub.files[TOWER])


@pytest.mark.parametrize("name", ["mmproj-F16.gguf", "mmproj.gguf", "Toy-mmproj-F16.gguf"])
def test_a_copy_takes_its_downloaded_tower_and_finds_it_among_other_models(hub, tmp_path, name):
    tower, out = hub.files[TOWER], tmp_path / "stick"
    hub.files = {MODEL: hub.files[MODEL], f"a/b/{name}": tower}
    hub.pulled(MODEL, "--vision")
    copy = hub.pulled(MODEL, "--out", out)
    (out / "Other.gguf").touch()
    assert tower_of(copy) == tower
    assert hub.pulled(MODEL, "--vision", "--out", out) == copy and len(list(out.iterdir())) == 3


def test_rm_takes_a_tower_s_unfinished_download_along(hub, command):
    hub.pulled(MODEL)
    hub.fault = "drop"
    with pytest.raises(ModelError, match="403"):
        tower_of(MODEL)
    assert freed(command, MODEL) == len(hub.files[MODEL]) + len(hub.files[TOWER]) // 2


def test_an_update_replaces_a_downloaded_tower_and_fetches_no_other(hub, command, mmproj):
    hub.pulled(MODEL)
    assert not json.loads(command(f"pull {MODEL} --update --json").stdout)["updated"]
    assert TOWER not in dict(hub.sent)
    hub.pulled(MODEL, "--vision")
    move_on(hub, {TOWER: mmproj(weights(2))})
    assert json.loads(command(f"pull {MODEL} --update --json").stdout)["updated"]
    assert set(hub.held().values()) == {hub.files[MODEL], hub.files[TOWER]}
    assert tower_of(MODEL) == hub.files[TOWER]


def test_an_update_with_a_damaged_tower_keeps_the_earlier_one(hub, command, mmproj):
    hub.pulled(MODEL, "--vision")
    before, sound = hub.held(), hub.files[TOWER]
    move_on(hub, {TOWER: mmproj(weights() | {"mm.2.bias": np.full(128, np.nan, np.float32)})})
    with pytest.raises(AssertionError, match=r"NaN.*earlier version stays"):
        hub.pulled(MODEL, "--update")
    assert hub.held() == before and tower_of(MODEL) == sound
