"""Reading GGUFs that another writer made."""

import json
import re

import gguf
import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx import ModelError
from bonsai_mlx.convert import convert
from bonsai_mlx.formats.gguf.header import read_header
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.opening import open_checkpoint
from tests import checkpoints
from tests.checkpoints import (
    CONFIG,
    GGUF_NAMES,
    LAYOUTS,
    PROSE,
    TERNARY,
    UP,
    UP_NAME,
    random_weights,
    tokenizer,
    write_gguf,
)
from tests.helpers import TIERS, assert_same_bits, logits, run


def up_blocks(writer):
    return writer.tensors[0][f"{UP_NAME}.weight"].tensor


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_told_by_its_contents_and_gives_its_weights(tmp_path, folder, layout):
    family = "binary" if layout == "q1_0" else "ternary"
    weights = random_weights(family, CONFIG)
    path = write_gguf(tmp_path / "model.gguf", weights, layout)

    checkpoint = open_checkpoint(path)
    assert checkpoint.tensors[UP_NAME].layout.lower() == layout
    for name, expected in weights.items():
        matrix = checkpoint.matrix(GGUF_NAMES.get_name(name.removesuffix(".weight")))
        np.testing.assert_array_equal(matrix.floats().reshape(expected.shape), expected)
        assert expected.ndim == 1 or matrix.qtype.low_bit
    assert_same_bits(logits(path), logits(folder(family)))


@pytest.mark.parametrize("layout", ["q8_0", "q4_0", "tq2_0", "f16", "bf16"])
def test_llama_cpp_s_own_types_read_as_the_gguf_package_reads_them(tmp_path, layout):
    changes = {"hidden_size": 256, "intermediate_size": 512}
    weights = random_weights("dense", CONFIG | changes)
    path = write_gguf(tmp_path / "model.gguf", weights, layout, **changes)
    ggml_type = gguf.GGMLQuantizationType[layout.upper()]
    expected = gguf.dequantize(gguf.quantize(weights[UP], ggml_type), ggml_type)
    np.testing.assert_array_equal(open_checkpoint(path).matrix(UP_NAME).floats(), expected)


@pytest.mark.parametrize(("factor", "qtype"), [(0, QuantType.TERNARY), (0.5, QuantType.INT8)])
def test_group_64_halves_merge_only_where_no_weight_changes(tmp_path, folder, factor, qtype):
    weights = TERNARY | {UP: TERNARY[UP].copy()}
    weights[UP][5, :64] *= factor
    path = write_gguf(tmp_path / "model.gguf", weights, "q2_0")
    matrix = open_checkpoint(path).matrix(UP_NAME)
    assert matrix.qtype is qtype
    np.testing.assert_array_equal(matrix.floats(), weights[UP])
    assert_same_bits(logits(path), logits(path, backend="reference"))


@pytest.mark.parametrize(("layout", "byte", "times"), [("pq2_0", 2, 2), ("tq2_0_g128", 0, 0)])
def test_code_three_means_what_the_layout_s_own_engine_takes_it_for(tmp_path, layout, byte, times):
    def edit(writer):
        up_blocks(writer)[0, 0, byte] |= 3
        if layout == "tq2_0_g128":
            writer.add_string("oxibonsai.quant_format", "TQ2_0_G128")

    path = write_gguf(tmp_path / "model.gguf", TERNARY, layout, edit=edit)
    expected = TERNARY[UP].copy()
    expected[0, 0] = times * np.abs(expected[0, :128]).max()
    np.testing.assert_array_equal(open_checkpoint(path).matrix(UP_NAME).floats(), expected)


def test_a_layout_that_cannot_be_told_can_be_named(tmp_path):
    def edit(writer):
        writer.tensors[0]["token_embd.weight"].tensor[0, 0, 1] |= -128  # A negative scale.

    path = write_gguf(tmp_path / "model.gguf", TERNARY, "q2_0_legacy", edit=edit)
    with pytest.raises(ModelError, match="--layout q2_0_legacy or tq2_0_g128"):
        open_checkpoint(path)
    matrix = open_checkpoint(path, layout="q2_0_legacy").matrix(UP_NAME)
    np.testing.assert_array_equal(matrix.floats(), TERNARY[UP])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cut", ["the end", "half", "the header"])
def test_a_truncated_file_is_refused_with_both_sizes(tmp_path, layout, cut):
    path = write_gguf(tmp_path / "model.gguf", TERNARY, layout)
    whole = path.stat().st_size
    size = {"the end": whole - 100, "half": whole // 2, "the header": 900}[cut]
    path.write_bytes(path.read_bytes()[:size])
    needed = "[0-9,]+" if cut == "the header" else f"{whole:,}"
    with pytest.raises(ModelError, match=f"incomplete: it needs {needed} bytes, but has {size:,}"):
        bonsai_mlx.load(path)


@pytest.mark.parametrize(
    "command",
    ["info -m", "generate Hi -m", "serve --port 0 -m", "convert --quant q2_0 --to out.gguf --from"],
)
@pytest.mark.slow
def test_every_command_refuses_a_truncated_file(tmp_path, command):
    path = write_gguf(tmp_path / "model.gguf", TERNARY, "pq2_0")
    data = path.read_bytes()
    for size in (len(data) - 100, len(data) // 2):
        path.write_bytes(data[:size])
        done = run(*command.split(), path, cwd=tmp_path)
        assert done.returncode == 1 and f"{len(data):,} bytes, but has {size:,}" in done.stderr
        assert list(tmp_path.iterdir()) == [path]


def _retyped(type_id):
    return lambda writer: setattr(writer.tensors[0][f"{UP_NAME}.weight"], "dtype", type_id)


@pytest.mark.parametrize(
    ("details", "message"),
    [
        ({"architecture": "qwen35moe"}, "mixture of experts"),
        ({"architecture": "qwen3moe"}, "mixture of experts"),
        ({"architecture": "clip"}, "mmproj file: the vision tower"),
        ({"architecture": "bonsai-image"}, "image model"),
        ({"edit": lambda w: w.add_uint32("prism.hadamard.seed", 1)}, "prism.hadamard.seed"),
        ({"edit": lambda w: w.add_expert_count(8)}, "mixture of experts"),
        ({"edit": _retyped(40)}, "type 40 .NVFP4.*Q1_0"),
        ({"edit": _retyped(15)}, "type 15 .Q8_K"),
        ({"edit": lambda w: w.add_tensor("blk.0.attn_q.bias", np.ones(256, "f4"))}, "attn_q.bias"),
        ({"order": "BIG"}, "big-endian"),
        ({"edit": lambda w: w.add_rope_scaling_factor(2), "rope_scaling": None}, "'linear'"),
        ({"edit": lambda w: w.add_rope_scaling_attn_factors(0.5)}, "attn_factor"),
        ({"edit": lambda w: w.add_rope_scaling_yarn_attn_factor(0.5)}, "yarn_attn_factor"),
        ({"edit": lambda w: w.add_rope_scaling_yarn_beta_fast(16)}, "beta_fast"),
    ],
)
def test_what_is_not_supported_is_named_and_not_called_damaged(tmp_path, details, message):
    with pytest.raises(ModelError, match=message) as caught:
        bonsai_mlx.load(write_gguf(tmp_path / "model.gguf", TERNARY, "pq2_0", **details))
    assert "support" in str(caught.value) and "again" not in str(caught.value)


@pytest.mark.parametrize(
    ("details", "line"),
    [
        ({"edit": _retyped(144)}, "type 144.*Q1_0, PQ2_0"),
        ({"architecture": "gemma3"}, "gemma3.*qwen3, qwen35, llama"),
    ],
)
def test_the_command_says_in_one_line_what_it_supports_instead(tmp_path, details, line):
    done = run("generate", "Hi", "-m", write_gguf(tmp_path / "m.gguf", TERNARY, "pq2_0", **details))
    assert done.returncode == 1 and re.fullmatch(f".*{line}.*\n", done.stderr)
    assert not re.search("download|damaged", done.stderr, re.IGNORECASE)


def test_what_the_format_allows_but_few_files_use_changes_nothing(tmp_path, folder):
    def edit(writer):
        writer.add_custom_alignment(256)
        writer.add_array("extra.nested", [[1, 2], [3]])
        writer.add_uint64("qwen3.block_count", 2)
        writer.add_rope_scaling_yarn_beta_fast(32)

    path = write_gguf(tmp_path / "model.gguf", TERNARY, "q2_0", edit=edit)
    assert_same_bits(logits(path), logits(folder()))


def test_a_qwen3_that_names_no_pre_tokenizer_splits_text_as_qwen_does(tmp_path):
    def edit(writer):
        del writer.kv_data[0]["tokenizer.ggml.pre"]

    model = bonsai_mlx.load(write_gguf(tmp_path / "model.gguf", TERNARY, "pq2_0", edit=edit))
    text = f"{PROSE} Cafe\u0301"
    assert model.tokenizer.encode(text) == tokenizer().encode(text).ids


def test_two_tensors_cannot_share_a_name(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", TERNARY, "pq2_0")
    path.write_bytes(path.read_bytes().replace(b"blk.1.attn_k.", b"blk.0.attn_k."))
    with pytest.raises(ModelError, match="two tensors with one name"):
        bonsai_mlx.load(path)


def test_a_scale_that_is_not_finite_is_refused(tmp_path):
    def edit(writer):
        up_blocks(writer)[9, 0, :2] = np.float16([np.inf]).view(np.int8)

    with pytest.raises(ModelError, match=f"{UP_NAME} holds infinity"):
        bonsai_mlx.load(write_gguf(tmp_path / "model.gguf", TERNARY, "pq2_0", edit=edit))


def test_a_file_whose_heads_outgrow_its_width_agrees_in_every_layout_and_tier(tmp_path):
    def fingerprint(path, backend="cpu"):
        model = bonsai_mlx.load(path, backend=backend)
        return model.generate("Hi", temperature=0, max_tokens=4, fingerprint=True).logits_sha256

    path, found, shape = tmp_path / "model.gguf", set(), {"hidden_size": 256, "head_dim": 128}
    weights = checkpoints.random_weights("ternary", checkpoints.CONFIG | shape)
    for layout in ("Q2_0", "Q2_0_legacy", "PQ2_0", "TQ2_0_g128"):
        write_gguf(path, weights, layout.lower(), **shape)
        info = json.loads(run("info", path, "--json").stdout)
        assert (info["layout"], info["config"]["head_dim"]) == (layout, 128)  # Not 256 / 4.
        found.add(fingerprint(path))
    converted = convert(path, tmp_path / "converted.gguf", "q2_0").path
    assert {fingerprint(converted, tier) for tier in TIERS} == found and len(found) == 1


@pytest.mark.parametrize(
    "odd", ["", "\0", "a\0", "\0" * 9, "a\0\0\0b", "é" * 128, "x" * 70_000], ids=len
)
@pytest.mark.parametrize("place", [0, 1, 2500, 4999])
def test_a_long_list_of_strings_may_hold_any_string(tmp_path, odd, place):
    texts = [f"{n}é" for n in range(5000)]
    texts[place] = odd
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "qwen3")
    writer.add_array("texts", texts)
    writer.add_string("after", "end")
    checkpoints.finish(writer)
    values = read_header(tmp_path / "m.gguf").fields.values
    assert (values["texts"], values["after"]) == (texts, "end")
