"""A small model in each format, for the tests and the fuzzer to damage."""

import bonsai_mlx
from bonsai_mlx import BonsaiError
from tests.checkpoints import CONFIG, random_weights, write_folder, write_gguf
from tests.exports import write_mlx, write_onnx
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
