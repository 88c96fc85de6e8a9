"""Types that no kernel runs become Q8_0, and the user is told what that costs."""

import json
import re
from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import bonsai_mlx
from bonsai_mlx import ModelError
from bonsai_mlx.convert import convert
from bonsai_mlx.formats import matrix
from bonsai_mlx.formats.gguf.blocks import FOREIGN_TYPES
from bonsai_mlx.models.loading.opening import open_checkpoint
from tests.checkpoints import (
    CONFIG,
    GGUF_NAMES,
    UP,
    UP_NAME,
    random_weights,
    write_folder,
    write_gguf,
)
from tests.exports import quantize_with_mlx, write_mlx
from tests.helpers import assert_same_bits, run, token_ids

MADE = Path(__file__).with_name("made")
Q4_K_M, TYPES = MADE / "Q4_K_M.gguf", gguf.GGMLQuantizationType
WIDE = {"hidden_size": 256, "intermediate_size": 256}
SHAPE = {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_scaling": None,
    "vocab_size": 329,
}
IDS = token_ids(20, vocabulary=329)


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def through_q8_0(values):
    return gguf.dequantize(gguf.quantize(values, TYPES.Q8_0), TYPES.Q8_0)


def dequantized(tensor):
    if tensor.tensor_type != TYPES.Q1_0:  # The one type that the package cannot decode.
        return np.array(gguf.dequantize(tensor.data, tensor.tensor_type))
    blocks = np.array(tensor.data).reshape(len(tensor.data), -1, 18)
    signs = np.unpackbits(blocks[..., 2:], axis=-1, bitorder="little") * np.float32(2) - 1
    return (signs * blocks[..., :2].view("f2")).reshape(len(blocks), -1)


def assert_logits_of(path, weights, folder, shape):
    write_folder(folder, weights=weights, dtype="f32", **shape)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = oracle(torch.tensor([IDS])).logits[0].numpy()
    ours = bonsai_mlx.load(path, backend="cpu").logits(IDS)
    assert distance(ours, expected) < 0.03  # As for any packed model: activations are int8.
    assert_same_bits(ours, bonsai_mlx.load(path, backend="reference").logits(IDS))


@pytest.mark.parametrize("name", ["Q4_K_M", "Q4_0", "TQ2_0", "Q1_0"])
def test_what_llama_quantize_wrote_has_the_logits_of_its_weights(tmp_path, name):
    path, shape = MADE / f"{name}.gguf", SHAPE | WIDE | {"head_dim": 128}
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert stored["token_embd.weight"].tensor_type == TYPES.Q6_K
    weights = {
        key: dequantized(stored[GGUF_NAMES.get_name(key, try_suffixes=[".weight"])])
        for key in random_weights("dense", CONFIG | shape)
    }
    assert_logits_of(path, weights, tmp_path, shape)


@pytest.mark.parametrize("bits", [4, 8])
def test_what_mlx_lm_wrote_has_the_logits_of_its_weights(tmp_path, bits):
    path, weights = MADE / f"mlx-{bits}bit", {}
    stored = mx.load(str(path / "model.safetensors"))
    for name in (name for name in stored if name.endswith(".weight")):
        value, module = stored[name], name.removesuffix("weight")
        if value.ndim == 2:
            sides = (stored[module + side].astype(mx.float32) for side in ("scales", "biases"))
            value = mx.dequantize(value, *sides, 64, bits)
        weights[name] = np.array(value.astype(mx.float32))
    assert_logits_of(path, weights, tmp_path, SHAPE | {"intermediate_size": 128})


@pytest.mark.parametrize(("bits", "group"), [(2, 64), (3, 64), (4, 32), (5, 64), (6, 128), (8, 64)])
def test_each_mlx_width_is_the_q8_0_of_mlx_s_own_values(tmp_path, monkeypatch, bits, group):
    monkeypatch.setattr(matrix, "_CHUNK_WEIGHTS", 10_000)
    seen = quantize_with_mlx(write_folder(tmp_path, "dense"), group_size=group, bits=bits)
    found = open_checkpoint(tmp_path).matrix(UP_NAME).floats()
    np.testing.assert_array_equal(found, through_q8_0(seen[UP]))


def with_up_as(path, ggml_type, blocks):
    def edit(writer):
        info = writer.tensors[0][f"{UP_NAME}.weight"]
        info.dtype, info.tensor, info.nbytes = ggml_type, blocks, blocks.nbytes

    return write_gguf(path, random_weights("dense", CONFIG | WIDE), "f16", edit=edit, **WIDE)


@pytest.mark.parametrize("name", FOREIGN_TYPES.values())
def test_each_block_type_is_the_q8_0_of_its_values(tmp_path, monkeypatch, name):
    monkeypatch.setattr(matrix, "_CHUNK_WEIGHTS", 10_000)
    ggml_type, (group, size) = TYPES[name], gguf.GGML_QUANT_SIZES[TYPES[name]]
    blocks = np.random.default_rng(0).integers(256, size=(20_000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, ggml_type)).max(axis=1)
    blocks = np.resize(blocks[(peaks > 0.01) & (peaks < 100)], (256, 256 // group * size))
    values = gguf.dequantize(blocks, ggml_type)

    checkpoint = open_checkpoint(with_up_as(tmp_path / "m.gguf", ggml_type, blocks))
    found, exact = checkpoint.matrix(UP_NAME), name == "TQ1_0"
    assert checkpoint.tensors[UP_NAME].approximated != exact and found.qtype.low_bit == exact
    np.testing.assert_array_equal(found.floats(), values if exact else through_q8_0(values))
    assert found.rounding.error == pytest.approx(distance(found.floats(), values), rel=1e-3)


def test_rounding_does_not_hide_a_scale_that_is_not_finite(tmp_path):
    blocks = np.full((256, 144), 0x11, np.uint8)
    blocks[200, :2] = np.float16([np.inf]).view(np.uint8)
    with pytest.raises(ModelError, match=f"{UP_NAME} holds infinity"):
        bonsai_mlx.load(with_up_as(tmp_path / "m.gguf", TYPES.Q4_K, blocks))


def test_loading_says_once_what_the_rounding_cost(caplog):
    bonsai_mlx.load("demo")
    bonsai_mlx.load(MADE / "Q4_0.gguf").weight("token_embd")
    (line,) = [record.message for record in caplog.records if "became" in record.message]
    # 329 rows of 256 weights, which take 210 bytes in Q6_K and 272 in Q8_0.
    assert re.match(r"Q4_0: 1 matrix of Q6_K became Q8_0 \(69.1 kB to 89.5 kB\).* 0\.5\d%", line)


def test_a_2_bit_pack_reports_rounding_only_if_it_is_not_ternary(tmp_path, caplog):
    bonsai_mlx.load(write_mlx(tmp_path / "ternary", random_weights("ternary", CONFIG), 2))
    assert "became" not in caplog.text
    quantize_with_mlx(write_folder(tmp_path / "other", "dense"), group_size=64, bits=2)
    bonsai_mlx.load(tmp_path / "other")
    assert "MLX 2-bit became Q8_0" in caplog.text


def test_convert_reports_the_cost_and_keeps_the_logits(tmp_path, caplog):
    report = convert(Q4_K_M, tmp_path / "out.gguf", "q8_0")
    tensors = [tensor for tensor in gguf.GGUFReader(Q4_K_M).tensors if len(tensor.shape) == 2]
    cost, worst = (
        report.approximated,
        max(distance(through_q8_0(values), values) for values in map(dequantized, tensors)),
    )
    assert (cost.matrices, cost.layouts, cost.kinds) == (8, ["Q4_K", "Q6_K"], ["Q8_0"])
    assert cost.stored_size == sum(tensor.n_bytes for tensor in tensors)
    assert cost.size == sum(tensor.n_elements for tensor in tensors) * 34 // 32
    assert cost.error == pytest.approx(worst, rel=1e-3) and not caplog.text
    assert_same_bits(*(bonsai_mlx.load(path).logits(IDS) for path in (report.path, Q4_K_M)))


def test_the_commands_describe_such_files(tmp_path):
    done = run("convert", MADE / "Q1_0.gguf", tmp_path / "out.gguf", "--quant", "q1_0_g128")
    assert "Q6_K became Q8_0" in done.stdout
    assert "exactly" not in done.stdout and "as stored" not in done.stdout
    info = json.loads(run("info", Q4_K_M, "--json").stdout)
    assert (info["layout"], info["kind"]) == ("Q4_K", "Q8_0") and "llama.cpp" in info["engines"]
    info = json.loads(run("info", MADE / "mlx-4bit", "--json").stdout)
    assert info["bits_per_weight"] == pytest.approx(4.542, abs=0.001)  # As mlx-lm printed it.
