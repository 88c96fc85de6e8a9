"""Reading GGUFs that another writer made."""

import json
import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx import ModelError
from bonsai_mlx.formats.catalog import SHAPES
from bonsai_mlx.formats.config import Yarn
from bonsai_mlx.formats.gguf import _restore_yarn
from bonsai_mlx.formats.matrix import Kind
from bonsai_mlx.formats.sources import open_checkpoint
from tests.checkpoints import CONFIG, GGUF_NAMES, LAYOUTS, random_weights, write_gguf
from tests.helpers import SHARED, assert_same_bits, logits, needs_shared, run

TERNARY = random_weights("ternary", CONFIG)
UP, UP_NAME = "model.layers.0.mlp.up_proj.weight", "blk.0.ffn_up"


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
        assert expected.ndim == 1 or matrix.kind.low_bit
    assert_same_bits(logits(path), logits(folder(family)))


@pytest.mark.parametrize("layout", ["q8_0", "q4_0", "tq2_0", "f16", "bf16"])
def test_llama_cpp_s_own_types_read_as_the_gguf_package_reads_them(tmp_path, layout):
    changes = {"hidden_size": 256, "intermediate_size": 512}
    weights = random_weights("dense", CONFIG | changes)
    path = write_gguf(tmp_path / "model.gguf", weights, layout, **changes)
    kind = gguf.GGMLQuantizationType[layout.upper()]
    expected = gguf.dequantize(gguf.quantize(weights[UP], kind), kind)
    np.testing.assert_array_equal(open_checkpoint(path).matrix(UP_NAME).floats(), expected)


@pytest.mark.parametrize(("factor", "kind"), [(0, Kind.TERNARY), (0.5, Kind.INT8)])
def test_group_64_halves_merge_only_where_no_weight_changes(tmp_path, folder, factor, kind):
    weights = TERNARY | {UP: TERNARY[UP].copy()}
    weights[UP][5, :64] *= factor
    path = write_gguf(tmp_path / "model.gguf", weights, "q2_0")
    matrix = open_checkpoint(path).matrix(UP_NAME)
    assert matrix.kind is kind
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
@pytest.mark.parametrize("keep", [lambda size: size - 100, lambda size: size // 2, lambda _: 900])
def test_a_truncated_file_is_refused_with_both_sizes(tmp_path, layout, keep):
    path = write_gguf(tmp_path / "model.gguf", TERNARY, layout)
    size = keep(path.stat().st_size)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ModelError, match=f"incomplete: it needs [0-9,]+ bytes, but has {size:,}"):
        bonsai_mlx.load(path)


@pytest.mark.parametrize(
    "command",
    ["info -m", "generate Hi -m", "serve --port 0 -m", "convert --quant q2_0 --to out.gguf --from"],
)
def test_every_command_refuses_a_truncated_file(tmp_path, command):
    path = write_gguf(tmp_path / "model.gguf", TERNARY, "pq2_0")
    path.write_bytes(path.read_bytes()[:-100])
    done = run(*command.split(), path, cwd=tmp_path)
    assert (
        done.returncode == 1 and "incomplete" in done.stderr and list(tmp_path.iterdir()) == [path]
    )


def _retyped(type_id):
    return lambda writer: setattr(writer.tensors[0][f"{UP_NAME}.weight"], "dtype", type_id)


@pytest.mark.parametrize(
    ("details", "message"),
    [
        ({"architecture": "qwen35"}, "'qwen35' .Bonsai 27B or Bonsai 2"),
        ({"architecture": "qwen3moe"}, "mixture of experts"),
        ({"architecture": "clip"}, "vision tower"),
        ({"architecture": "bonsai-image"}, "image model"),
        ({"edit": lambda w: w.add_uint32("prism.hadamard.version", 1)}, "Hadamard"),
        ({"edit": lambda w: w.add_expert_count(8)}, "mixture of experts"),
        ({"edit": _retyped(143)}, "type 143 .PTQ1_0.*Q1_0"),
        ({"edit": _retyped(12)}, "type 12 .Q4_K"),
        ({"edit": lambda w: w.add_tensor("blk.0.attn_q.bias", np.ones(256, "f4"))}, "attn_q.bias"),
    ],
)
def test_what_is_not_supported_is_named_and_not_called_damaged(tmp_path, details, message):
    with pytest.raises(ModelError, match=message) as caught:
        bonsai_mlx.load(write_gguf(tmp_path / "model.gguf", TERNARY, "pq2_0", **details))
    assert "support" in str(caught.value) and "again" not in str(caught.value)


def test_a_scale_that_is_not_finite_is_refused(tmp_path):
    def edit(writer):
        up_blocks(writer)[9, 0, :2] = np.float16([np.inf]).view(np.int8)

    with pytest.raises(ModelError, match=f"{UP_NAME} holds infinity"):
        bonsai_mlx.load(write_gguf(tmp_path / "model.gguf", TERNARY, "pq2_0", edit=edit))


@needs_shared
def test_files_shaped_like_the_published_ones_agree_in_every_layout(tmp_path):
    hashes = []
    for layout in ("q2_0", "q2_0_legacy", "pq2_0", "oxibonsai"):
        script = SHARED / "tools/bonsai_shaped.py"
        subprocess.check_call([sys.executable, script, "tiny", layout, tmp_path / "model.gguf"])
        done = run("generate", "-m", tmp_path / "model.gguf", "Hi", "--temp", 0, "-n", 4, "--json")
        hashes.append(json.loads(done.stdout)["logits_sha256"])
    assert len(set(hashes)) == 1


@pytest.mark.parametrize(("size", "original"), [("1.7b", 8192), ("4b", 8192), ("8b", 16384)])
def test_a_published_shape_without_yarn_gets_its_own_back(tmp_path, size, original):
    assert _restore_yarn(replace(SHAPES[size], yarn=None), tmp_path).yarn == Yarn(4, original)
