"""A model's quant type, by which its memory is planned."""

import pytest

from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.opening import open_checkpoint
from tests.checkpoints import CONFIG, random_weights, write_folder


@pytest.mark.parametrize("rows", [64, 128], ids=["the first rows", "a whole matrix"])
@pytest.mark.parametrize(
    ("family", "qtype"), [("dense", QuantType.F16), ("ternary", QuantType.TERNARY)]
)
def test_zeros_do_not_make_a_model_1_bit(tmp_path, folder, family, qtype, rows):
    weights = random_weights(family, CONFIG)
    for value in weights.values():
        value[: 64 if value.ndim == 2 else 0] = 0
    weights["model.layers.0.mlp.down_proj.weight"][:rows] = 0
    checkpoint = open_checkpoint(write_folder(tmp_path, weights=weights))
    assert checkpoint.qtype is qtype
    assert checkpoint.loaded_size() == open_checkpoint(folder(family)).loaded_size()
