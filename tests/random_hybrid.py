"""Small random Qwen3.5 hybrids, made in memory. Their tensors are as the engine holds them."""

import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from bonsai_mlx.formats import vocabulary
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, QuantType, Tensor
from bonsai_mlx.formats.synthetic import random_matrix
from bonsai_mlx.models import draft_network
from bonsai_mlx.models.architecture import Role
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.qwen35 import Qwen35Config
from tests import checkpoints

CONFIG = Qwen35Config(
    "qwen35",
    layers=3,
    hidden=256,
    feed_forward=256,
    heads=2,
    kv_heads=1,
    head_dim=256,
    vocabulary=333,
    context=4096,
    tied=True,
    norm_epsilon=float(np.float32(1e-6)),
    rope_base=1e7,
    recurrent=(True, False, True),
    key_heads=2,
    value_heads=4,
    non_rope_dims=192,
)


@cache
def tokens():
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.write_side_files(Path(folder), {})
        return vocabulary.from_json(Path(folder) / "tokenizer.json", CONFIG.vocabulary)


def _vector(spec, rng):
    if spec.name.endswith("ssm_a"):  # One head forgets within a token, and one hardly ever.
        return -np.geomspace(0.002, 30, *spec.shape)
    if spec.name.endswith("bias"):
        return rng.uniform(-2, 1, spec.shape)
    return (
        rng.uniform(0.5, 1.5, spec.shape)
        if len(spec.shape) == 1
        else rng.normal(0, 0.5, spec.shape)
    )


@cache
def random_hybrid(qtype=QuantType.TERNARY, block=None, gates=None, **changes):
    """`block` rotates it. `gates` is the qtype of alpha and beta, if that is not the others'."""
    config, rng = replace(CONFIG, **changes), np.random.default_rng(0)
    tensors, rotations = {}, {}
    rotation = cache(lambda width: Hadamard(rng.choice(np.float32([-1, 1]), width), block))
    for spec in config.tensors():
        is_gate, drafts = spec.name.endswith(("alpha", "beta")), spec.layer == config.layers
        if spec.role is Role.VECTOR:
            matrix = Matrix.dense(np.atleast_2d(_vector(spec, rng)).astype(np.float32))
        else:
            own = QuantType.INT4 if drafts else (is_gate and gates) or qtype
            matrix = random_matrix(own, *spec.shape, rng)
            if block and not is_gate and not drafts:
                rotations[spec.name] = rotation(spec.shape[1])
        tensors[spec.name] = Tensor(
            spec.shape, matrix.qtype, matrix.qtype.label, lambda m=matrix: m
        )
    return Checkpoint(Path("hybrid"), config, tokens(), tensors, rotations=rotations)


def use_small_shortlist(monkeypatch):
    """Have draft layers guess from the first 100 tokens and the last 7."""
    for name, value in {"FIRST_TOKENS": 100, "LAST_TOKENS": 7, "_LEAST_SHARE": 0}.items():
        monkeypatch.setattr(draft_network, name, value)
