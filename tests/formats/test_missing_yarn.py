"""A published Bonsai model gets its YaRN back when a converter has dropped it."""

import gguf
import numpy as np
import pytest

from bonsai_mlx.convert import convert
from bonsai_mlx.models.loading.opening import open_checkpoint
from bonsai_mlx.models.published_shapes import SHAPES
from bonsai_mlx.models.rope import Yarn
from tests.checkpoints import CONFIG, TERNARY, random_weights, write_folder, write_gguf
from tests.exports import write_mlx, write_onnx
from tests.helpers import assert_same_bits, logits

BARE = {"rope_scaling": None}
WRITERS = {
    "gguf": lambda at, **changes: write_gguf(at, TERNARY, "tq2_0_g128", **changes),
    "1-bit gguf": lambda at, **changes: write_gguf(at, TERNARY, "q1_0", **changes),
    "unpacked": write_folder,
    "mlx": lambda at, **changes: write_mlx(at, TERNARY, 2, **changes),
    "onnx": lambda at, **changes: write_onnx(at, TERNARY, 2, **changes),
}


@pytest.fixture(autouse=True)
def published(folder, monkeypatch):
    """The tests' small shape counts as a published one."""
    monkeypatch.setitem(SHAPES, "small", open_checkpoint(folder()).config)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_low_bit_model_of_a_published_shape_gets_yarn_back(tmp_path, caplog, write):
    assert_same_bits(logits(write(tmp_path / "bare", **BARE)), logits(write(tmp_path / "whole")))
    assert "YaRN is off" not in caplog.text


@pytest.mark.parametrize(("size", "original"), [("1.7b", 8192), ("4b", 8192), ("8b", 16384)])
def test_the_yarn_that_comes_back_is_the_published_one(size, original):
    assert SHAPES[size].yarn == Yarn(4, original)


def test_other_models_are_left_without_yarn(tmp_path, folder):
    dense = write_gguf(tmp_path / "m.gguf", random_weights("dense", CONFIG), "f16", **BARE)
    longer, llama = folder(max_position_embeddings=2048, **BARE), folder(model_type="llama", **BARE)
    assert [open_checkpoint(source).config.yarn for source in (dense, longer, llama)] == [None] * 3


def test_a_gguf_that_turns_scaling_off_is_obeyed_and_so_is_its_conversion(tmp_path, folder):
    def edit(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.NONE)

    path = write_gguf(tmp_path / "m.gguf", TERNARY, "pq2_0", edit=edit, **BARE)
    assert not np.array_equal(logits(path), logits(folder()))
    assert_same_bits(logits(convert(path, tmp_path / "out.gguf", "q2_0").path), logits(path))
