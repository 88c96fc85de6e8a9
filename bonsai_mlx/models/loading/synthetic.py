"""A model of any shape with random weights, which cost what the real ones cost."""

import zlib
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from bonsai_mlx.formats.hadamard import Rotation
from bonsai_mlx.formats.matrix import Kind, Matrix
from bonsai_mlx.formats.synthetic import random_matrix
from bonsai_mlx.formats.tensor import Tensor
from bonsai_mlx.formats.vocabulary import NORMAL, Vocabulary
from bonsai_mlx.models.architecture import Role, TensorSpec
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.published import HADAMARD_BLOCKS, HYBRID_SHAPES, SHAPES


def published_checkpoint(name: str, shape: str, kind: Kind, drafts: bool = False) -> Checkpoint:
    """A stand-in for a published model, rotated if that is."""
    config = replace((SHAPES | HYBRID_SHAPES)[shape], draft_layer=drafts)
    return random_checkpoint(name, config, kind, HADAMARD_BLOCKS.get(shape))


def random_checkpoint(
    name: str, config: Config, kind: Kind, block: int | None = None
) -> Checkpoint:
    """It has no real tokenizer: give it token ids. `block` rotates it, as Bonsai 2 is."""

    def read(spec: TensorSpec, stored: Kind) -> Matrix:
        if spec.role is Role.VECTOR:
            value = -0.05 if spec.highest == 0 else 1  # A rate of decay, or a gain.
            return Matrix.dense(np.atleast_2d(np.full(spec.shape, value, np.float32)))
        rows, columns = spec.shape
        rng = np.random.default_rng(zlib.crc32(spec.name.encode()))
        return random_matrix(stored, rows, columns, rng)

    @cache
    def rotation(width: int, block: int) -> Rotation:
        signs = np.random.default_rng(width).choice(np.array([-1, 1], np.float32), width)
        return Rotation(signs, block)

    kinds = {Role.VECTOR: Kind.F32, Role.GATE: Kind.F32 if block else kind, Role.DRAFT: Kind.INT4}
    tensors, rotations = {}, {}
    for spec in config.tensors():
        stored = kinds.get(spec.role, kind)
        tensors[spec.name] = Tensor(spec.shape, stored, stored.label, partial(read, spec, stored))
        if block and spec.role not in kinds:
            rotations[spec.name] = rotation(spec.shape[1], block)
    vocabulary = Vocabulary(
        ["x"] * config.vocabulary, [NORMAL] * config.vocabulary, [], "qwen2", [], None, False, None
    )
    return Checkpoint(Path(name), config, vocabulary, tensors, rotations=rotations)
