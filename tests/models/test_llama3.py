"""Llama 3.1's RoPE scaling, against transformers."""

import gguf
import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from bonsai_mlx import ModelError
from bonsai_mlx.convert import convert
from bonsai_mlx.models.loading.opening import open_checkpoint
from tests.checkpoints import TERNARY, write_folder, write_gguf
from tests.helpers import assert_same_bits, logits
from tests.models.oracles import LENGTH, TOLERANCE, error

SCALING = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def llama(folder, scaling=SCALING, **changes):
    return write_folder(folder, "dense", model_type="llama", rope_scaling=scaling, **changes)


def test_logits_agree_with_transformers_and_would_not_without_it(tmp_path):
    scaled, plain = llama(tmp_path / "scaled"), llama(tmp_path / "plain", None)
    assert error(scaled, logits(scaled, LENGTH)) < TOLERANCE["dense"]
    assert error(scaled, logits(plain, LENGTH)) > 0.1


@pytest.mark.parametrize(("size", "factor"), [(64, 32.0), (128, 8.0)], ids=["3.2 1B", "3.1 8B"])
def test_published_settings_convert_to_llama_cpp_s_tensor_and_back(tmp_path, size, factor):
    scaling = SCALING | {"factor": factor, "original_max_position_embeddings": 8192}
    settings = {"head_dim": size, "rope_theta": 5e5, "max_position_embeddings": 131072}
    source = llama(tmp_path, scaling, **settings)
    expected = ROPE_INIT_FUNCTIONS["llama3"](LlamaConfig.from_pretrained(source))[0].numpy()
    np.testing.assert_allclose(
        open_checkpoint(source).config.make_rope().frequencies, expected, 2e-6
    )

    first = convert(source, tmp_path / "first.gguf", "q8_0").path
    second = convert(first, tmp_path / "second.gguf", "q8_0").path
    (stored,) = (t for t in gguf.GGUFReader(second).tensors if t.name == "rope_freqs.weight")
    np.testing.assert_allclose(5e5 ** (-np.arange(0, size, 2) / size) / stored.data, expected, 2e-6)
    assert open_checkpoint(second).config == open_checkpoint(source).config
    assert_same_bits(logits(second), logits(source, quant="q8_0"))


@pytest.mark.parametrize("wrong", [{"factor": 0}, {"high_freq_factor": 1}, {"factor": None}])
def test_settings_that_make_no_sense_are_named(tmp_path, wrong):
    with pytest.raises(ModelError, match="factor"):
        open_checkpoint(llama(tmp_path, SCALING | wrong))


@pytest.mark.parametrize(
    ("divisors", "message"),
    [([1] * 31, "rope_freqs.weight has shape"), ([0] * 32, "divisor"), ([np.nan] * 32, "divisor")],
)
def test_a_damaged_tensor_of_divisors_is_refused(tmp_path, divisors, message):
    def edit(writer):
        writer.add_tensor("rope_freqs.weight", np.float32(divisors))

    with pytest.raises(ModelError, match=message):
        open_checkpoint(write_gguf(tmp_path / "m.gguf", TERNARY, "pq2_0", edit=edit))
