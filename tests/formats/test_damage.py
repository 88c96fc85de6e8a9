"""Whatever is done to a model's files, the result is a clear error or a model that runs."""

import copy
import json
import random

import onnx
import pytest
from onnx.external_data_helper import ExternalDataInfo

from tests.exports import write_mlx, write_onnx
from tests.formats.damage import FILES, SMALL, WEIGHTS, refused
from tests.helpers import mutated

BINARY_FILES = [name for name in FILES if not name.startswith("pack")]


@pytest.mark.parametrize("name", BINARY_FILES)
@pytest.mark.slow
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    source, path = FILES[name](tmp_path)
    good, rng = path.read_bytes(), random.Random(name)
    assert not refused(source)
    needed = len(good) - 32  # A graph's file ends with its opsets, and a GGUF may end in padding.
    if name == "onnx data":  # The file ends with the tied head's scales, which are not read.
        stored = onnx.load(source, load_external_data=False).graph.initializer
        weights = [t for t in stored if t.external_data and t.name.startswith("model")]
        needed = max(ExternalDataInfo(tensor).offset for tensor in weights)
    for length in (0, 1, 8, needed, *(rng.randrange(needed) for _ in range(20))):
        path.write_bytes(good[:length])
        assert refused(source), length


@pytest.mark.parametrize("name", BINARY_FILES)
@pytest.mark.slow
def test_corruption_gives_an_error_of_ours_or_a_model_that_runs(tmp_path, name):
    """`refused` lets any other exception through, which fails the test."""
    source, path = FILES[name](tmp_path)
    good, rng, outcomes = path.read_bytes(), random.Random(name), set()
    for _ in range(135):
        data = bytearray(good)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(min(len(data), rng.choice([600, 9000, len(data)])))
            patch = rng.choice([rng.randbytes(1), b"\xff" * 8, b"\0" * 4, b"9", b"\x00\x7c"])
            data[at : at + len(patch)] = patch
        path.write_bytes(data)
        outcomes.add(refused(source))
    assert outcomes == {True, False}


@pytest.mark.parametrize("damage", ["missing", "resized", "not finite"])
@pytest.mark.slow
def test_damage_to_each_of_an_onnx_export_s_weights_is_refused(tmp_path, damage):
    path = write_onnx(tmp_path, WEIGHTS, 2, external=False, **SMALL)
    good = onnx.load(path)
    assert not refused(path)
    endings = ("_scales", "layernorm.weight")
    if damage != "not finite":
        endings += ("_quant", "_zp", "_zp_4b")
    names = [t.name for t in good.graph.initializer if t.name.endswith(endings)]
    names = [name for name in names if not name.startswith("lm_head")]  # A tied head is not read.
    assert len(names) == (13 if damage == "not finite" else 29)
    for name in names:
        model = copy.deepcopy(good)
        tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
        if damage == "missing":
            model.graph.initializer.remove(tensor)
        elif damage == "resized":
            tensor.raw_data = tensor.raw_data[:-1]
        else:
            tensor.raw_data = b"\xff" * 4 + tensor.raw_data[4:]
        path.write_bytes(model.SerializeToString())
        assert refused(path), name


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"]
)
def test_any_value_in_any_place_of_a_json_file(tmp_path, name):
    source, rng = write_mlx(tmp_path, WEIGHTS, 2, **SMALL), random.Random(name)
    (source / "generation_config.json").write_text(
        '{"temperature": 1, "top_k": 5, "eos_token_id": [3]}'
    )
    good, outcomes = json.loads((source / name).read_text()), set()
    for _ in range(120):
        (source / name).write_text(json.dumps(mutated(good, rng)))
        outcomes.add(refused(source))
    assert outcomes == {True, False}
