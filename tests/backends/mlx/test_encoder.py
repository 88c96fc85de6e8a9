"""The `mlx` backend's EncoderOps round nothing."""

import sys

import numpy as np
import pytest

from bonsai_mlx.backends.mlx import backend as mlx_backend
from bonsai_mlx.backends.reference import ReferenceEncoderOps
from bonsai_mlx.backends.state import StateLayout
from bonsai_mlx.formats.matrix import Matrix, QuantType
from bonsai_mlx.models.vision_config import VisionConfig
from tests.random_vision import encoded, random_pixels, random_tower

CONFIG = VisionConfig(1, width=96, feed_forward=80, heads=4, output=64, patch=4, table_side=6)
# MLX multiplies float32 with 10 bits of mantissa on an M5.
TOLERANCE = 5e-3 if mlx_backend.on_gpu() else 1e-5


@pytest.fixture
def ops(monkeypatch):
    """The ops of a backend whose language model would compute in float16."""
    monkeypatch.setattr(mlx_backend, "on_gpu", lambda: True)
    ops = mlx_backend.MlxBackend(StateLayout(1, 1, 64), sys.maxsize).encoder_ops()
    ops.rows = 20
    return ops


def assert_like_unrounded_reference(ops, tensors):
    pixels = random_pixels(1, 1)[:24]  # 48 patches, in three pieces.
    dense = {name: Matrix.dense(matrix.floats()) for name, matrix in tensors.items()}
    expected = encoded(ReferenceEncoderOps(), dense, pixels, CONFIG)
    found = encoded(ops, tensors, pixels, CONFIG)
    assert np.abs(found - expected).max() < TOLERANCE * np.abs(expected).max()


@pytest.mark.parametrize("qtype", [QuantType.INT8, QuantType.BF16], ids=lambda qtype: qtype.label)
def test_a_tower_gives_the_rows_of_its_weights_as_floats(ops, qtype):
    assert_like_unrounded_reference(ops, random_tower(CONFIG, qtype))


def test_activations_beyond_float16_stay_finite(ops):
    tensors = random_tower(CONFIG)
    assert tensors["v.blk.0.ffn_down.weight"].qtype is QuantType.F16
    tensors["v.blk.0.ffn_up.bias"] = Matrix.dense(np.full((1, 80), 1e5, np.float32))
    assert_like_unrounded_reference(ops, tensors)
