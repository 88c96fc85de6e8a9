"""One set of weights gives one result, whatever holds it."""

import json

import gguf
import mlx.core as mx
import numpy as np
import onnx
import pytest
from bonsai_mlx.convert import convert

import bonsai_mlx
from bonsai_mlx import InputError, ModelError
from bonsai_mlx.formats.sources import open_checkpoint
from tests import checkpoints
from tests.checkpoints import CONFIG, random_weights, write_folder, write_gguf
from tests.exports import write_mlx, write_onnx
from tests.helpers import assert_same_bits, logits, run

BITS = {"binary": 1, "ternary": 2}
TERNARY = random_weights("ternary", CONFIG)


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

    weights = TERNARY | {"lm_head.weight": TERNARY["model.embed_tokens.weight"]}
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
    with pytest.raises(InputError, match="dense models"):
        bonsai_mlx.load(folder("ternary"), quant=quant)


def test_a_four_bit_mlx_folder_is_refused_by_name(tmp_path):
    source = write_folder(tmp_path, "dense", quantization={"group_size": 64, "bits": 4})
    tensors = mx.load(str(source / "model.safetensors"))
    packed = mx.quantize(tensors["model.embed_tokens.weight"], 64, 4)
    mx.eval(tensors, packed)
    tensors |= {
        f"model.embed_tokens.{n}": a
        for n, a in zip(("weight", "scales", "biases"), packed, strict=True)
    }
    mx.save_safetensors(str(source / "model.safetensors"), tensors)
    with pytest.raises(ModelError, match="MLX 4-bit"):
        bonsai_mlx.load(source)


@pytest.mark.parametrize("location", ["../config.json", "/etc/hostname", "a/../../config.json"])
def test_no_path_in_a_file_leads_out_of_its_folder(tmp_path, location):
    path = write_onnx(tmp_path / "onnx", TERNARY, 2)
    model = onnx.load(path, load_external_data=False)
    for entry in (
        e for t in model.graph.initializer for e in t.external_data if e.key == "location"
    ):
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
    assert (info["layout"], info["weights"]) == (
        "Q2_0_legacy",
        sum(w.size for w in TERNARY.values()),
    )
    assert info["zero_share"] == pytest.approx(0.34, abs=0.01) and info["fits"]
    assert info["memory"] == pytest.approx(
        info["weights"] * 2.125 / 8 + 128 * 2 * 2 * 128 * 2, rel=0.03
    )
    assert "OxiBonsai" in run("info", path).stdout


def test_the_gguf_package_reads_our_q4_0(tmp_path, folder):
    path = convert(folder("dense"), tmp_path / "out.gguf", "q4_0").path
    tensor = next(t for t in gguf.GGUFReader(path).tensors if t.name == "blk.1.ffn_down.weight")
    ours = open_checkpoint(path).matrix("blk.1.ffn_down").floats()
    np.testing.assert_array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), ours)
