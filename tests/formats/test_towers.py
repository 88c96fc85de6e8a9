"""Opening a vision tower from each container, and finding the one that belongs to a model."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats import tower_names
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.opening import open_checkpoint
from bonsai_mlx.models.loading.vision import open_vision
from tests.checkpoints import ROOT
from tests.cli.inline import call
from tests.random_vision import random_tower
from tests.towers import CONFIG, SEEING, is_matrix, weights, write_folder, write_mmproj

WEIGHTS, UP = weights(), "v.blk.0.ffn_up.weight"


def tower_of(model, mmproj=None):
    return open_vision(model, open_checkpoint(model), mmproj)


def test_every_container_of_floats_gives_the_same_tensors_and_digest(tmp_path):
    files = [
        write_mmproj(tmp_path / f"{kind}.gguf", layout=kind) for kind in ("F32", "F16", "BF16")
    ]
    towers = [tower_of(SEEING, file) for file in files]
    towers += [tower_of(write_folder(tmp_path / str(mlx), mlx=mlx)) for mlx in (False, True)]
    towers.append(tower_of(SEEING, tmp_path / "True"))
    shapes = {
        name: matrix.data.shape for name, matrix in random_tower(CONFIG, QuantType.F32).items()
    }
    for tower in towers:
        assert tower.config == CONFIG and tower.tensors.keys() == WEIGHTS.keys()
        for name, values in WEIGHTS.items():
            np.testing.assert_array_equal(tower.read(name).floats(), values.reshape(shapes[name]))
    assert len({tower.digest() for tower in towers}) == 1


def test_the_digest_covers_each_weight_the_settings_and_the_arithmetic(tmp_path):
    # These are exact in Q8_0 too, where only the rounding of activations differs.
    whole = {n: np.sign(v) * 127 if is_matrix(n, v) else v for n, v in WEIGHTS.items()}
    variants = [{"tensors": whole}, {"tensors": whole, "layout": "Q8_0"}, {}]
    variants += [{"vision.attention.head_count": 4}, {"vision.attention.layer_norm_epsilon": 1e-5}]
    for name in WEIGHTS:
        changed = WEIGHTS[name].copy()
        changed.flat[-1] += 1
        variants.append({"tensors": WEIGHTS | {name: changed}})
    files = [write_mmproj(tmp_path / f"{n}.gguf", **changes) for n, changes in enumerate(variants)]
    assert len({tower_of(SEEING, file).digest() for file in files}) == len(files)


def test_the_digest_stays_as_prompt_caches_have_it():
    assert tower_of(SEEING).digest().hex()[:16] == "a84ca8100f2d8112"


def test_a_q8_0_tower_stays_packed_except_where_32_does_not_divide(tmp_path):
    path = write_mmproj(tmp_path / "eyes.gguf", layout="Q8_0")
    tower, stored = tower_of(SEEING, path), gguf.GGUFReader(path).tensors
    for tensor in stored:
        expected = gguf.dequantize(tensor.data, tensor.tensor_type).ravel()
        np.testing.assert_array_equal(tower.read(tensor.name).floats().ravel(), expected)
        assert tower.read(tensor.name).qtype.label == tensor.tensor_type.name
    assert tower.size == sum(tensor.n_bytes for tensor in stored)


def test_a_pack_s_quantized_tower_becomes_q8_0_and_says_so(tmp_path, caplog):
    module, meant = "vision_tower.blocks.0.mlp.linear_fc1", []

    def quantize(settings, tensors):
        parts = mx.quantize(mx.array(tensors[f"{module}.weight"]), 32, 4)
        names = (f"{module}.{part}" for part in ("weight", "scales", "biases"))
        tensors |= zip(names, map(np.array, parts), strict=True)
        settings["quantization"][module] = {"bits": 4, "group_size": 32}
        meant.append(np.array(mx.dequantize(*parts, 32, 4), np.float32))

    matrix = tower_of(write_folder(tmp_path, mlx=True, edit=quantize)).read(UP)
    assert matrix.qtype is QuantType.INT8 and "MLX 4-bit became Q8_0" in caplog.text
    np.testing.assert_allclose(matrix.floats(), meant[0], atol=np.abs(meant[0]).max() / 200)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_tower_s_file_is_mapped_only_while_a_tensor_is_held(tmp_path):
    tower = tower_of(SEEING, write_mmproj(tmp_path / "eyes.gguf", layout="Q8_0"))
    tower.digest()
    matrix = tower.read(UP)
    assert Path("/proc/self/maps").read_text().count(str(tower.path)) == 1
    del matrix
    assert str(tower.path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vision.is_deepstack_layers": [True]}, "deepstack"),
        ({"projector_type": "gemma3"}, "projector 'gemma3'"),
        ({"projector_type": None, "vision.projector_type": "qwen25o"}, "projector 'qwen25o'"),
        ({"vision.image_mean": [0.25, 0.5, 0.5]}, "image_mean"),
        ({"vision.image_std": [1.0] * 3}, "image_std"),
        ({"vision.spatial_merge_size": 1}, "spatial_merge_size"),
        ({"vision.patch_size": 14}, "patches of 14"),
        ({"vision.block_count": 2**31 - 1}, "2,147,483,647 blocks"),
        ({"vision.block_count": None}, "lacks clip.vision.block_count"),
        ({"vision.block_count": 2}, "lacks the tensor v.blk.1"),
        ({"vision.embedding_length": 80}, "width of 80"),
        ({"vision.attention.head_count": 0}, "0 heads"),
        ({"vision.attention.head_count": 16}, "multiple of 8"),
        ({"vision.feed_forward_length": 96}, r"ffn_up.weight has shape \[80, 64\]"),
        ({"vision.image_size": 2**30}, "positions a side"),
        ({"vision.attention.layer_norm_epsilon": float("nan")}, "epsilon of nan"),
        ({"config": replace(CONFIG, output=256)}, "another model's.* 256 .* 128.*--mmproj"),
        ({"tensors": WEIGHTS | {"v.pre_ln.bias": np.ones(64, np.float32)}}, "v.pre_ln.bias"),
    ],
)
def test_an_mmproj_that_we_cannot_run_is_refused_when_opened(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        tower_of(SEEING, write_mmproj(tmp_path / "eyes.gguf", **changes))


def test_a_folder_s_tower_that_we_cannot_run_is_refused_when_opened(tmp_path):
    for change in ({"deepstack_visual_indexes": [0]}, {"hidden_act": "silu"}):
        with pytest.raises(ModelError, match=next(iter(change))[:9]):
            tower_of(write_folder(tmp_path, **change))
    write_folder(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.48] * 3}))
    with pytest.raises(ModelError, match="image_mean"):
        tower_of(tmp_path)


@pytest.mark.parametrize("name", [UP, "v.patch_embd.weight.1", "mm.2.bias"])
def test_nan_is_refused_when_read(tmp_path, name):
    damaged = WEIGHTS[name].copy()
    damaged.flat[-1] = np.nan
    tower = tower_of(SEEING, write_mmproj(tmp_path / "eyes.gguf", WEIGHTS | {name: damaged}))
    with pytest.raises(ModelError, match=f"{name} holds infinity or NaN"):
        tower.read(name)


def test_a_model_with_no_m_rope_or_no_image_token_takes_no_tower(tmp_path):
    eyes, demo = write_mmproj(tmp_path / "eyes.gguf"), open_checkpoint("demo")
    with_token = replace(demo, vocabulary=open_checkpoint(SEEING).vocabulary)
    for checkpoint in (with_token, open_checkpoint(ROOT / "tests/toy_hybrid.gguf")):
        for mmproj in (eyes, None):
            with pytest.raises(ModelError, match=r"for text only.*bonsai2-2b"):
                open_vision(checkpoint.path, checkpoint, mmproj)


def test_a_tower_and_a_model_in_each_other_s_place_are_told_apart(tmp_path):
    with pytest.raises(ModelError, match=r"is an mmproj file.*--mmproj"):
        bonsai_mlx.load(write_mmproj(tmp_path / "eyes.gguf"))
    with pytest.raises(ModelError, match="is not a vision tower"):
        tower_of(SEEING, SEEING)
    with pytest.raises(ModelError, match="There is no vision tower at"):
        tower_of(SEEING, tmp_path / "typo.gguf")


def test_a_tower_is_found_beside_its_gguf_or_in_a_named_folder(tmp_path, monkeypatch):
    model = Path(shutil.copy(SEEING, tmp_path / "Toy-Q8_0.gguf"))
    with pytest.raises(ModelError, match=r"no vision tower came with it.*--mmproj"):
        tower_of(model)
    assert "no tower on this machine" in call("info", model).stdout
    with pytest.raises(ModelError, match="holds no vision tower"):
        tower_of(SEEING, tmp_path)

    eyes = write_mmproj(tmp_path / "mmproj-Toy-F16.gguf")
    assert (
        tower_of(model).path == tower_of(tmp_path).path == tower_of(SEEING, tmp_path).path == eyes
    )
    described = json.loads(call("info", model, "--json").stdout)["vision"]
    assert (described["path"], described["blocks"], described["width"]) == (str(eyes), 1, 64)

    monkeypatch.chdir(tmp_path)  # The first image may come after a change of folder.
    checkpoint = open_checkpoint(model.name)
    monkeypatch.chdir(ROOT)
    assert open_vision(model.name, checkpoint, None).path == eyes


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("B-2-4B-PQ2_0-MTP-Q8_0 B-2-4B-mmproj-BF16 B-2-4B-mmproj-Q8_0", "B-2-4B-mmproj-Q8_0"),
        ("B-2.5-27B-PTQ1_0-mtp B-2-27B-mmproj-Q8_0 B-2.5-27B-mmproj-F32", "B-2.5-27B-mmproj-F32"),
        ("B-27B-Q2_0_g64 T-B-27B-mmproj-Q8_0 B-27B-mmproj-F16", "B-27B-mmproj-F16"),
        ("A.Q4_K_M A.IQ2_XXS A-dspark-Q4_0 mmproj-F32 mmproj-F16", "mmproj-F16"),
        ("sub/A-UD-Q2_K_XL-00001-of-00002 mmproj-model-f16 other/mmproj-Q8_0", "mmproj-model-f16"),
        ("a-q4_0 a-q8_0 a-mmproj-Q8_0 a-q4_0-mmproj-Q8_0 a-q8_0-mmproj-Q8_0", "a-q4_0-mmproj-Q8_0"),
        ("a-pq2_0 a-q2_0 a-mmproj-BF16 a-q2_0-mmproj-Q8_0", "a-mmproj-BF16"),
        ("model mmproj-model-f16", "mmproj-model-f16"),
        ("A-Q8_0 ._A-mmproj-Q8_0", None),
        ("A-Q8_0 B-Q8_0 B-mmproj-Q8_0", None),
        ("B-27B-Q1_0 B-27B-tuned-Q1_0 B-27B-tuned-mmproj-Q8_0", None),
        ("A-Q8_0 B-Q8_0 mmproj-F16", ModelError),
        ("renamed B-mmproj-Q8_0", ModelError),
    ],
)
def test_the_first_file_gets_only_a_tower_that_is_surely_its_own(files, expected):
    names = [f"{name}.gguf" for name in files.split()]
    if expected is ModelError:
        with pytest.raises(ModelError, match=f"not clear.*{names[-1]}.*--mmproj"):
            tower_names.pair(names[0], names, "here")
    else:
        assert tower_names.pair(names[0], names, "here") == (expected and f"{expected}.gguf")
