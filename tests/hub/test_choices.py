"""Which files a name downloads."""

from pathlib import Path

import pytest

from bonsai_mlx import ModelError
from bonsai_mlx.hub import sources
from bonsai_mlx.hub.sources import DEMO
from tests.checkpoints import ROOT
from tests.hub.mock import DEFAULT, REPO

NEVER = ["mmproj-Q8_0", "mmproj-BF16", "DFlash2-Q8_0", "dspark-Q4_0", "F16", "BF16"]
PACK = {
    "model_index.json": True,
    "manifest.json": False,
    "README.md": False,
    "runtime/pipeline.py": False,
    "transformer-packed-mflux/config.json": True,
    "transformer-packed-mflux/quantization_config.json": True,
    "transformer-packed-mflux/diffusion_pytorch_model.safetensors": True,
    "text_encoder-mlx-4bit/config.json": True,
    "text_encoder-mlx-4bit/model.safetensors": True,
    "text_encoder-mlx-4bit/tokenizer.json": False,
    "vae/config.json": True,
    "vae/diffusion_pytorch_model.safetensors": True,
    "tokenizer/tokenizer.json": True,
    "tokenizer/vocab.json": False,
}


def sent(hub):
    return {name for name, _ in hub.sent}


@pytest.mark.parametrize(
    ("name", "repo", "taken"),
    [
        ("bonsai2-2b", "Ternary-Bonsai-2-2B-gguf", "PTQ1_0"),
        ("bonsai2-4b", "Ternary-Bonsai-2-4B-gguf", "PTQ1_0"),
        ("bonsai2-9b", "Ternary-Bonsai-2-9B-gguf", "PTQ1_0"),
        ("bonsai2-27b", "Ternary-Bonsai-2-27B-gguf", "PTQ1_0"),
        ("bonsai2.5-27b", "Ternary-Bonsai-2.5-27B-GGUF", "PTQ1_0"),
        ("prism-ml/Ternary-Bonsai-2.5-27B-GGUF", "Ternary-Bonsai-2.5-27B-GGUF", "PTQ1_0"),
        ("bonsai2-4b-mtp", "Ternary-Bonsai-2-4B-gguf", "PQ2_0-MTP-Q8_0"),
        ("bonsai2-9b-mtp", "Ternary-Bonsai-2-9B-gguf", "PQ2_0-MTP-Q8_0"),
        ("bonsai2.5-27b-mtp", "Ternary-Bonsai-2.5-27B-GGUF", "PTQ1_0-mtp"),
        ("bonsai-27b", "Bonsai-27B-gguf", "Q1_0"),
        ("ternary-27b", "Ternary-Bonsai-27B-gguf", "PQ2_0"),
    ],
)
def test_a_hybrid_s_name_downloads_one_file(hub, command, name, repo, taken):
    quants = [*NEVER, "Q2_0", "PQ2_0", "PQ2_0-MTP-Q8_0", "PTQ1_0-mtp", "PTQ1_0", "Q1_0"]
    start = f"prism-ml/{repo}/{repo.rpartition('-')[0]}"
    hub.files = {f"{start}-{quant}.gguf": DEMO.read_bytes() for quant in quants}
    command(f"pull {name}")
    assert sent(hub) == {f"{start}-{taken}.gguf"}


def test_a_draft_layer_is_had_from_a_file_that_has_one(hub, command):
    repo = "prism-ml/Ternary-Bonsai-2.5-27B-GGUF"
    names = {"Bonsai2.5-27B": "bonsai2.5-27b-mtp", repo: "bonsai2.5-27b-mtp"}
    names |= {name: name for name in ("bonsai2-2b", "bonsai2-4b-mtp", f"{repo}/M.gguf")}
    assert {name: sources.with_draft_layer(name) for name in names} == names

    quants = ["PTQ1_0", "Q2_0-mtp", "PQ2_0-mtp"]  # The short name's own file has left.
    hub.files = {f"{repo}/M-{quant}.gguf": DEMO.read_bytes() for quant in quants}
    command("pull bonsai2.5-27b-mtp")
    assert sent(hub) == {f"{repo}/M-PQ2_0-mtp.gguf"}


@pytest.mark.parametrize("below", ["", "/cpu/int4"])
def test_an_onnxruntime_genai_folder_needs_no_config_json(hub, command, below):
    start = f"a/b{below}"
    wanted = hub.publish(start, ROOT / "tests/formats/made/onnx/int4")
    settings = hub.files[f"{start}/genai_config.json"]
    hub.files[f"{start}/genai_config.json"] = settings.replace(b'"qwen3"', b'"phi3"')
    with pytest.raises(ModelError, match="phi3"):
        command("pull a/b")
    assert sent(hub) == {f"{start}/genai_config.json"}

    hub.commit, hub.files[f"{start}/genai_config.json"] = "d" * 40, settings
    path = command("pull a/b").stdout
    hub.stop()
    assert sent(hub) == wanted and command("pull a/b").stdout == path
    command("rm a/b")
    assert not hub.held()


@pytest.mark.parametrize(
    ("left", "taken"),
    [
        (["Q2_0", "Q2_0_g64"], "Q2_0_g64"),
        (["PQ2_0-MTP-Q8_0", "Q2_0"], "PQ2_0-MTP-Q8_0"),
        (["Q2_0-mtp", "Q2_0", "Q8_0"], "Q2_0"),
        (["renamed"], "renamed"),
    ],
)
def test_if_a_short_name_s_file_has_left_the_best_other_takes_its_place(hub, command, left, taken):
    hub.files = {f"{REPO}/M-{quant}.gguf": DEMO.read_bytes() for quant in [*NEVER, *left]}
    path = command("pull ternary-1.7b").stdout
    assert sent(hub) == {f"{REPO}/M-{taken}.gguf"}
    hub.stop()
    assert command("pull ternary-1.7b").stdout == path
    command("rm ternary-1.7b")
    assert not hub.held()


def test_floats_a_projector_or_a_drafter_never_take_its_place(hub, command):
    hub.files = {f"{REPO}/M-{quant}.gguf": DEMO.read_bytes() for quant in NEVER}
    with pytest.raises(ModelError, match="has left"):
        command("pull ternary-1.7b")
    assert not hub.sent


def test_a_repo_s_other_file_in_the_cache_does_not_pass_for_the_short_name_s(hub, command):
    hub.files[f"{REPO}/M-Q8_0.gguf"] = (ROOT / "tests/stored/q8_0.gguf").read_bytes()
    command(f"pull {REPO}/M-Q8_0.gguf")
    assert Path(command("pull ternary-1.7b").stdout.strip()).read_bytes() == hub.files[DEFAULT]


def test_a_pack_s_code_and_spare_weights_stay_on_the_hub(hub, command, folder):
    wanted = hub.publish("a/b", folder())
    spare = ["runtime/model.py", "runtime/config.json", "mtp/model.safetensors", "model.py"]
    hub.files |= {f"a/b/{name}": b"spare" for name in spare}
    command("pull a/b")
    assert sent(hub) == wanted


@pytest.mark.parametrize(
    ("name", "repo"),
    [
        ("image-ternary", "prism-ml/bonsai-image-ternary-4B-mlx-2bit"),
        ("image-1bit", "prism-ml/bonsai-image-binary-4B-mlx-1bit"),
        ("a/copy", "a/copy"),
    ],
)
def test_an_image_model_is_the_needed_parts_of_its_pack(hub, command, name, repo):
    hub.files |= {f"{repo}/{file}": file.encode() for file in PACK}
    with pytest.raises(ModelError, match="image"):
        command(f"generate -m {name} Hi")
    assert sent(hub) <= {"a/copy/model_index.json"}

    folder = sources.locate_pack(name)
    assert sent(hub) == {f"{repo}/{file}" for file, needed in PACK.items() if needed}
    (folder / "vae/config.json").unlink()
    assert command(f"pull {name}").stdout == f"{folder}\n" and (folder / "vae/config.json").exists()
    hub.stop()
    assert sources.locate_pack(name) == folder
    command(f"rm {name}")
    assert not hub.held()


def test_an_image_is_not_asked_of_a_language_model_or_of_another_kind_of_pack(hub, command):
    hub.files |= {"a/b/model_index.json": b"{}", "a/b/tokenizer/tokenizer.json": b"{}"}
    for name, message in (("ternary-1.7b", "image-ternary"), ("a/b", "text_encoder-mlx-4bit")):
        with pytest.raises(ModelError, match=message):
            sources.locate_pack(name)
    assert sent(hub) == {"a/b/model_index.json"}
