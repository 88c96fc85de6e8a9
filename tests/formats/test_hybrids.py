"""The hybrids' containers, against other writers and transformers."""

import importlib
import json
import sys
from dataclasses import replace
from functools import cache

import gguf
import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx import ModelError
from bonsai_mlx.convert import convert
from bonsai_mlx.formats.gguf import blocks
from bonsai_mlx.formats.matrix import Matrix, QuantType
from bonsai_mlx.models.loading.opening import open_checkpoint
from bonsai_mlx.models.loading.synthetic import published_checkpoint
from tests.helpers import assert_same_bits, logits, run, token_ids
from tests.hybrids import EMBEDDING, Hybrid, gguf_name

PLAIN, ROTATED = Hybrid(draft=True), Hybrid(block=128, draft=True)
BINARY = Hybrid(binary=True, packed_gates=True, tied=False)
ROTATION = "prism.hadamard."


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The bits of a model's PQ2_0 or Q1_0 file."""

    @cache
    def of(model):
        path = tmp_path_factory.mktemp("hybrid") / "m.gguf"
        return logits(model.write_gguf(path, "q1_0" if model.binary else "pq2_0"))

    return of


def assert_agrees_with_transformers(source, folder, length=12):
    import torch
    from transformers import Qwen3_5ForCausalLM

    with torch.no_grad():
        theirs = Qwen3_5ForCausalLM.from_pretrained(folder)(torch.tensor([token_ids(length)]))
    ours = logits(source, length, backend="reference")
    assert np.abs(ours - theirs.logits[0].numpy()).max() < 1e-4 < 0.3 < ours.std()


@pytest.mark.usefixtures("unrounded")
@pytest.mark.parametrize(
    "model",
    [
        Hybrid(),
        Hybrid(block=128, tied=False),
        Hybrid(block=512, hidden=512),
        pytest.param(Hybrid(block=4096, hidden=4096, tied=False), marks=pytest.mark.slow),
    ],
    ids=lambda model: f"{model.block}-{'tied' if model.tied else 'untied'}",
)
def test_a_ptq1_0_file_gives_the_logits_of_transformers(tmp_path, model):
    path = model.write_gguf(tmp_path / "m.gguf", "ptq1_0")
    assert_agrees_with_transformers(path, model.write_folder(tmp_path / "hf"))


@pytest.mark.usefixtures("unrounded")
def test_a_rotation_that_keeps_the_gguf_s_head_order_is_followed_and_converted(tmp_path):
    """Without gdn_v_grouped, the output matrix is rotated over heads in the GGUF's order."""
    model, name = Hybrid(block=256, hidden=256), "model.layers.0.linear_attn.out_proj.weight"
    path = model.write_gguf(tmp_path / "m.gguf", "pq2_0", grouped=False)
    plain = model.unrotated(name).reshape(-1, 3, 2, 128).swapaxes(1, 2).reshape(256, -1)
    model.weights[name] = plain
    del model.rotated[name]
    copy = convert(path, tmp_path / "copy.gguf", "q2_0").path
    assert_agrees_with_transformers(copy, model.write_folder(tmp_path / "hf"))


def test_the_published_ptq1_0_block():
    raw = bytes.fromhex("3194bb3194bb3194bb3194bb3194bb31 cf456ccf456ccf45 436c 003c")
    weights = (np.arange(128, dtype=np.int8) % 3 - 1)[None]
    np.testing.assert_array_equal(
        blocks.decode(blocks.PTQ1_0, np.frombuffer(raw, np.uint8), 1).floats(), weights
    )
    matrix = Matrix.pack(QuantType.TERNARY, weights, np.ones((1, 1), np.float16))
    assert blocks.encode(blocks.PTQ1_0, matrix).tobytes() == raw


@pytest.mark.parametrize("compiled", [True, False])
def test_every_byte_has_the_digits_that_it_has_in_llama_cpp_s_tq1_0(monkeypatch, compiled):
    """There are enough rows for several runs."""
    extension = importlib.import_module("bonsai_mlx.formats.gguf._base_three")
    with pytest.raises(ValueError, match="do not match"):
        extension.to_two_bits(bytes(28), bytearray(31))
    if not compiled:
        monkeypatch.delattr("bonsai_mlx.formats.gguf._base_three")
        monkeypatch.setitem(sys.modules, extension.__name__, None)
    raw = np.random.default_rng(0).integers(256, size=(30_000, 28), dtype=np.uint8)
    raw[:, 26:] = np.float16([1]).view(np.uint8)
    theirs = np.hstack(
        [raw[:, :24], np.zeros((len(raw), 24), np.uint8), raw[:, 24:26], raw[:, 24:]]
    )
    digits = gguf.dequantize(theirs, gguf.GGMLQuantizationType.TQ1_0)
    first, last = digits[:, :160].reshape(-1, 5, 32), digits[:, 240:].reshape(-1, 4, 4)
    runs = first[..., :16], first[..., 16:24], last[..., :2]
    np.testing.assert_array_equal(
        blocks.decode(blocks.PTQ1_0, raw.ravel(), len(raw)).floats(),
        np.hstack([one.reshape(len(raw), -1) for one in runs]),
    )


SOURCES = {
    "ptq1_0": lambda m, d: m.write_gguf(d / "m.gguf", "ptq1_0"),
    "q2_0": lambda m, d: m.write_gguf(d / "m.gguf", "q2_0", gates="bf16"),
    "f32": lambda m, d: m.write_gguf(d / "m.gguf", "f32", gates="f16"),
    "stacked": lambda m, d: m.write_gguf(
        d / "m.gguf", "q1_0" if m.binary else "q2_0", stacked=True
    ),
    "pack": lambda m, d: m.write_pack(d),
    "text only": lambda m, d: m.write_folder(d),
    "with vision": lambda m, d: m.write_folder(d, "model.language_model."),
    "MLX's prefix": lambda m, d: m.write_folder(d, "language_model.model."),
}
CASES = [
    *((PLAIN, source) for source in SOURCES),
    *((ROTATED, source) for source in ("ptq1_0", "q2_0", "f32", "pack")),
    *((BINARY, source) for source in ("stacked", "pack", "with vision")),
]


@pytest.mark.parametrize(("model", "source"), CASES)
def test_every_container_and_its_conversion_give_the_same_bits(tmp_path, expected, model, source):
    path = SOURCES[source](model, tmp_path)
    report = convert(path, tmp_path / "out.gguf", "q1_0_g128" if model.binary else "ptq1_0")
    assert not report.rounded
    for one in (path, report.path):
        assert_same_bits(logits(one), expected(model))
        checkpoint = open_checkpoint(one)
        assert checkpoint.qtype is (QuantType.BINARY if model.binary else QuantType.TERNARY)
        assert checkpoint.config.draft_layer == model.draft
        for name in [name for name in model.weights if name.startswith("mtp.")]:
            held = checkpoint.read(gguf_name(name).removesuffix(".weight")).floats()
            np.testing.assert_allclose(held.squeeze(), model.weights[name], rtol=1e-3)


@pytest.mark.parametrize("model", [PLAIN, ROTATED, replace(ROTATED, tied=False)])
def test_a_conversion_has_the_keys_and_tensors_that_another_writer_gives(tmp_path, model):
    pack = model.write_pack(tmp_path)
    (pack / "generation_config.json").write_text('{"top_k": 20}')
    file = gguf.GGUFReader(convert(pack, tmp_path / "out.gguf", "q8_0").path)
    for key, value in model.keys(grouped=True).items():
        found = file.fields[key].contents() if key in file.fields else False
        if key.endswith("names"):
            found, value = sorted(found), sorted(value)
        assert found == pytest.approx(value), key
    assert file.fields["qwen35.rope.dimension_sections"].contents() == [6, 5, 5, 0]
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in file.tensors}
    assert len(tensors) == len(model.weights)
    for name in model.weights:
        np.testing.assert_array_equal(tensors[gguf_name(name)], model.in_gguf(name))


def test_rounding_leaves_the_gates_and_convert_leaves_the_draft_layer(tmp_path):
    """Taken out of its rotated basis, the model is dense."""
    folder = Hybrid(block=128, draft=True).write_folder(tmp_path)
    report = convert(folder, tmp_path / "out.gguf", "q4_0")
    assert len(report.rounded) == 14 and not any("blk.2" in name for name in report.rounded)
    assert report.kept == ["blk.0.ssm_alpha", "blk.0.ssm_beta"]
    assert_same_bits(logits(folder, quant="q4_0"), logits(report.path))


@pytest.mark.parametrize(("bits", "error"), [(None, 0), (4, 0.01)])
def test_a_pack_may_keep_its_draft_layer_in_a_folder(tmp_path, expected, bits, error):
    pack = replace(ROTATED, draft=False).write_pack(tmp_path)
    meant = ROTATED.write_draft_folder(pack / "mtp", bits)
    model = bonsai_mlx.load(pack, draft="mtp")
    for name, values in meant.items():
        held = model.weight(gguf_name(name).removesuffix(".weight")).floats().squeeze()
        assert np.abs(held - values).max() <= error * np.abs(values).max()
    assert len(model.generate([1, 2], max_tokens=4, ignore_eos=True).token_ids) == 4
    assert_same_bits(logits(pack), expected(ROTATED))


@pytest.mark.parametrize("prefix", ["model.", "model.language_model.", "language_model.model.", ""])
def test_a_pack_s_settings_for_a_tensor_are_found_under_any_prefix(tmp_path, expected, prefix):
    def edit(settings, tensors):
        modules = (name.removesuffix(".scales") for name in tensors if name.endswith(".scales"))
        names = (module.replace("language_model.model.", prefix) for module in modules)
        own = dict.fromkeys(names, settings["quantization"])
        settings["quantization"] = {"bits": 4, "group_size": 64, **own}

    assert_same_bits(logits(PLAIN.write_pack(tmp_path, edit=edit)), expected(PLAIN))


@pytest.mark.parametrize("prefix", ["mtp.", "language_model.mtp.", ""])
def test_a_draft_folder_s_settings_for_a_tensor_are_found_under_any_prefix(tmp_path, prefix):
    pack = replace(PLAIN, draft=False).write_pack(tmp_path)
    meant = PLAIN.write_draft_folder(pack / "mtp", 8)
    names = (name.removeprefix("mtp.").removesuffix(".weight") for name in meant)
    own = {prefix + name: {"bits": 8} for name in names}
    (pack / "mtp/config.json").write_text(json.dumps({"quantization": {"bits": 2, **own}}))
    assert open_checkpoint(pack).config.draft_layer


def test_settings_may_leave_the_head_size_out_and_call_swish_silu(tmp_path):
    def edit(settings, _):
        settings["text_config"] |= {"head_dim": None, "output_gate_type": "silu"}

    pack = Hybrid(head_dim=256).write_pack(tmp_path, edit=edit)
    assert open_checkpoint(pack).config.head_dim == 256


def test_a_pack_may_hold_hugging_face_s_own_draft_layer(tmp_path, expected):
    def edit(settings, tensors):
        tensors |= {n: t - 1 for n, t in tensors.items() if n.startswith("mtp.") and "norm" in n}

    pack = PLAIN.write_pack(tmp_path, edit=edit)
    assert_same_bits(logits(pack), expected(PLAIN))
    gain = open_checkpoint(pack).vector("blk.2.attn_q_norm")
    np.testing.assert_array_equal(gain, PLAIN.weights["mtp.layers.0.self_attn.q_norm.weight"])


def test_a_draft_layer_that_is_not_whole_is_passed_over(tmp_path, expected):
    missing = {"blk.2.nextn.hnorm.weight": None}
    broken = replace(PLAIN, draft=False).write_pack(tmp_path / "broken")
    PLAIN.write_draft_folder(broken / "mtp")
    (broken / "mtp" / "model.safetensors").write_bytes(b"")
    for source in (
        PLAIN.write_gguf(tmp_path / "m.gguf", "pq2_0", **missing),
        PLAIN.write_pack(tmp_path / "pack", edit=lambda _, tensors: tensors.pop("mtp.norm.weight")),
        broken,
    ):
        assert not open_checkpoint(source).config.draft_layer
        assert_same_bits(logits(source), expected(PLAIN))


def test_a_pack_s_code_is_never_run(tmp_path, expected):
    pack = ROTATED.write_pack(tmp_path, edit=lambda s, _: s.update(model_file="runtime/model.py"))
    (pack / "runtime").mkdir()
    for name in ("__init__", "model"):
        (pack / "runtime" / f"{name}.py").write_text("raise SystemExit")
    assert_same_bits(logits(pack), expected(ROTATED))


def test_identity_signs_are_all_one_and_layers_may_be_listed(tmp_path):
    explicit = {f"{ROTATION}sign_values": [1] * (128 + 768 + 256)}
    identity = {f"{ROTATION}sign_{key}": None for key in ("values", "widths")} | {
        f"{ROTATION}sign_mode": "identity",
        "qwen35.full_attention_interval": None,
        "qwen35.attention.recurrent_layers": [True, False, False],
    }
    paths = [
        ROTATED.write_gguf(tmp_path / f"{len(k)}", "q2_0", keys=k) for k in (explicit, identity)
    ]
    assert_same_bits(*map(logits, paths))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", 3, "version 3"),
        ("version", 1, "must be 2, with tied_output"),
        ("version", None, "lacks prism.hadamard.version"),
        ("tied_output", False, "must be 2, with tied_output"),
        ("block_size", 96, "block of 96"),
        ("block_size", 256, "divides 128"),
        ("block_size", 0, "block of 0"),
        ("transform", "paley", "transform to 'paley'"),
        ("axis", "output", "axis to 'output'"),
        ("sign_mode", "seeded", "sign_mode to 'seeded'"),
        ("sign_widths", [128, 768], "do not divide up"),
        ("sign_widths", [128, 1024], "sign_widths lacks"),
        ("sign_values", [2] * 1152, "signs other than"),
        ("weight_names", ["blk.0.ssm_alpha.weight"], "ssm_alpha.weight is rotated, which is not"),
        ("weight_names", ["blk.9.ffn_up.weight"], "no such tensor"),
        ("weight_names", ["blk.0.ffn_up.weight"], "rotated in different ways"),
        ("weight_names", ["token_embd.weight"], "alone belongs"),
        ("inverse_weight_names", ["blk.0.ffn_up.weight"], "alone belongs"),
        ("gdn_v_grouped", "yes", "must be true or false"),
        ("permutation", 1, "key 'prism.hadamard.permutation'"),
        ("qwen35.ssm.state_size", 64, "state_size to 64, which is not supported"),
        ("qwen35.ssm.inner_size", 384, "inner_size to 384, which is not supported"),
        ("qwen35.ssm.conv_kernel", 3, "conv_kernel to 3, which is not supported"),
        ("qwen35.ssm.group_count", 4, "6 value heads for 4 key heads"),
        ("qwen35.rope.dimension_count", 33, "RoPE on 33"),
        ("qwen35.full_attention_interval", 0, "every 0 layers"),
        ("qwen35.nextn_predict_layers", 2, "2 draft layers"),
    ],
)
def test_a_key_that_we_cannot_follow_is_refused(tmp_path, key, value, message):
    keys = {key if "." in key else ROTATION + key: value}
    with pytest.raises(ModelError, match=message):
        bonsai_mlx.load(ROTATED.write_gguf(tmp_path / "m.gguf", "pq2_0", keys=keys))


def test_a_memory_that_would_grow_is_refused(tmp_path):
    rates = {"blk.0.ssm_a": np.float32([-1, -1, 0.5, -1, -1, -1])}
    with pytest.raises(ModelError, match="ssm_a holds a value above 0"):
        bonsai_mlx.load(PLAIN.write_gguf(tmp_path / "m.gguf", "pq2_0", **rates))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s, t: s.update(schema_version=3), "schema_version to 3"),
        (lambda s, t: s.update(gdn_activation_layout="tiled"), "layout to 'tiled'"),
        (lambda s, t: s.update(model_type="qwen3_5"), "signs'"),
        (lambda s, t: s["modules"].pop(), "signs'"),
        (lambda s, t: s["modules"][0].update(embedding=False), "mistakes whether"),
        (lambda s, t: t.pop(f"language_model.{EMBEDDING[:-6]}signs"), "signs are not there"),
        (lambda s, t: s["text_config"].update(linear_value_head_dim=64), "head_dim to 64"),
        (lambda s, t: s["text_config"].update(linear_conv_kernel_dim=2), "kernel_dim to 2"),
        (lambda s, t: s["text_config"].update(output_gate_type="sigmoid"), "type to 'sigmoid'"),
        (lambda s, t: s["text_config"]["layer_types"].pop(), "1 layer types for 2"),
        (
            lambda s, t: t["language_model.model.layers.0.linear_attn.A_log"].__iadd__(99),
            "infinity",
        ),
    ],
)
def test_a_pack_that_we_cannot_follow_is_refused(tmp_path, edit, message):
    with pytest.raises(ModelError, match=message):
        bonsai_mlx.load(Hybrid(block=128).write_pack(tmp_path, edit=edit))


def test_signs_that_differ_at_one_width_run_but_fit_no_gguf(tmp_path):
    def edit(settings, tensors):
        tensors["language_model.model.layers.0.mlp.down_proj.signs"] *= -1

    pack = ROTATED.write_pack(tmp_path, edit=edit)
    assert np.isfinite(logits(pack)).all()
    with pytest.raises(ModelError, match="one set of signs for each width"):
        convert(pack, tmp_path / "out.gguf", "pq2_0")
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize(
    ("shape", "qtype", "size"),
    [
        ("2-2b", QuantType.TERNARY, 517_312_992),
        ("2-4b", QuantType.TERNARY, 1_146_465_120),
        ("2-9b", QuantType.TERNARY, 2_416_851_840),
        ("2-27b", QuantType.TERNARY, 7_253_354_848),
        ("27b", QuantType.BINARY, 3_803_452_480),
    ],
)
def test_a_published_shape_has_its_file_s_size_but_for_the_header(shape, qtype, size):
    assert 10.9e6 < size - published_checkpoint(shape, shape, qtype).loaded_size() < 11.2e6


def test_info_tells_the_state_the_rotation_and_the_draft_layer(tmp_path):
    path = ROTATED.write_gguf(tmp_path / "m.gguf", "ptq1_0", gates="bf16")
    info = json.loads(run("info", path, "--json").stdout)
    assert info["layouts"] == {"PTQ1_0": 14, "BF16": 2, "Q8_0": 8}
    assert (info["hadamard_block"], info["config"]["draft_layer"]) == (128, True)
    assert info["kv_bytes_per_token"] == 2 * 2 * 128 * 2  # Layers, key and value, size, bytes.
    assert 1 < info["state_bytes"] / (6 * 128 * 128 * 4) < 1.2
    table = run("info", "bonsai2-27b").stdout
    assert all(part in table for part in ("48 of the layers", "blocks of 1024", "65.5 kB a token"))
