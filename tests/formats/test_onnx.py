"""Exports by onnxruntime's own tools, with onnxruntime as the oracle."""

import json
import random
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import bonsai_mlx
from bonsai_mlx import BonsaiError, ModelError
from bonsai_mlx.convert import convert
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.opening import open_checkpoint
from tests.checkpoints import CONFIG, write_folder
from tests.exports import onnx_session
from tests.helpers import assert_same_bits, logits, mutated, run, token_ids

MADE = Path(__file__).parent / "made/onnx"
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "rope_scaling": None,
}
PRODUCTS = {
    "attn/qkv_proj": ("attn_q", "attn_k", "attn_v"),
    "attn/o_proj": ("attn_output",),
    "mlp/gate_proj": ("ffn_gate",),
    "mlp/up_proj": ("ffn_up",),
    "mlp/down_proj": ("ffn_down",),
}


@pytest.fixture
def export(tmp_path):
    """Return a function that copies one of the builder's folders, and may change its graph."""

    def copy(name="fp32", edit=None):
        folder = shutil.copytree(MADE / name, tmp_path / name)
        if edit:
            model = onnx.load(folder / "model.onnx")
            onnx.save(edit(model) or model, folder / "model.onnx")
        return folder

    return copy


def quantized(bits):
    return lambda _: onnx.load(MADE / f"quantized-{bits}.onnx")


def store(model, name, array):
    model.graph.initializer.append(numpy_helper.from_array(array, name))
    return name


def with_random_codes(bits, block, zero_point):
    """For the settings that none of the tools' files has. A zero point is a float."""

    def edit(model):
        rng, stored = np.random.default_rng(0), {t.name: t for t in model.graph.initializer}
        for node in (node for node in model.graph.node if node.op_type == "MatMul"):
            columns, rows = stored[node.input[1]].dims
            shape = (rows, columns // block)
            arrays = [
                rng.integers(256, size=(*shape, block * bits // 8), dtype=np.uint8),
                np.float32(rng.uniform(1, 3, shape) / 2**bits / np.sqrt(columns)),
                *([np.full(shape, zero_point, np.float32)] if zero_point else []),
            ]
            node.input[1:] = [store(model, f"{node.name}/{n}", a) for n, a in enumerate(arrays)]
            node.op_type, node.domain = "MatMulNBits", "com.microsoft"
            sizes = {"K": columns, "N": rows, "bits": bits, "block_size": block}
            node.attribute.extend(helper.make_attribute(*pair) for pair in sizes.items())

    return edit


def in_floats(folder):
    """The graph, without the hint that lets onnxruntime round its activations."""
    model = onnx.load(folder / "model.onnx")
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    return model


def their_logits(folder):
    session = onnx_session(in_floats(folder).SerializeToString())
    feed = {given.name: np.zeros((1, 2, 0, 32), np.float32) for given in session.get_inputs()}
    feed |= {"input_ids": np.int64([token_ids(20)]), "attention_mask": np.ones((1, 20), np.int64)}
    return session.run(["logits"], feed)[0][0]


def their_matrix(model, prefix):
    """Run one product on the identity."""
    node = next(node for node in model.graph.node if node.name.startswith(f"{prefix}/MatMul"))
    stored = [tensor for tensor in model.graph.initializer if tensor.name in node.input]
    columns = helper.get_node_attr_value(node, "K")
    stored.append(numpy_helper.from_array(np.eye(columns, dtype=np.float32), node.input[0]))
    result = helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph([node], "product", [], [result], stored)
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=10)
    return onnx_session(alone.SerializeToString()).run(None, {})[0].T


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_like_onnxruntime(folder, qtype, weight_error):
    checkpoint, model = open_checkpoint(folder), in_floats(folder)
    names = {
        f"/model/layers.{n}/{product}": [f"blk.{n}.{part}" for part in parts]
        for n in range(2)
        for product, parts in PRODUCTS.items()
    }
    names["/lm_head"] = ["token_embd" if checkpoint.config.tied else "output"]
    for prefix, parts in names.items():
        matrices = [checkpoint.read(part) for part in parts]
        assert {matrix.qtype for matrix in matrices} == {qtype}
        ours, theirs = np.vstack([m.floats() for m in matrices]), their_matrix(model, prefix)
        assert error(ours, theirs) < weight_error
        if len(matrices) == 1:
            assert matrices[0].rounding.error == pytest.approx(error(ours, theirs), rel=0.01)
    # Our packed products take 8-bit activations, which cost this random model about 2.5%.
    assert error(logits(folder), their_logits(folder)) < 0.05


def test_the_builder_s_floats_are_the_checkpoint_that_it_was_given(tmp_path):
    source = write_folder(tmp_path, "dense", dtype="f32", **SHAPE)
    assert open_checkpoint(MADE / "fp32").config == open_checkpoint(source).config
    assert_same_bits(logits(MADE / "fp32"), logits(source))
    assert error(logits(MADE / "fp32/model.onnx"), their_logits(MADE / "fp32")) < 2e-3


def test_the_builder_s_int4_keeps_its_codes_and_stays_tied():
    assert open_checkpoint(MADE / "int4").config.tied
    assert_like_onnxruntime(MADE / "int4", QuantType.INT4, 2**-11)


@pytest.mark.parametrize(
    ("edit", "qtype", "weight_error"),
    [
        (quantized(2), QuantType.INT4, 2**-11),
        (quantized(4), QuantType.INT4, 2**-11),  # Rows of 64 are padded to 128.
        (quantized(8), QuantType.INT8, 2**-7),
        (with_random_codes(4, 32, None), QuantType.INT4, 2**-11),
        (with_random_codes(4, 32, 7), QuantType.INT8, 2**-11),
        (with_random_codes(4, 32, 7.5), QuantType.INT8, 2**-7),
        (with_random_codes(4, 16, None), QuantType.INT8, 2**-7),
        (with_random_codes(8, 64, None), QuantType.INT8, 2**-11),
    ],
)
def test_a_quantized_export_takes_our_nearest_type(export, edit, qtype, weight_error):
    folder = export(edit=edit)
    assert_like_onnxruntime(folder, qtype, weight_error)
    # The quantizer leaves the embedding alone, which unties it whatever config.json says.
    expected = logits(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG | SHAPE))
    assert_same_bits(logits(folder), expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("zero_points", [True, False])
def test_an_embedding_of_onnx_s_own_four_bit_types(export, dtype, zero_points):
    def edit(model):
        rng = np.random.default_rng(0)
        codes, zeros = (rng.integers(16, size=(333, n)).astype(dtype) for n in (64, 2))
        scales = rng.uniform(0.01, 0.02, (333, 2)).astype(np.float32)
        given = [store(model, "codes", codes), "input_ids", store(model, "scales", scales)]
        given += [store(model, "zeros", zeros)] if zero_points else []
        node = next(node for node in model.graph.node if node.name == "/model/embed_tokens/Gather")
        node.op_type, node.domain, node.input[:] = "GatherBlockQuantized", "com.microsoft", given
        node.attribute.append(helper.make_attribute("block_size", 32))

    folder = export(edit=edit)
    assert open_checkpoint(folder).tensors["token_embd"].layout == "ONNX 4-bit"
    assert error(logits(folder), their_logits(folder)) < 3e-3


def test_separate_projections_run_as_fused_ones_do(export):

    def edit(model):
        nodes, stored = model.graph.node, {t.name: t for t in model.graph.initializer}
        named = {node.name: node for node in nodes}
        for stem in (f"/model/layers.{n}/attn/qkv_proj" for n in range(2)):
            fused, split = named[f"{stem}/MatMul_Q4"], named[f"{stem}/Split"]
            arrays = [numpy_helper.to_array(stored[name]) for name in fused.input[1:]]
            parts = zip("qkv", np.split(np.arange(256), [128, 192]), split.output, strict=True)
            for part, rows, output in parts:
                names = [name.replace("qkv", part) for name in (fused.name, *fused.input[1:])]
                cut = map(numpy_helper.from_array, (a[rows] for a in arrays), names[1:])
                model.graph.initializer.extend(cut)
                sizes = {"K": 64, "N": len(rows), "bits": 4, "block_size": 32}
                given = [fused.input[0], *names[1:]]
                nodes.append(
                    helper.make_node(
                        "MatMulNBits", given, [output], names[0], domain=fused.domain, **sizes
                    )
                )
            nodes.remove(fused)
            nodes.remove(split)

    folder = export("int4", edit)
    ours = open_checkpoint(folder).read("blk.1.attn_k").floats()
    np.testing.assert_array_equal(
        ours, their_matrix(in_floats(folder), "/model/layers.1/attn/k_proj")
    )
    assert open_checkpoint(folder).qtype is QuantType.INT4
    assert_same_bits(logits(folder), logits(MADE / "int4"))


def test_a_fused_gate_and_up_are_cut_apart(export):
    def edit(model):
        stored = {t.name: t for t in model.graph.initializer}
        nodes = {node.name: node for node in model.graph.node}
        gate, up = (nodes[f"/model/layers.1/mlp/{part}_proj/MatMul"] for part in ("gate", "up"))
        both = np.hstack([numpy_helper.to_array(stored[node.input[1]]) for node in (gate, up)])
        split = helper.make_node(
            "Split", ["two"], [*gate.output, *up.output], axis=-1, num_outputs=2
        )
        gate.name, gate.output[0] = gate.name.replace("gate", "gate_up"), "two"
        gate.input[1] = store(model, "both", both)
        up.CopyFrom(split)

    folder = export(edit=edit)
    assert error(logits(folder), their_logits(folder)) < 2e-3


def test_loading_and_converting_say_what_rounding_cost(export, tmp_path, caplog):
    folder, said = export(edit=quantized(8)), "15 matrices of ONNX 8-bit became Q8_0"
    bonsai_mlx.load(folder)
    assert said in caplog.text
    done = run("convert", folder, tmp_path / "out.gguf", "--quant", "q8_0")
    assert said in done.stdout + done.stderr


def test_codes_and_scales_that_q4_0_holds_convert_at_no_cost(tmp_path):
    report = convert(MADE / "int4", tmp_path / "out.gguf", "q4_0")
    assert not report.approximated and not report.rounded
    assert_same_bits(logits(report.path), logits(MADE / "int4"))


def test_what_lies_above_the_builder_s_folder_is_not_its_model(export, tmp_path):
    write_folder(tmp_path, "dense")
    assert_same_bits(logits(export()), logits(MADE / "fp32"))


def test_a_folder_with_no_settings_is_named_with_the_file_to_copy_in(export, tmp_path):
    folder = export()
    (folder / "genai_config.json").unlink()
    (tmp_path / "stray.gguf").touch()
    with pytest.raises(ModelError, match=r"fp32 has no config\.json.* Copy in") as caught:
        bonsai_mlx.load(folder)
    assert "stray" not in str(caught.value)


def test_the_builder_s_end_tokens_and_sampling_are_the_model_s(export):
    path = export() / "genai_config.json"
    assert not open_checkpoint(path.parent).sampling
    settings = json.loads(path.read_text())
    settings["model"]["eos_token_id"] = [322, 320]
    settings["search"] |= {"do_sample": True, "temperature": 0.6, "top_k": 20}
    path.write_text(json.dumps(settings))
    checkpoint = open_checkpoint(path.parent)
    assert checkpoint.vocabulary.end_ids == [322, 320]
    assert (checkpoint.sampling["temperature"], checkpoint.sampling["top_k"]) == (0.6, 20)


def rope_tables(base, dtype=np.float32, divisors=1, magnitude=1):
    def edit(model):
        frequencies = np.float32(base ** -(np.arange(16) / 16) / divisors)
        angles = np.arange(40960, dtype=np.float32)[:, None] * frequencies
        for tensor in model.graph.initializer:
            if function := {"cos_cache": np.cos, "sin_cache": np.sin}.get(tensor.name):
                table = (magnitude * function(angles)).astype(dtype)
                tensor.CopyFrom(numpy_helper.from_array(table, tensor.name))

    return edit


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("base", [1e4, 1.3e5, 5e6])
def test_rope_s_base_is_found_from_its_tables(export, base, dtype):
    assert open_checkpoint(export("int4", rope_tables(base, dtype))).config.rope_base == base


@pytest.mark.parametrize(
    "scaling", [{"divisors": 2}, {"divisors": np.repeat([1, 8], 8)}, {"magnitude": 1.14}]
)
def test_scaled_rope_is_not_guessed(export, scaling):
    with pytest.raises(ModelError, match=r"int4 does not say .*RoPE scaling\. Copy in config"):
        bonsai_mlx.load(export("int4", rope_tables(1e6, **scaling)))


def _with_a_bias(model):
    store(model, "model.layers.0.attn.qkv_proj.Add.bias", np.ones(256, np.float32))


def _with_a_window(model):
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "local_window_size":
            attribute.i = 16


def _as_qdq(model):
    node = next(node for node in model.graph.node if "o_proj" in node.name)
    given = [store(model, "codes", np.ones((128, 64), np.int8)), store(model, "d", np.float32([1]))]
    model.graph.node.append(helper.make_node("DequantizeLinear", given, ["weights"]))
    node.input[1] = "weights"


@pytest.mark.parametrize(
    ("edit", "message"),
    [(_with_a_bias, "bias"), (_with_a_window, "sliding window"), (_as_qdq, "DequantizeLinear")],
)
def test_a_graph_that_computes_something_else_is_refused(export, edit, message):
    with pytest.raises(ModelError, match=f"{message}.* not supported"):
        bonsai_mlx.load(export(edit=edit))


def test_weights_that_were_replaced_after_opening_are_not_read(export):
    folder = export("int4")
    checkpoint = open_checkpoint(folder)
    shutil.copy(MADE / "fp32/model.onnx.data", folder)
    with pytest.raises(ModelError, match="has changed"):
        checkpoint.read("token_embd")


@pytest.mark.parametrize("name", ["fp32/model.onnx", "int4/model.onnx", "int4/genai_config.json"])
def test_damage_gives_an_error_of_ours_or_none(export, name):
    path, rng, refusals = export(Path(name).parent) / Path(name).name, random.Random(name), 0
    good = path.read_bytes()
    for _ in range(100):
        if path.suffix == ".json":
            path.write_text(json.dumps(mutated(json.loads(good), rng)))
        else:
            at = rng.randrange(len(good))
            path.write_bytes(good[:at] + rng.randbytes(1) + good[at + 1 :])
        try:
            checkpoint = open_checkpoint(path.parent)
            for tensor in checkpoint.tensors:
                checkpoint.read(tensor)
        except BonsaiError:
            refusals += 1
    assert refusals
