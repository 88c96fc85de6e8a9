"""The same weights give the same result, whatever format holds them."""

import json

import gguf
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, normalizers

import bonsai_mlx
from bonsai_mlx import InputError, ModelError
from bonsai_mlx.convert import convert
from bonsai_mlx.models.loading.opening import open_checkpoint
from tests import checkpoints
from tests.checkpoints import (
    CONFIG,
    EMBEDDING,
    GGUF_NAMES,
    TERNARY,
    UP,
    UP_NAME,
    random_weights,
    write_folder,
    write_gguf,
)
from tests.exports import (
    quantize_with_mlx,
    write_mlx,
    write_onnx,
)
from tests.helpers import assert_same_bits, logits, run

BITS = {"binary": 1, "ternary": 2}
PARTIAL_ROPE = checkpoints.YARN | {"partial_rotary_factor": 0.5}


@pytest.mark.parametrize("family", BITS)
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("write", "details"),
    [
        (write_mlx, {}),
        (write_mlx, {"group": 64}),
        (write_onnx, {}),
        (write_onnx, {"zero_points": "floats", "external": False}),
        (write_onnx, {"zero_points": "absent"}),
    ],
)
def test_an_export_runs_and_converts_with_the_same_logits(
    tmp_path, folder, family, tied, write, details
):
    weights = random_weights(family, CONFIG | {"tie_word_embeddings": tied})
    source = write(
        tmp_path / "modèle un", weights, BITS[family], tie_word_embeddings=tied, **details
    )
    expected = logits(folder(family, tie_word_embeddings=tied))
    assert_same_bits(logits(source), expected)
    report = convert(source, tmp_path / "out.gguf", "q1_0_g128" if family == "binary" else "pq2_0")
    assert_same_bits(logits(report.path), expected)
    converted = open_checkpoint(report.path)
    for name, value in weights.items():
        found = converted.matrix(GGUF_NAMES.get_name(name.removesuffix(".weight"))).floats()
        np.testing.assert_array_equal(found.reshape(value.shape), value)


def test_llama_cpp_s_tq2_0_gives_the_logits_of_its_weights(tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 512}
    weights = random_weights("ternary", CONFIG | shape)
    weights = {name: w if w.ndim == 1 else np.sign(w) / 16 for name, w in weights.items()}
    path = write_gguf(tmp_path / "model.gguf", weights, "tq2_0", **shape)
    assert_same_bits(logits(path), logits(write_folder(tmp_path / "f", weights=weights, **shape)))


def test_an_old_oxibonsai_file_opens_with_a_tokenizer_from_elsewhere(tmp_path, folder, caplog):
    def as_of_old(writer):
        keys = writer.kv_data[0]
        kept = {
            k.replace("qwen3.", "llm."): v
            for k, v in keys.items()
            if "token" not in k and "key_l" not in k
        }
        keys.clear()
        keys.update(kept)
        writer.add_string("general.quantization_version", "TQ2_0_G128")

    weights = TERNARY | {"lm_head.weight": TERNARY[EMBEDDING]}
    path = write_gguf(
        tmp_path / "old.gguf", weights, "tq2_0_g128", edit=as_of_old, rope_scaling=None
    )
    with pytest.raises(ModelError, match="--tokenizer"):
        bonsai_mlx.load(path)
    expected = logits(folder(rope_scaling=None))
    assert_same_bits(logits(path, tokenizer=folder() / "tokenizer.json"), expected)
    assert "YaRN is off" in caplog.text
    checkpoints.tokenizer().save(str(tmp_path / "tokenizer.json"))
    assert_same_bits(logits(path), expected)


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_rounding_while_loading_is_llama_cpp_s_rounding(tmp_path, folder, quant):
    expected = logits(write_gguf(tmp_path / "model.gguf", random_weights("dense", CONFIG), quant))
    assert_same_bits(logits(folder("dense"), quant=quant), expected)
    with pytest.raises(InputError, match="float weights"):
        bonsai_mlx.load(folder("ternary"), quant=quant)


def test_a_module_s_own_mlx_settings_fall_back_on_mlx_s_defaults(tmp_path):
    own = {UP.removesuffix(".weight"): {"bits": 2}}
    seen = quantize_with_mlx(write_folder(tmp_path, "dense"), group_size=128, bits=2, **own)
    checkpoint = open_checkpoint(tmp_path)
    q8_0 = gguf.GGMLQuantizationType.Q8_0  # These 2-bit weights are not ternary.
    for name, values in ((UP_NAME, seen[UP]), ("token_embd", seen[EMBEDDING])):
        expected = gguf.dequantize(gguf.quantize(values, q8_0), q8_0)
        np.testing.assert_array_equal(checkpoint.matrix(name).floats(), expected)


def test_an_mlx_folder_that_is_not_affine_is_refused_by_name(tmp_path):
    quantize_with_mlx(write_folder(tmp_path, "dense"), group_size=32, bits=4, mode="mxfp4")
    with pytest.raises(ModelError, match="MLX 4-bit mxfp4"):
        convert(tmp_path, tmp_path / "out.gguf", "q4_0")


def test_a_folder_that_transformers_saved_reads_as_it_does_there(tmp_path, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder())
    model.save_pretrained(tmp_path, max_shard_size="400KB")
    asked = {"bos_token": "<|endoftext|>", "add_bos_token": True}
    AutoTokenizer.from_pretrained(folder(), **asked).save_pretrained(tmp_path)
    assert_same_bits(logits(tmp_path), logits(folder()))
    ids = AutoTokenizer.from_pretrained(tmp_path).encode("Hi")
    assert ids[0] == checkpoints.tokenizer().token_to_id("<|endoftext|>")
    for source in (tmp_path, convert(tmp_path, tmp_path / "out.gguf", "pq2_0").path):
        vocabulary = open_checkpoint(source).vocabulary
        assert vocabulary.add_bos and vocabulary.bos_id == ids[0]


@pytest.mark.parametrize("architecture", ["qwen3", "llama"])
def test_a_head_size_that_is_left_out_is_what_transformers_takes_it_for(tmp_path, architecture):
    from transformers import AutoConfig

    config = CONFIG | {"model_type": architecture}
    del config["head_dim"]
    checkpoints.write_side_files(tmp_path, config)
    expected = AutoConfig.from_pretrained(tmp_path).head_dim
    write_folder(tmp_path, model_type=architecture, head_dim=expected)
    checkpoints.write_side_files(tmp_path, config)
    assert open_checkpoint(tmp_path).config.head_dim == expected


def _with_a_scalar(folder):
    path = write_folder(folder) / "model.safetensors"
    save_file(load_file(path) | {"input_scale": np.ones((), np.float32)}, path)
    return folder


def _lowercasing(folder):
    changed = Tokenizer.from_file(str(write_folder(folder) / "tokenizer.json"))
    changed.normalizer = normalizers.Lowercase()
    changed.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda d: write_folder(d, quantization_config={"quant_method": "fp8"}), "'fp8'"),
        (lambda d: write_folder(d, rope_scaling=PARTIAL_ROPE), "partial_rotary_factor"),
        (_with_a_scalar, r"input_scale has shape \[\]"),
        (_lowercasing, "normalizer"),
    ],
)
def test_a_sound_folder_that_is_not_supported_is_not_called_damaged(tmp_path, write, message):
    with pytest.raises(ModelError, match=f"{message}.* not supported"):
        bonsai_mlx.load(write(tmp_path))


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors", "model.onnx"])
def test_a_clone_without_git_lfs_is_told_what_to_run(tmp_path, name):
    checkpoints.write_side_files(tmp_path, CONFIG)
    (tmp_path / name).write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{0:064}\n"
    )
    with pytest.raises(ModelError, match="git lfs pull"):
        bonsai_mlx.load(tmp_path / name)


@pytest.mark.parametrize("location", ["../config.json", "/etc/hostname", "a/../../config.json"])
def test_no_path_in_a_file_leads_out_of_its_folder(tmp_path, location):
    path = write_onnx(tmp_path / "onnx", TERNARY, 2)
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location
    path.write_bytes(model.SerializeToString())
    sharded = write_folder(tmp_path / "sharded", shards=2)
    (sharded / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"x": location}})
    )
    for source in (path, sharded):
        with pytest.raises(ModelError, match="outside its folder"):
            bonsai_mlx.load(source)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_read_as_people_save_them(tmp_path, folder, encoding):
    source = write_folder(tmp_path)
    for path in [*source.glob("*.json"), source / "chat_template.jinja"]:
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_same_bits(logits(source), logits(folder()))
    assert open_checkpoint(source).vocabulary.chat_template == checkpoints.TEMPLATE


def test_info_tells_the_layout_the_zeros_and_the_memory(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", TERNARY, "q2_0_legacy")
    info = json.loads(run("info", path, "--context", 128, "--json").stdout)
    assert info["layout"] == "Q2_0_legacy"
    assert info["weights"] == sum(w.size for w in TERNARY.values())
    assert info["zero_share"] == pytest.approx(0.34, abs=0.01) and info["fits"]
    assert info["memory"] == pytest.approx(
        info["weights"] * 2.125 / 8 + 128 * 2 * 2 * 128 * 2, rel=0.03
    )
    assert "OxiBonsai" in run("info", path).stdout
