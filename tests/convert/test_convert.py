"""Writing GGUFs: what is kept, what is refused, and what other readers make of them."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx import BonsaiError, InputError, ModelError
from bonsai_mlx.convert import convert
from bonsai_mlx.formats.gguf.header import read_header
from bonsai_mlx.models.loading.opening import open_checkpoint
from tests import checkpoints
from tests.checkpoints import (
    CONFIG,
    EMBEDDING,
    TERNARY,
    UP,
    UP_NAME,
    YARN,
    random_weights,
    write_folder,
)
from tests.embedders import MODULES, write_embedder
from tests.exports import write_onnx
from tests.helpers import assert_same_bits, logits, run

TERNARY_TARGETS = ["tq2_0_g128", "pq2_0", "q2_0"]


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model.gguf"


def stored(path, name, size):
    header = read_header(path)
    entry = next(entry for entry in header.entries if entry.name == f"{name}.weight")
    return entry.type_id, path.read_bytes()[header.data_start + entry.offset :][:size]


@pytest.mark.parametrize(
    ("family", "quant"),
    [("binary", "q1_0_g128"), ("binary", "pq2_0"), *(("ternary", q) for q in TERNARY_TARGETS)],
)
@pytest.mark.parametrize("source", [{"dtype": "bf16", "shards": 3}, {"model_type": "llama"}])
def test_conversion_keeps_the_logits(folder, out, family, quant, source):
    report = convert(folder(family, **source), out, quant)
    assert (report.rounded, report.kept, report.size) == ({}, [], out.stat().st_size)
    assert_same_bits(logits(out), logits(folder(family, **source), backend="reference"))


@pytest.mark.parametrize("quant", ["q1_0_g128", "tq2_0_g128", "pq2_0", "q8_0", "q4_0"])
def test_the_blocks_are_those_of_an_independent_packer(folder, out, quant):
    family = {"q1_0_g128": "binary", "q8_0": "dense", "q4_0": "dense"}.get(quant, "ternary")
    convert(folder(family), out, quant)
    layout = "q1_0" if quant == "q1_0_g128" else quant
    type_id, blocks = checkpoints.blocks(random_weights(family, CONFIG)[UP], layout)
    assert stored(out, UP_NAME, blocks.size) == (type_id, blocks.tobytes())


def test_the_gguf_package_reads_our_header(tmp_path, out):
    source = write_folder(tmp_path / "source", "binary")
    (source / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 7}')
    convert(source, out, "q1_0_g128")
    reader = gguf.GGUFReader(out)
    keys = {name: field.contents() for name, field in reader.fields.items()}
    assert keys["qwen3.attention.key_length"] == 64
    assert (keys["qwen3.rope.scaling.type"], keys["qwen3.rope.scaling.factor"]) == ("yarn", 4)
    assert keys["qwen3.rope.scaling.original_context_length"] == 256
    assert keys["tokenizer.chat_template"] == checkpoints.TEMPLATE
    assert len(keys["tokenizer.ggml.tokens"]) == 333
    assert keys["tokenizer.ggml.tokens"][keys["tokenizer.ggml.eos_token_id"]] == "<|im_end|>"
    assert open_checkpoint(out).sampling == {"temperature": 0.6, "top_k": 7}

    offset = reader.data_offset  # llama.cpp insists that the tensors follow each other.
    for tensor in reader.tensors:
        assert tensor.data_offset == offset
        offset += tensor.n_bytes + -tensor.n_bytes % 32


def test_the_gguf_package_reads_our_q4_0(folder, out):
    convert(folder("dense"), out, "q4_0")
    tensor = next(t for t in gguf.GGUFReader(out).tensors if t.name == f"{UP_NAME}.weight")
    ours = open_checkpoint(out).matrix(UP_NAME).floats()
    np.testing.assert_array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), ours)


def test_an_end_token_is_written_even_if_the_source_names_none(tmp_path, out):
    (write_folder(tmp_path, "binary") / "tokenizer_config.json").unlink()
    convert(tmp_path, out, "q1_0_g128")
    end = gguf.GGUFReader(out).fields["tokenizer.ggml.eos_token_id"].contents()
    assert end == checkpoints.tokenizer().token_to_id("<|im_end|>")


def test_rope_settings_convert_alike_from_either_place(tmp_path):
    def converted(name, **rope):
        source = write_folder(tmp_path / name / "model", **rope)
        path = convert(source, tmp_path / name / "model.gguf", "pq2_0").path
        return read_header(path).fields.values, logits(path, count=3)

    keys, expected = converted("top", rope_theta=5e4)
    nested = YARN | {"rope_theta": 5e4}
    same = converted("nested", rope_theta=None, rope_scaling=None, rope_parameters=nested)
    plain = converted("plain", rope_theta=5e4, rope_scaling=None)
    assert same[0] == keys != plain[0] and keys["qwen3.rope.freq_base"] == 5e4
    assert_same_bits(same[1], expected)
    assert not np.array_equal(plain[1], expected)


def test_a_llama_file_has_llama_cpp_s_row_order(folder, out):
    convert(folder("binary", model_type="llama"), out, "q1_0_g128")
    weights = random_weights("binary", CONFIG | {"model_type": "llama"})
    k = weights["model.layers.0.self_attn.k_proj.weight"]
    _, blocks = checkpoints.blocks(k.reshape(2, 2, 32, -1).swapaxes(1, 2).reshape(k.shape), "q1_0")
    assert stored(out, "blk.0.attn_k", blocks.size)[1] == blocks.tobytes()


def test_oxibonsai_gets_its_markers_and_a_head(folder, out):
    report = convert(folder(), out, "tq2_0_g128")
    keys = read_header(out).fields.values
    assert keys["general.quantization_version"] == keys["oxibonsai.quant_format"] == "TQ2_0_G128"
    assert stored(out, "output", 333 * 34) == stored(out, "token_embd", 333 * 34)
    assert open_checkpoint(out).config.tied
    assert report.engines == ["bonsai-mlx", "OxiBonsai 0.2.4 or later"]


def test_a_round_trip_through_the_ternary_layouts_returns_the_same_file(folder, tmp_path):
    paths = [folder()]
    for n, quant in enumerate(["pq2_0", "q2_0", "tq2_0_g128", "pq2_0"]):
        paths.append(convert(paths[-1], tmp_path / f"{n}.gguf", quant).path)
    first, last = (path.read_bytes()[read_header(path).data_start :] for path in paths[1::3])
    assert first == last


def test_slightly_uneven_groups_are_counted_and_keep_the_larger_magnitude(tmp_path, out):
    weights = random_weights("ternary", CONFIG)
    weights[UP][:3] = 0.125
    expected = weights[UP].copy()
    weights[UP][:3, 7] *= 1 - 2**-7
    report = convert(write_folder(tmp_path / "source", weights=weights), out, "pq2_0")
    assert report.uneven_groups == 3
    np.testing.assert_array_equal(open_checkpoint(out).matrix(UP_NAME).floats(), expected)


@pytest.mark.parametrize("quant", ["q1_0_g128", *TERNARY_TARGETS])
def test_an_ordinary_model_is_rounded_only_on_request(folder, out, quant):
    with pytest.raises(ModelError, match=r"blk\.0\.attn_q is not .* by \d+\.\d%.*--lossy"):
        convert(folder("dense"), out, quant)
    assert not os.listdir(out.parent)

    report = convert(folder("dense"), out, quant, lossy=True)
    original, rounded = random_weights("dense", CONFIG)[UP], open_checkpoint(out).matrix(UP_NAME)
    error = np.linalg.norm(rounded.floats() - original) / np.linalg.norm(original)
    assert rounded.qtype.low_bit and 0.3 < error < 0.65
    assert report.rounded[UP_NAME] == pytest.approx(error, rel=1e-4)


def test_ternary_weights_are_not_taken_for_1_bit_ones(folder, out):
    with pytest.raises(ModelError, match=r"not 1-bit.*tq2_0_g128"):
        convert(folder("ternary"), out, "q1_0_g128")


def test_a_dense_embedding_stays_dense(tmp_path, out):
    dense = random_weights("dense", CONFIG)[EMBEDDING]
    source = write_folder(tmp_path / "source", weights=TERNARY | {EMBEDDING: dense})
    assert convert(source, out, "tq2_0_g128").kept == ["token_embd"]
    np.testing.assert_array_equal(open_checkpoint(out).matrix("token_embd").floats(), dense)
    assert_same_bits(logits(out), logits(source, backend="reference"))


def test_a_template_in_its_own_file_reaches_the_gguf(tmp_path, out):
    source = write_folder(tmp_path / "source")
    (source / "chat_template.jinja").write_text("marker {{ messages[0].content }}")
    convert(source, out, "pq2_0")
    for model in map(bonsai_mlx.load, (source, out)):
        chat = model.generate("hi", max_tokens=1, fingerprint=True)
        raw = model.generate("marker hi", raw=True, max_tokens=1, fingerprint=True)
        assert chat.logits_sha256 == raw.logits_sha256


def test_an_existing_file_survives_unless_forced_and_a_failure_even_then(folder, out):
    out.write_text("precious")
    with pytest.raises(InputError, match="--force"):
        convert(folder(), out, "pq2_0")
    with pytest.raises(ModelError):
        convert(folder("dense"), out, "pq2_0", force=True)
    assert out.read_text() == "precious"
    convert(folder(), out, "pq2_0", force=True)
    with pytest.raises(InputError, match="is the source"):
        convert(out, out, "q4_0", force=True)
    assert out.read_bytes()[:4] == b"GGUF"


def test_a_disk_that_is_too_full_is_noticed_first(folder, out, monkeypatch):
    usage = shutil.disk_usage(out.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(BonsaiError, match=r"needs at least .* 1\.0 kB free"):
        convert(folder(), out, "pq2_0")
    assert not os.listdir(out.parent)


def test_a_write_that_fails_midway_leaves_nothing(folder, out):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    done = run("convert", folder(), out, "--quant", "pq2_0", preexec_fn=limit)
    assert done.returncode == 1 and f"Cannot write {out}" in done.stderr
    assert not os.listdir(out.parent)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_midway_leaves_nothing(folder, out, number):
    script = (
        "import os; from bonsai_mlx.cli.main import main;"
        f"os.fsync = lambda _: os.kill(os.getpid(), {number:d}); main()"
    )
    command = [sys.executable, "-c", script, "convert", folder(), out, "--quant", "pq2_0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 128 + number and "Traceback" not in done.stderr
    assert not os.listdir(out.parent)


def test_the_command_takes_oxibonsai_s_flags_and_reports(folder, out):
    done = run("convert", "--from", folder(), "--to", out, "--quant", "q2_0")
    assert "kept exactly" in done.stdout and "llama.cpp" in done.stdout
    done = run("convert", folder(), out, "--quant", "pq2_0", "--force", "--json")
    assert json.loads(done.stdout)["size"] == out.stat().st_size


def test_no_file_of_the_source_is_replaced_even_by_force(tmp_path):
    folder = write_folder(tmp_path / "folder")
    graph = write_onnx(tmp_path / "onnx", TERNARY, 2)
    checkpoints.write_gguf(tmp_path / "m.gguf", TERNARY, "pq2_0", split={"split_max_tensors": 20})
    first, second = sorted(tmp_path.glob("m-*.gguf"))
    for source, part in (
        (folder, folder / "model.safetensors"),
        (folder, folder / "tokenizer.json"),
        (graph, graph.with_name("weights.data")),
        (first, second),
    ):
        before = part.read_bytes()
        with pytest.raises(InputError, match="is the source"):
            convert(source, part, "pq2_0", force=True)
        assert part.read_bytes() == before
    for _ in range(2):  # An earlier conversion in the folder is no part of the source.
        convert(folder, folder / "model.gguf", "pq2_0", force=True)


def test_a_file_that_appears_during_a_conversion_is_not_replaced(folder, out):
    with pytest.raises(InputError, match="--force"):
        convert(folder(), out, "pq2_0", progress=lambda *_: out.write_text("precious"))
    assert out.read_text() == "precious"


def test_a_pooling_that_a_gguf_cannot_name_is_dropped_only_on_request(tmp_path, out):
    source = write_embedder(tmp_path / "source", "ternary", modules=[*MODULES, "Dense"])
    with pytest.raises(ModelError, match=r"Dense.*--lossy"):
        convert(source, out, "pq2_0")
    assert not os.listdir(out.parent)
    assert open_checkpoint(convert(source, out, "pq2_0", lossy=True).path).pooling is None


def test_a_model_without_a_head_does_not_generate_once_converted_either(tmp_path, out):
    source = write_embedder(tmp_path / "source", "ternary", tied=False)
    model = bonsai_mlx.load(convert(source, out, "tq2_0_g128").path)
    assert_same_bits(model.embed("oak"), bonsai_mlx.load(source).embed("oak"))
    with pytest.raises(InputError, match="no head"):
        model.generate("Hi")
