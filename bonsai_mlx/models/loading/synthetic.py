"""Models of any shape with random weights, which run as fast as the real weights would."""

import zlib
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, QuantType, Tensor
from bonsai_mlx.formats.synthetic import random_matrix
from bonsai_mlx.formats.vocabulary import NORMAL, Vocabulary
from bonsai_mlx.models.architecture import Role, TensorSpec
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.published_shapes import HADAMARD_BLOCKS, HYBRID_SHAPES, SHAPES


def published_checkpoint(
    name: str, shape: str, qtype: QuantType, drafts: bool = False
) -> Checkpoint:
    """A stand-in for a published model, which is rotated if that model is."""
    config = replace((SHAPES | HYBRID_SHAPES)[shape], draft_layer=drafts)
    return random_checkpoint(name, config, qtype, HADAMARD_BLOCKS.get(shape))


def random_checkpoint(
    name: str, config: Config, qtype: QuantType, block: int | None = None
) -> Checkpoint:
    """A model with no real tokenizer, for token ids only. A Hadamard `block` makes it rotated."""

    def read(spec: TensorSpec, stored: QuantType) -> Matrix:
        if spec.role is Role.VECTOR:
            value = -0.05 if spec.highest == 0 else 1  # A rate of decay, or a gain.
            return Matrix.dense(np.atleast_2d(np.full(spec.shape, value, np.float32)))
        rows, columns = spec.shape
        rng = np.random.default_rng(zlib.crc32(spec.name.encode()))
        return random_matrix(stored, rows, columns, rng)

    @cache
    def rotation(width: int, block: int) -> Hadamard:
        signs = np.random.default_rng(width).choice(np.array([-1, 1], np.float32), width)
        return Hadamard(signs, block)

    qtypes = {
        Role.VECTOR: QuantType.F32,
        Role.GATE: QuantType.F32 if block else qtype,
        Role.DRAFT: QuantType.INT4,
    }
    tensors, rotations = {}, {}
    for spec in config.tensors():
        stored = qtypes.get(spec.role, qtype)
        tensors[spec.name] = Tensor(spec.shape, stored, stored.label, partial(read, spec, stored))
        if block and spec.role not in qtypes:
            rotations[spec.name] = rotation(spec.shape[1], block)
    vocabulary = Vocabulary(
        ["x"] * config.vocabulary, [NORMAL] * config.vocabulary, [], "qwen2", [], None, False, None
    )
    return Checkpoint(Path(name), config, vocabulary, tensors, rotations=rotations)
