"""The forward pass, against transformers in float32."""

from dataclasses import replace

import numpy as np
import pytest

from bonsai_mlx import Model
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import start_engine
from bonsai_mlx.models.loading.opening import open_checkpoint
from bonsai_mlx.models.qwen3 import LlamaConfig
from tests import checkpoints
from tests.helpers import assert_same_bits, logits, token_ids
from tests.models.oracles import LENGTH, TOLERANCE, error


@pytest.mark.parametrize("family", TOLERANCE)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": False, "head_dim": 128, "rope_scaling": None},
        {"model_type": "llama", "num_attention_heads": 2, "num_key_value_heads": 1},
    ],
    ids=["tied with YaRN", "untied", "llama"],
)
def test_logits_agree_with_transformers(folder, family, changes):
    model = folder(family, **changes)
    assert error(model, logits(model, LENGTH)) < TOLERANCE[family]


@pytest.mark.parametrize(
    "without",
    [lambda config: replace(config, yarn=None), lambda config: LlamaConfig(**vars(config))],
    ids=["YaRN", "norms"],
)
def test_the_comparison_fails_with_a_part_taken_out(folder, without):
    checkpoint = open_checkpoint(folder("ternary"))
    maimed = replace(checkpoint, config=without(checkpoint.config))
    ours = Model(start_engine(maimed, LoadSettings())).logits(token_ids(LENGTH))
    assert error(folder("ternary"), ours) > 3 * TOLERANCE["ternary"]


def test_rope_settings_are_read_from_either_place(folder, tmp_path):
    nested = checkpoints.YARN | {"rope_theta": 5e4}
    new = checkpoints.write_folder(
        tmp_path, rope_scaling=None, rope_theta=None, rope_parameters=nested
    )
    assert_same_bits(logits(new), logits(folder(rope_theta=5e4)))
    assert not np.array_equal(logits(new), logits(folder(rope_theta=5e4, rope_scaling=None)))
