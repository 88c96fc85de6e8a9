"""Whatever is done to a model's files, the result is a clear error or a model that runs."""

import json
import random

import pytest

import bonsai_mlx
from bonsai_mlx import BonsaiError
from tests.checkpoints import CONFIG, random_weights, write_folder, write_gguf
from tests.exports import write_mlx, write_onnx
from tests.helpers import mutated
from tests.hybrids import Hybrid

SMALL = {"num_hidden_layers": 1, "intermediate_size": 128}
WEIGHTS = random_weights("ternary", CONFIG | SMALL)
HYBRID = Hybrid(block=128, draft=True, feed_forward=128)
FILES = {
    "q2_0": lambda d: [write_gguf(d / "m.gguf", WEIGHTS, "q2_0", **SMALL)] * 2,
    "tq2_0_g128": lambda d: [write_gguf(d / "m.gguf", WEIGHTS, "tq2_0_g128", **SMALL)] * 2,
    "safetensors": lambda d: [write_folder(d, weights=WEIGHTS, **SMALL), d / "model.safetensors"],
    "mlx": lambda d: [write_mlx(d, WEIGHTS, 2, **SMALL), d / "model.safetensors"],
    "onnx": lambda d: [write_onnx(d, WEIGHTS, 2, **SMALL)] * 2,
    "onnx data": lambda d: [write_onnx(d, WEIGHTS, 2, **SMALL), d / "onnx/weights.data"],
    "hybrid": lambda d: [HYBRID.write_gguf(d / "m.gguf", "ptq1_0")] * 2,
    "pack": lambda d: [HYBRID.write_pack(d), d / "model.safetensors"],
    "pack settings": lambda d: [HYBRID.write_pack(d), d / "config.json"],
}


def refused(source):
    try:
        bonsai_mlx.load(source, backend="cpu", threads=1).generate("Hello", max_tokens=1, seed=0)
    except BonsaiError:
        return True
    return False


@pytest.mark.parametrize("name", [name for name in FILES if not name.startswith("pack")])
@pytest.mark.slow
def test_truncation_and_corruption(tmp_path, name):
    source, path = FILES[name](tmp_path)
    good, rng, outcomes = path.read_bytes(), random.Random(name), []
    assert not refused(source)
    for trial in range(150):
        data = bytearray(good)
        if trial % 10 == 0:
            del data[rng.randrange(len(data) // 2) :]
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(min(len(data), rng.choice([600, 9000, len(data)])))
            patch = rng.choice([rng.randbytes(1), b"\xff" * 8, b"\0" * 4, b"9", b"\x00\x7c"])
            data[at : at + len(patch)] = patch
        path.write_bytes(data)
        outcomes.append(refused(source))
    assert any(outcomes) and (name.startswith("onnx") or all(outcomes[::10]))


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
