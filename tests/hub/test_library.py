"""`list`, `rm` and `pull --update`, in a cache that huggingface_hub's other users share."""

import fcntl
import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from bonsai_mlx import BonsaiError
from bonsai_mlx.hub.sources import DEMO
from tests.checkpoints import ROOT, TERNARY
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


def test_a_shell_offers_rm_only_what_is_downloaded(hub, command):
    hub.pulled("ternary-1.7b")
    words = {"COMP_WORDS": "bonsai-mlx rm t", "COMP_CWORD": "2"}
    assert hub.run(_BONSAI_MLX_COMPLETE="bash_complete", **words).stdout == "plain,ternary-1.7b\n"
