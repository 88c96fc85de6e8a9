"""`list`, `rm` and `pull --update`, in a cache that huggingface_hub's other users share."""

import fcntl
import json
import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from bonsai_mlx import BonsaiError
from bonsai_mlx.hub.sources import DEMO
from tests.checkpoints import ROOT, TERNARY, UP, write_folder, write_gguf
from tests.cli.inline import call
from tests.exports import write_onnx
from tests.hub.mock import DEFAULT, REPO

FILE, SIZE = DEFAULT.removeprefix(f"{REPO}/"), DEMO.stat().st_size
NEWER = (ROOT / "tests/stored/pq2_0.gguf").read_bytes()


def downloaded(command):
    models = json.loads(command("list --json").stdout)["models"]
    return {model["name"]: model for model in models if model["downloaded"]}


def freed(command, line):
    return json.loads(command(f"rm {line} --json").stdout)["freed"]


def others_files(hub):
    """Another program fetches a model of its own, and one file from our model's repo."""
    hub.files |= {"x/bert/config.json": b"{}", "x/bert/model.safetensors": b"bert"}
    hub.files |= {"x/bert/tokenizer.json": b"[]", f"{REPO}/mmproj-Q8_0.gguf": b"eyes"}
    for name in hub.files.keys() - {DEFAULT}:
        hf_hub_download(*name.rsplit("/", 1))
    return hub.held()


def test_a_model_is_listed_and_removed_and_another_program_s_files_stay(hub, command):
    theirs = others_files(hub)
    path = hub.pulled("ternary-1.7b")
    hub.stop()
    _, first, *rest = [line.split() for line in call("ls").stdout.splitlines()]
    assert first == ["ternary-1.7b", f"{SIZE / 1000:.1f}", "kB", "yes", REPO]
    assert ["bonsai-8b", "1.2", "GB", "no", "prism-ml/Bonsai-8B-gguf"] in rest
    assert {name: model["path"] for name, model in downloaded(command).items()} == {
        "ternary-1.7b": str(path)
    }

    done = call("rm", "ternary-1.7b")
    assert (done.returncode, done.stderr) == (0, "") and f"{SIZE / 1000:.1f} kB" in done.stdout
    assert hub.held() == theirs and not downloaded(command)
    assert not scan_cache_dir(hub.cache).warnings
    done = call("rm", "ternary-1.7b")
    assert done.returncode == 1 and "not downloaded" in done.stderr


def test_the_last_model_takes_its_repo_s_folder_along(hub, command, folder):
    sizes = [len(hub.files[name]) for name in hub.publish("a/b", folder())]
    command("pull a/b")
    assert downloaded(command)["a/b"]["size"] == sum(sizes) == freed(command, "a/b")
    assert not list(hub.cache.glob("models--*"))


def test_what_we_did_not_download_is_used_but_deleted_only_by_force(hub, command):
    theirs = others_files(hub)
    hf_hub_download(REPO, FILE)  # The release, too, left no record.
    before, hub.sent = hub.held(), []
    command("pull ternary-1.7b")
    command("pull ternary-1.7b --update")
    assert not hub.sent and not downloaded(command)["ternary-1.7b"]["ours"]

    done = call("rm", "ternary-1.7b")
    assert done.returncode == 1 and "rm --force ternary-1.7b" in done.stderr
    assert hub.held() == before
    assert freed(command, f"{REPO} --force") == SIZE and hub.held() == theirs


def test_a_file_that_another_program_has_pinned_stays(hub, command):
    command("pull ternary-1.7b")
    hub.commit = "d" * 40
    pinned = Path(hf_hub_download(REPO, FILE, revision="v1"))
    assert freed(command, "ternary-1.7b --force") == 0 and pinned.read_bytes() == DEMO.read_bytes()


def test_a_file_that_another_program_fetched_anew_is_no_longer_ours(hub, command):
    Path(command("pull ternary-1.7b").stdout.strip()).unlink()
    theirs = Path(hf_hub_download(REPO, FILE))
    with pytest.raises(BonsaiError, match="Nothing of"):
        command("rm ternary-1.7b")
    assert theirs.exists()


def test_one_of_a_repo_s_models_goes_without_the_others_or_what_they_share(hub, command, tmp_path):
    graph = write_onnx(tmp_path / "onnx", TERNARY, 2)
    graph.with_name("other.onnx").write_bytes(graph.read_bytes())
    hub.publish("a/b", graph.parents[1])
    names = [f"a/b/onnx/{graph.name}", "a/b/onnx/other.onnx", "a/b/m.gguf"]
    hub.files["a/b/m.gguf"] = NEWER
    for name in names:
        command(f"pull {name}")
    while names:
        assert downloaded(command).keys() == set(names)
        command(f"rm {names.pop(0)}")
    assert not hub.held()


def test_an_unfinished_download_is_shown_and_removed_unless_it_is_under_way(hub, command):
    hub.fault = "drop"
    assert call("pull", "ternary-1.7b").returncode == 1
    ((partial, data),) = hub.held().items()
    assert json.loads(command("list --json").stdout)["interrupted"] == {REPO: len(data)}
    with partial.open("ab") as file, pytest.raises(BonsaiError, match="not downloaded"):
        fcntl.flock(file, fcntl.LOCK_EX)
        command("rm ternary-1.7b")
    with pytest.raises(BonsaiError, match="not downloaded"):
        command(f"rm {REPO}/other.gguf")
    assert freed(command, "ternary-1.7b") == len(data) > 0 and not hub.held()


def test_a_model_that_does_not_open_can_be_listed_and_removed(hub, command, folder):
    hub.publish("a/b", folder(shards=2))
    hub.files["a/b/model.safetensors.index.json"] = b"{broken"
    for _ in range(2):  # From the Hub, and from the cache.
        with pytest.raises(BonsaiError, match="not valid JSON"):
            command("pull a/b")
    assert "a/b" in downloaded(command) and freed(command, "a/b") and not hub.held()


@pytest.mark.parametrize("name", ["demo", "mine.gguf", "a/b", "../..", "ternary-17b"])
def test_rm_deletes_nothing_if_one_name_is_not_a_download_s(hub, command, monkeypatch, name):
    command("pull ternary-1.7b")
    monkeypatch.chdir(hub.cache)
    Path("a/b").mkdir(parents=True)
    Path("mine.gguf").touch()
    with pytest.raises(BonsaiError, match="only downloads"):
        command(f"rm --force ternary-1.7b {name}")
    assert downloaded(command) and Path("mine.gguf").exists() and Path("a/b").exists()


def test_a_name_that_the_hub_forbids_upsets_neither_list_nor_rm(hub, command):
    (hub.cache / "models--a--b--c").mkdir(parents=True)
    assert not downloaded(command)
    with pytest.raises(BonsaiError, match="not downloaded"):
        command("rm my--org/model")


def test_an_update_fetches_only_what_changed_and_deletes_what_it_replaces(hub, command):
    theirs = others_files(hub)

    def update():
        hub.sent = []
        result = json.loads(command("pull ternary-1.7b --update --json").stdout)
        assert Path(result["path"]).read_bytes() == hub.files[DEFAULT]
        assert theirs.items() <= hub.held().items() and len(hub.held()) == len(theirs) + 2
        return result["updated"], len(hub.sent)

    assert [update(), update()] == [(True, 1), (False, 0)]
    hub.commit = "d" * 40
    assert update() == (False, 0)
    hub.commit, hub.files[DEFAULT] = "e" * 40, NEWER
    assert hub.pulled("ternary-1.7b").read_bytes() == DEMO.read_bytes()
    assert update() == (True, 1) and hub.pulled("ternary-1.7b").read_bytes() == NEWER


def test_an_update_of_a_folder_keeps_its_weights_if_only_a_small_file_changed(hub, command, folder):
    names = hub.publish("a/b", folder())
    command("pull a/b")
    hub.commit, hub.sent = "d" * 40, []
    hub.files["a/b/config.json"] += b"\n"
    path = Path(command("pull a/b --update").stdout.strip())
    assert hub.sent == [("a/b/config.json", 0)] and len(hub.held()) == 2 * len(names)
    assert {f"a/b/{file.name}": file.read_bytes() for file in path.iterdir()} == {
        name: hub.files[name] for name in names
    }


@pytest.mark.parametrize("fault", ["wrong", None], ids=["damaged on the way", "not a model"])
def test_a_failed_update_leaves_the_model_as_it_was(hub, command, fault):
    path = command("pull ternary-1.7b").stdout
    hub.commit, hub.files[DEFAULT], hub.fault = "d" * 40, b"GGUF of tomorrow", fault
    with pytest.raises(BonsaiError):
        command("pull ternary-1.7b --update")
    hub.stop()
    assert command("pull ternary-1.7b").stdout == path
    assert Path(path.strip()).read_bytes() == DEMO.read_bytes()


def unusable(path, fault):
    """The bytes of a GGUF whose header is sound, but which gives no reply."""
    weights = {name: value.copy() for name, value in TERNARY.items()}
    if fault == "NaN scale":
        weights[UP][0, 0] = np.inf
    elif fault == "overflow":
        weights["model.norm.weight"][:] = 3e38
    template = "{{ raise_exception('broken') }}" if fault == "template" else "{{ messages }}"
    return write_gguf(
        path, weights, "pq2_0", edit=lambda writer: writer.add_chat_template(template)
    ).read_bytes()


@pytest.mark.parametrize("fault", ["NaN scale", "overflow", "template"])
@pytest.mark.parametrize("name", ["ternary-1.7b", REPO, f"{REPO}:PQ2_0"])
def test_a_model_stays_in_use_until_its_successor_has_replied(hub, command, tmp_path, name, fault):
    path, before = hub.pulled(name), hub.held()
    hub.commit, hub.files[DEFAULT] = "d" * 40, unusable(tmp_path / "new.gguf", fault)
    done = call("pull", name, "--update")
    assert done.returncode == 1 and "earlier version stays in use" in done.stderr
    assert hub.held() == before and hub.pulled(name) == path
    assert hf_hub_download(REPO, FILE, local_files_only=True) == str(path)


def test_a_folder_stays_in_use_if_its_new_weights_hold_nan(hub, command, folder, tmp_path):
    hub.publish("a/b", folder())
    path, before = hub.pulled("a/b"), hub.held()
    hub.publish("a/b", write_folder(tmp_path / "new", weights=TERNARY | {UP: TERNARY[UP] * np.nan}))
    hub.commit = "d" * 40
    assert call("pull", "a/b", "--update").returncode == 1
    assert hub.held() == before and hub.pulled("a/b") == path


@pytest.mark.slow
def test_an_image_model_stays_in_use_until_its_successor_has_painted(hub, command, tmp_path):
    from tests.image.packs import write_pack

    write_pack(tmp_path / "pack")
    hub.publish("a/b", tmp_path / "pack")
    path, name = hub.pulled("a/b"), "a/b/vae/diffusion_pytorch_model.safetensors"
    sound, hub.commit, hub.files[name] = hub.files[name], "d" * 40, hub.files[name][:-9]
    assert call("pull", "a/b", "--update").returncode == 1 and hub.pulled("a/b") == path
    hub.commit, hub.files[name] = "e" * 40, sound
    hub.files["a/b/vae/config.json"] += b"\n"
    assert hub.pulled("a/b", "--update") != path and not list(path.rglob("*.safetensors"))


def test_an_interrupted_trial_leaves_the_earlier_version_in_use(hub, command, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    path = hub.pulled("ternary-1.7b")
    hub.commit, hub.files[DEFAULT] = "d" * 40, NEWER
    monkeypatch.setattr("bonsai_mlx.api.model.Model.generate", interrupt)
    assert call("pull", "ternary-1.7b", "--update").returncode == 130
    assert hub.pulled("ternary-1.7b") == path


def test_an_unusable_version_from_another_program_replaces_nothing(hub, command, tmp_path):
    path = hub.pulled("ternary-1.7b")
    hub.commit, hub.files[DEFAULT] = "d" * 40, unusable(tmp_path / "new.gguf", "NaN scale")
    theirs = Path(hf_hub_download(REPO, FILE))
    done = call("pull", "ternary-1.7b", "--update")
    assert done.returncode == 1 and str(path) in done.stderr and path.exists() and theirs.exists()


@pytest.mark.parametrize("name", ["ternary-1.7b", REPO, DEFAULT, f"{REPO}:PQ2_0"])
def test_another_file_never_replaces_one_that_has_left_the_repo(hub, command, name):
    path, before = hub.pulled(name), hub.held()
    hub.commit, hub.files = "d" * 40, {f"{REPO}/Other-PQ2_0.gguf": NEWER}
    done = call("pull", name, "--update")
    assert done.returncode == 1 and f"{FILE} has left" in done.stderr
    assert hub.held() == before and hub.pulled(name) == path


def test_a_substitute_stays_when_the_short_name_s_own_file_comes_back(hub, command):
    hub.files = {f"{REPO}/M-Q2_0.gguf": NEWER}
    substitute = hub.pulled("ternary-1.7b")
    assert hub.pulled("ternary-1.7b", "--update") == substitute
    hub.commit, hub.files[DEFAULT] = "d" * 40, DEMO.read_bytes()
    assert hub.pulled("ternary-1.7b", "--update").name == FILE and substitute.exists()


@pytest.mark.slow
def test_an_update_keeps_to_the_same_model_however_it_is_sharded(hub, command, folder, tmp_path):
    hub.publish("a/b", write_onnx(tmp_path / "onnx", TERNARY, 2).parents[1])
    hub.publish("a/c", folder())
    graph, single = hub.pulled("a/b"), hub.pulled("a/c") / "model.safetensors"
    hub.commit = "d" * 40
    del hub.files["a/c/model.safetensors"]
    for repo in ("a/b", "a/c"):
        hub.publish(repo, folder(shards=2))
    assert hub.pulled("a/b", "--update").name == graph.name
    assert (hub.pulled("a/c", "--update") / "part-1.safetensors").exists() and not single.exists()


@pytest.mark.parametrize("litter", [".DS_Store", "._main", f"._{FILE}", "Thumbs.db", "desktop.ini"])
def test_what_a_file_manager_leaves_in_the_cache_changes_nothing(hub, command, litter):
    hub.files["x/other/config.json"] = b"{}"
    hf_hub_download("x/other", "config.json")
    path = hub.pulled("ternary-1.7b")
    for place, _, _ in os.walk(hub.cache):
        Path(place, litter).write_bytes(b"\0\5\26\7\xff\xfe")
    assert hub.pulled(REPO) == path and len(hub.sent) == 2
    assert list(downloaded(command)) == ["ternary-1.7b"]

    hub.commit, hub.files[DEFAULT] = "d" * 40, NEWER
    assert hub.pulled("ternary-1.7b", "--update").read_bytes() == NEWER and not path.exists()
    assert freed(command, REPO) == len(NEWER)
    assert [repo.name for repo in hub.cache.glob("models--*")] == ["models--x--other"]


def test_looking_at_an_old_version_s_folder_does_not_make_it_the_latest(hub, command):
    old = Path(hf_hub_download(REPO, FILE))
    os.utime(old, (0, 0), follow_symlinks=False)
    hub.commit, hub.files[DEFAULT] = "d" * 40, NEWER
    new = hub.pulled("ternary-1.7b", "--update")
    hub.commit, hub.files[f"{REPO}/README.json"] = "e" * 40, b"{}"
    hf_hub_download(REPO, "README.json")
    old.with_name(".DS_Store").touch()
    assert hub.pulled("ternary-1.7b") == new


def test_rm_leaves_a_user_s_own_files_in_and_outside_the_cache(hub, command, tmp_path):
    link, own = hub.pulled("ternary-1.7b"), tmp_path / "mine.gguf"
    notes = link.parents[2] / "notes.txt"
    for path in (own, notes):
        path.write_bytes(NEWER)
    link.with_name("mine-Q2_0.gguf").symlink_to(own)
    assert freed(command, f"{REPO} --force") == SIZE
    assert not hub.held() and own.exists() and notes.exists()


@pytest.mark.filterwarnings("ignore:.*symlinks")
def test_a_download_without_links_leaves_a_blob_that_has_a_link(hub, command, monkeypatch):
    theirs = Path(hf_hub_download(REPO, FILE, revision="v1"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    hub.commit = "d" * 40
    assert hub.pulled("ternary-1.7b").read_bytes() == theirs.read_bytes()


def test_a_shell_offers_rm_only_what_is_downloaded(hub, command):
    hub.pulled("ternary-1.7b")
    words = {"COMP_WORDS": "bonsai-mlx rm t", "COMP_CWORD": "2"}
    assert hub.run(_BONSAI_MLX_COMPLETE="bash_complete", **words).stdout == "plain,ternary-1.7b\n"
