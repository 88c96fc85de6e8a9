"""Downloads, against a stand-in for the Hub on loopback."""

import json
import shutil
import sys
from types import ModuleType

import pytest
from huggingface_hub import constants

from bonsai_mlx import ModelError
from bonsai_mlx.hub import download
from bonsai_mlx.hub.sources import DEMO
from tests.checkpoints import TERNARY, write_folder
from tests.cli.inline import call
from tests.exports import write_onnx
from tests.hub.mock import DEFAULT, REPO

pytestmark = pytest.mark.usefixtures("command")

QUESTION, ANSWER = "What is 2 + 2?", "2 + 2 = 4.\n"


def test_the_default_model_is_fetched_once_and_then_needs_no_network(hub, monkeypatch):
    info = json.loads(call("info", "--json").stdout)
    assert (info["path"], info["size"], info["config"]["layers"]) == (None, 463_290_464, 28)
    assert hub.requests == 0

    done = hub.run("generate", QUESTION)
    assert done.stdout == ANSWER and "Downloading" in done.stderr and " kB)" in done.stderr
    hub.requests = 0
    assert hub.pulled("ternary-1.7b") and hub.requests == 0

    hub.stop()
    for offline, cause in ((False, "unreachable"), (True, "HF_HUB_OFFLINE")):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert call("generate", QUESTION).stdout == ANSWER
        done = call("pull", "bonsai-8b")
        (line,) = done.stderr.splitlines()
        assert done.returncode == 1 and cause in line and "--model demo" in line


def test_a_file_stays_cached_when_its_repo_gets_a_new_commit(hub):
    first = hub.pulled("ternary-1.7b")
    hub.commit, hub.files[f"{REPO}/other.gguf"] = "d" * 40, DEMO.read_bytes()
    hub.pulled(f"{REPO}/other.gguf")
    hub.stop()
    assert hub.pulled("ternary-1.7b") == first


@pytest.mark.parametrize(
    ("faults", "resumes"),
    [
        ("html", False),
        ("wrong", False),
        ("drop", True),
        ("drop html", True),  # As a hotel's sign-in page would come, once the connection is back.
        ("drop wrong", False),
    ],
)
def test_bad_downloads_are_not_kept_and_a_broken_one_resumes(hub, faults, resumes):
    for hub.fault in faults.split():
        done = call("pull", "ternary-1.7b")
        message = "status 403 (Forbidden)" if hub.fault == "drop" else "web page or is damaged"
        assert done.returncode == 1 and message in done.stderr
    hub.fault, hub.sent = None, []
    assert hub.pulled("ternary-1.7b").read_bytes() == hub.files[DEFAULT]
    assert hub.sent == [(DEFAULT, len(hub.files[DEFAULT]) // 2 if resumes else 0)]


@pytest.mark.parametrize("fault", ["flaky", "no ranges"])
def test_a_download_ends_whole_though_it_breaks_often_or_cannot_resume(hub, fault):
    hub.fault = "drop"
    assert call("pull", "ternary-1.7b").returncode == 1
    hub.fault = fault
    assert hub.pulled("ternary-1.7b").read_bytes() == hub.files[DEFAULT]


@pytest.mark.filterwarnings("ignore:.*symlinks")
def test_a_disk_without_links_holds_a_model_once_and_gives_it_all_back(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    path = hub.pulled("ternary-1.7b")
    assert hub.pulled("ternary-1.7b", "--update") == path and len(hub.sent) == 1
    assert hub.held() == {path: hub.files[DEFAULT]}
    assert call("rm", "ternary-1.7b").returncode == 0 and not hub.held()


def test_a_disk_without_locks_takes_a_download(hub, no_locks):
    hub.fault = "drop"
    assert "403" in call("pull", "ternary-1.7b").stderr
    assert call("rm", "ternary-1.7b").returncode == 0 and not hub.held()


def test_a_proxy_s_short_refusal_does_not_become_the_start_of_a_small_file(hub, folder):
    hub.publish("a/b", folder())
    hub.fault = "text"
    assert call("pull", "a/b").returncode == 1
    hub.fault = None
    assert (hub.pulled("a/b") / "config.json").read_bytes() == hub.files["a/b/config.json"]


def test_a_small_file_needs_no_content_length(hub, folder):
    hub.publish("a/b", folder())
    hub.fault = "no length"
    assert (hub.pulled("a/b") / "config.json").read_bytes() == hub.files["a/b/config.json"]


def test_only_the_files_that_are_needed_are_fetched(hub, tmp_path):
    wanted = hub.publish("a/shards", write_folder(tmp_path / "shards", shards=2))
    wanted |= hub.publish("a/onnx", write_onnx(tmp_path / "onnx", TERNARY, 2).parents[1])
    hub.files["a/ggufs/M-Q4_0.gguf"] = DEMO.read_bytes()
    spare = ["shards/README.md", "shards/onnx/model_q2.onnx", "onnx/onnx/model_q1.onnx"]
    spare += ["ggufs/M-F16.gguf", "ggufs/mtp-M-Q8_0.gguf"]
    hub.files |= {f"a/{name}": b"spare" for name in spare}
    paths = {repo: hub.pulled(repo) for repo in ("a/shards", "a/onnx", "a/ggufs")}
    assert {name for name, _ in hub.sent} == wanted | {"a/ggufs/M-Q4_0.gguf"}

    paths["a/onnx"].with_name("weights.data").unlink()  # As if only the graph had been fetched.
    hub.pulled("a/onnx")
    hub.stop()
    assert hub.pulled("a/shards") == paths["a/shards"] and hub.pulled("a/onnx") == paths["a/onnx"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a/gated", "it is gated"),
        ("my--org/model", "no such public repo"),
        ("a/missing", "no such public repo"),
        (f"{REPO}/other.gguf", "no such file"),
        ("bonsai-8", "short names are bonsai-1.7b, bonsai-4b, bonsai-8b"),
        ("https://example.invalid/a/b", "OWNER/REPO"),
    ],
)
def test_each_failure_has_its_own_message(name, message):
    done = call("generate", "-m", name, "Hi")
    assert done.returncode == 1 and message in done.stderr and "--model demo" in done.stderr


@pytest.mark.parametrize(
    ("size", "names"),
    [
        ("4B", "bonsai-4b, ternary-4b, bonsai2-4b"),
        ("1.7B", "bonsai-1.7b, ternary-1.7b"),
        ("8b", "bonsai-8b, ternary-8b"),
        ("27B", "bonsai-27b, ternary-27b, bonsai2-27b"),
        ("all", "bonsai-1.7b, bonsai-4b"),
    ],
)
@pytest.mark.parametrize("line", ["generate Hi", "info"])
def test_a_size_exported_for_prismml_s_demo_is_named_as_a_clash(hub, size, names, line):
    done = call(*line.split(), variables={"BONSAI_MODEL": size})
    assert done.returncode == 1 and hub.requests == 0
    assert all(words in done.stderr for words in ("Bonsai-demo", "BONSAI_MODEL", names))


def test_a_file_that_ends_early_is_not_kept_though_its_etag_is_no_checksum(hub, monkeypatch):
    monkeypatch.setattr("tests.hub.mock.git_id", lambda _: "opaque")
    hub.files["a/b/config.json"], hub.fault = b'{"model_type": "qwen3"}', "ends early"
    with pytest.raises(ModelError, match="damaged"):
        download.fetch("a/b", "config.json")
    assert not any(hub.held().values())


def test_a_rejected_token_is_named(hub):
    done = hub.run("generate", "Hi", HF_TOKEN="expired")
    assert done.returncode == 1 and "rejected your token" in done.stderr


def test_free_disk_is_checked_first(tmp_path, monkeypatch):
    too_big = download.RemoteFile(
        "a/b", "m.gguf", shutil.disk_usage(tmp_path).total + 1, "etag", "c"
    )
    monkeypatch.setattr(download.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(download, "_describe", lambda *_: too_big)
    with pytest.raises(ModelError, match=r"needs .* free"):
        download.fetch("a/b", "m.gguf")


def test_a_fault_in_the_code_is_not_blamed_on_the_network(monkeypatch):
    monkeypatch.setattr(download.hub, "get_hf_file_metadata", lambda: None)
    with pytest.raises(ModelError, match=r"TypeError.*argument") as caught:
        download.fetch(REPO, "config.json")
    assert "unreachable" not in str(caught.value)
    assert isinstance(caught.value.__cause__, TypeError)


def test_a_library_that_lacks_a_helper_of_its_utils_is_named(hub, monkeypatch):
    hub.files = {f"{REPO}/m.gguf": DEMO.read_bytes()}
    download.fetch(REPO, "m.gguf")  # The library itself imports what it needs.
    hub.files[f"{REPO}/other.gguf"] = b"other"
    monkeypatch.setitem(sys.modules, "huggingface_hub.utils", ModuleType("huggingface_hub.utils"))
    with pytest.raises(ModelError, match=r"huggingface_hub .* Install version"):
        download.fetch(REPO, "other.gguf")
