"""Names as model cards print them and browsers copy them: quantization tags and Hub URLs."""

import json

import pytest

from bonsai_mlx.hub.sources import DEMO
from tests.checkpoints import ROOT, TERNARY, write_gguf
from tests.cli.inline import call
from tests.helpers import assert_same_bits, logits

pytestmark = pytest.mark.usefixtures("command")

OTHER = (ROOT / "tests/stored/pq2_0.gguf").read_bytes()
QUANTS = ["PQ2_0", "Q2_0", "Q2_0_g64", "Q2_0-mtp", "PQ2_0-MTP-Q8_0", "BF16", "mmproj-Q8_0"]
SITE = "https://huggingface.co"


@pytest.fixture(autouse=True)
def published(hub):
    hub.files = {f"a/b/M-{quant}.gguf": DEMO.read_bytes() + quant.encode() for quant in QUANTS}
    hub.files |= {"a/b/._M-Q2_0.gguf": b"litter", "a/b/small one/m.q4_0.gguf": OTHER}


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("a/b:Q2_0", "M-Q2_0.gguf"),
        ("a/b:q2_0", "M-Q2_0.gguf"),
        ("a/b:Q2_0_G64", "M-Q2_0_g64.gguf"),
        ("a/b:Q4_0", "small one/m.q4_0.gguf"),
        ("a/b:pq2_0-mtp-q8_0", "M-PQ2_0-MTP-Q8_0.gguf"),
        ("a/b:M-Q2_0.gguf", "M-Q2_0.gguf"),
        ("a/b:latest", "M-PQ2_0.gguf"),
        ("hf.co/a/b", "M-PQ2_0.gguf"),
        ("hf.co/a/b:Q2_0", "M-Q2_0.gguf"),
        ("hf.co/a/b/M-Q2_0.gguf", "M-Q2_0.gguf"),
        ("huggingface.co/a/b:BF16", "M-BF16.gguf"),
        ("hf://a/b/M-Q2_0.gguf", "M-Q2_0.gguf"),
        ("https://www.huggingface.co/a/b/", "M-PQ2_0.gguf"),
        (f"{SITE}/a/b:Q2_0", "M-Q2_0.gguf"),
        (f"{SITE}/a/b#usage", "M-PQ2_0.gguf"),
        (f"{SITE}/a/b/tree/main", "M-PQ2_0.gguf"),
        (f"{SITE}/a/b/blob/main/README.md", "M-PQ2_0.gguf"),
        (f"{SITE}/a/b/tree/main/small%20one", "small one/m.q4_0.gguf"),
        (f"{SITE}/a/b/blob/main/M-Q2_0.gguf", "M-Q2_0.gguf"),
        (f"{SITE}/a/b/resolve/main/M-Q2_0.gguf?download=true", "M-Q2_0.gguf"),
        (f"{SITE}/a/b?show_file_info=M-Q2_0.gguf", "M-Q2_0.gguf"),
        ("ENDPOINT/a/b/resolve/main/M-Q2_0.gguf", "M-Q2_0.gguf"),
    ],
)
def test_a_name_fetches_its_one_file_and_then_needs_no_network(hub, name, file):
    name = name.replace("ENDPOINT", hub.variables["HF_ENDPOINT"])
    path = hub.pulled(name)
    assert hub.sent == [(f"a/b/{file}", 0)] and path.read_bytes() == hub.files[f"a/b/{file}"]
    hub.stop()
    assert hub.pulled(name) == path
    models = json.loads(call("list", "--json").stdout)["models"]
    (listed,) = (model["name"] for model in models if model["downloaded"])
    assert hub.pulled(listed) == path
    assert call("rm", name).returncode == 0 and not hub.held()


def test_each_command_takes_a_tag_and_rm_deletes_only_that_file(hub, tmp_path):
    name, other = "hf.co/a/b:Q2_0", hub.pulled("a/b:PQ2_0")
    assert call("run", name, "What is 2 + 2?").stdout == "2 + 2 = 4.\n"
    assert json.loads(call("info", name, "--json").stdout)["name"] == "M-Q2_0"
    assert call("convert", name, tmp_path / "out.gguf", "--quant", "q2_0").returncode == 0
    assert call("rm", name).returncode == 0 and other.exists() and len(hub.held()) == 2
    assert call("rm", name).returncode == 1 and other.exists()


def test_a_name_with_a_tag_is_taken_neither_for_a_folder_nor_for_a_prompt(hub, tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    done = call("generate", "hf.co/a/b:Q2_0")
    assert done.returncode == 2 and "-m hf.co/a/b:Q2_0" in done.stderr and hub.requests == 0
    assert call("pull", "a/b:Q2_0", cwd=tmp_path).stdout.endswith("/M-Q2_0.gguf\n")


def test_rm_finds_an_unfinished_download_by_its_tag(hub):
    hub.fault = "drop"
    assert call("pull", "a/b:Q2_0").returncode == call("rm", "a/b:PQ2_0").returncode == 1
    assert call("rm", "a/b:Q2_0").returncode == 0 and not hub.held()


def test_a_tag_may_stand_inside_a_file_s_name_but_a_cached_near_miss_is_not_taken(hub):
    hub.pulled("a/b:Q2_0_g64")
    assert hub.pulled("a/b:Q2_0").name == "M-Q2_0.gguf"
    hub.files = {"a/c/M-Q2_0_g64.gguf": OTHER, "a/c/M-TQ2_0.gguf": b""}
    path = hub.pulled("a/c:Q2_0")
    hub.stop()
    assert path.name == "M-Q2_0_g64.gguf" and hub.pulled("a/c:q2_0") == path


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a/b:F16", ["F16", "M-BF16.gguf"]),
        ("a/b:Q8_0", ["Q8_0", "M-Q2_0.gguf"]),  # Neither the vision tower nor a draft layer's type.
        ("a/two:Q2_0", ["A-Q2_0.gguf", "B-Q2_0.gguf"]),
        (f"{SITE}/a/b/tree/main/missing", ["missing"]),
        (f"{SITE}/datasets/a/b", ["OWNER/REPO"]),
        (f"{SITE}/a/b/blob/main/../../m.gguf", ["OWNER/REPO"]),
        ("hf://a/b@../m.gguf", ["OWNER/REPO"]),
    ],
)
def test_a_name_that_fits_no_file_or_several_downloads_nothing(hub, name, words):
    hub.files |= {"a/two/A-Q2_0.gguf": OTHER, "a/two/B-Q2_0.gguf": OTHER}
    done = call("pull", name)
    assert done.returncode == 1 and all(word in done.stderr for word in words) and not hub.sent


@pytest.mark.parametrize("revision", ["v1", "e" * 40])
@pytest.mark.parametrize("route", ["blob/{}/M-Q2_0.gguf", "tree/{}"])
def test_a_url_of_another_revision_is_kept_apart_from_the_main_branch(hub, revision, route):
    hub.branches["v1"] = "e" * 40, {"a/b/M-Q2_0.gguf": OTHER}
    name = f"{SITE}/a/b/{route.format(revision)}"
    hub.pulled("a/b:BF16")
    path, main = hub.pulled(name), hub.pulled("a/b:Q2_0")
    assert (path.read_bytes(), main.read_bytes()) == (OTHER, hub.files["a/b/M-Q2_0.gguf"])
    assert hub.pulled(name, "--update") == path and hub.pulled("a/b:Q2_0", "--update") == main
    hub.stop()
    models = json.loads(call("list", "--json").stdout)["models"]
    (listed,) = (model["name"] for model in models if model["path"] == str(path))
    assert hub.pulled(name) == hub.pulled(listed) == path
    assert call("rm", listed).returncode == 0 and main.exists() and not path.exists()


@pytest.mark.parametrize("name", ["a/s", "a/s:Q2_0", "a/s/Q2_0/M-Q2_0-00002-of-00003.gguf"])
def test_a_split_gguf_is_downloaded_listed_and_removed_as_one_model(hub, tmp_path, folder, name):
    (shards := tmp_path / "shards").mkdir()
    write_gguf(shards / "M-Q2_0.gguf", TERNARY, "q2_0", split={"split_max_tensors": 9})
    names = hub.publish("a/s/Q2_0", shards)
    hub.files["a/s/M-F16.gguf"] = OTHER
    for missing in sorted(names):
        data = hub.files.pop(missing)
        assert missing in call("pull", name).stderr and not hub.sent
        hub.files[missing] = data

    assert_same_bits(logits(name), logits(folder()))
    hub.stop()
    models = json.loads(call("list", "--json").stdout)["models"]
    size = sum(len(hub.files[shard]) for shard in names)
    assert [(m["name"], m["size"]) for m in models if m["downloaded"]] == [(min(names), size)]
    assert json.loads(call("info", name, "--json").stdout)["size"] == size
    assert call("rm", name).returncode == 0 and not hub.held()


@pytest.mark.parametrize("with_weights", [True, False])
def test_a_repo_with_an_adapter_is_refused_before_any_download(hub, folder, with_weights):
    hub.files |= {"a/c/adapter_config.json": b"{}", "a/c/adapter_model.safetensors": b"lora"}
    if with_weights:
        hub.publish("a/c", folder())
    done = call("generate", "-m", "a/c", "Hi")
    assert done.returncode == 1 and "adapter_model.safetensors" in done.stderr and not hub.sent
