"""Which of a folder's files are the model: lone and split GGUFs, and adapters beside weights."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import bonsai_mlx
from bonsai_mlx import ModelError
from bonsai_mlx.convert import convert
from bonsai_mlx.hub.sources import locate_pack
from tests.checkpoints import CONFIG, LAYOUTS, TERNARY, finish, write_folder, write_gguf
from tests.exports import write_onnx
from tests.helpers import assert_same_bits, logits

LORA = np.ones((4, 128), np.float32)
APPLE_DOUBLE = b"\0\5\26\7"


def write_shards(folder, layout="q2_0", tensors=9, **split):
    write_gguf(folder / "m.gguf", TERNARY, layout, split={"split_max_tensors": tensors, **split})
    return sorted(folder.glob("m-*.gguf"))


def write_other_gguf(path, architecture, file_type):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(file_type)
    writer.add_tensor("blk.0.attn_q.weight.lora_a", LORA)
    finish(writer)
    return path


def write_adapter(folder, name):
    folder.mkdir(exist_ok=True)
    if name.endswith(".gguf"):
        return write_other_gguf(folder / name, "qwen3", "adapter")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4}))
    save_file({"base_model.model.model.layers.0.mlp.up_proj.lora_A.weight": LORA}, folder / name)
    return folder / name


@pytest.mark.parametrize("layout", sorted(LAYOUTS.keys() - {"q1_0"}))
@pytest.mark.parametrize(
    "split",
    [{}, pytest.param({"tensors": 1}, marks=pytest.mark.slow), {"small_first_shard": True}],
    ids=str,
)
def test_a_split_gguf_opens_by_any_shard_or_by_its_folder(tmp_path, folder, layout, split):
    first, *_, last = write_shards(tmp_path, layout, **split)
    for source in (first, last, tmp_path):
        assert_same_bits(logits(source, 3), logits(folder(), 3))
    assert bonsai_mlx.load(last).name == "m"


@pytest.mark.parametrize("lost", range(3))
def test_a_shard_that_is_cut_short_or_missing_is_named(tmp_path, lost):
    shards = write_shards(tmp_path)
    shards[lost].write_bytes(shards[lost].read_bytes()[:-100])
    with pytest.raises(ModelError, match=f"{shards[lost].name} is incomplete"):
        bonsai_mlx.load(tmp_path)
    shards[lost].unlink()
    for source in (tmp_path, shards[lost - 1]):
        with pytest.raises(ModelError, match=f"{shards[lost].name} is missing"):
            bonsai_mlx.load(source)


def test_a_shard_in_the_wrong_place_or_under_another_name_is_refused(tmp_path):
    first, second, third = write_shards(tmp_path)
    third.write_bytes(second.read_bytes())
    with pytest.raises(ModelError, match=f"{third.name} is not shard 3 of 3"):
        bonsai_mlx.load(first)
    with pytest.raises(ModelError, match=r"shard 2 of 3.*00002-of-00003"):
        bonsai_mlx.load(second.rename(tmp_path / "renamed.gguf"))


def test_a_folder_s_one_gguf_opens_whatever_lies_beside_it(tmp_path, folder):
    write_gguf(tmp_path / "Model.GGUF", TERNARY, "pq2_0")
    write_other_gguf(tmp_path / "eyes.gguf", "clip", "mmproj")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone"}}')
    for name in ("._Model.gguf", "._model.safetensors", "._model.onnx", "mmproj-F16.gguf"):
        (tmp_path / name).write_bytes(APPLE_DOUBLE)
    assert_same_bits(logits(tmp_path), logits(folder()))

    write_gguf(tmp_path / "second.gguf", TERNARY, "q2_0")
    with pytest.raises(ModelError, match=r"several models.*Model.GGUF, second.gguf"):
        bonsai_mlx.load(tmp_path)


def test_a_folder_s_one_graph_opens_beside_macos_s_metadata(tmp_path, folder):
    graph = write_onnx(tmp_path, TERNARY, 2)
    graph.with_name(f"._{graph.name}").write_bytes(APPLE_DOUBLE)
    assert_same_bits(logits(tmp_path), logits(folder()))


def test_naming_other_weights_does_not_run_those_beside_them(tmp_path, folder):
    write_folder(tmp_path)
    assert_same_bits(logits(tmp_path / "model.safetensors"), logits(folder()))
    save_file(TERNARY, tmp_path / "model-tuned.safetensors")
    with pytest.raises(ModelError, match=r"model-tuned.safetensors is not"):
        bonsai_mlx.load(tmp_path / "model-tuned.safetensors")


@pytest.mark.parametrize(
    "name", ["adapter_model.safetensors", "adapters.safetensors", "pirate.gguf"]
)
@pytest.mark.parametrize("beside", ["safetensors", "gguf", "onnx", "nothing"])
def test_an_adapter_is_refused_by_name_wherever_it_would_be_ignored(tmp_path, name, beside):
    source = tmp_path / "source"
    adapter = write_adapter(source, name)
    if beside == "safetensors":
        write_folder(source)
    elif beside == "gguf":
        write_gguf(source / "m.gguf", TERNARY, "pq2_0")
    elif beside == "onnx":
        write_onnx(source, TERNARY, 2)
    for named in (source, adapter):
        for use in (bonsai_mlx.load, lambda model: convert(model, tmp_path / "out", "pq2_0")):
            with pytest.raises(ModelError, match=f"LoRA adapter.*{name}"):
                use(named)


def test_a_gguf_that_is_named_itself_runs_beside_an_adapter(tmp_path, folder):
    write_adapter(tmp_path, "adapter_model.safetensors")
    assert_same_bits(logits(write_gguf(tmp_path / "m.gguf", TERNARY, "pq2_0")), logits(folder()))


def test_an_adapter_in_an_image_model_s_folder_is_refused(tmp_path):
    for name in ("model_index.json", "pytorch_lora_weights.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(ModelError, match=r"LoRA adapter.*pytorch_lora_weights"):
        locate_pack(tmp_path)
