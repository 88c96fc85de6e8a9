"""The vision tower, and a model that reads its rows, against transformers."""

import io
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import Qwen2VLImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.reference import ReferenceEncoderOps
from bonsai_mlx.formats.images import ImageFile
from tests.helpers import assert_same_bits, engine_of, in_memory
from tests.models.oracles import seeing_twin
from tests.random_hybrid import random_hybrid
from tests.random_vision import CONFIG, PAD, encoded, image_logits, random_pixels, random_tower

TOWER = random_tower()
LIMITS = {"shortest_edge": 8 * 32**2, "longest_edge": 1024 * 32**2}


@cache
def models(block):
    checkpoint = random_hybrid(block=block)
    return checkpoint, seeing_twin(checkpoint, CONFIG, TOWER, PAD)


def noise(height, width):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), "u1"))


def processed(images):
    processor = Qwen2VLImageProcessorPil(
        size=LIMITS, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    return processor(images, return_tensors="pt")


@pytest.mark.parametrize(
    ("ours", "kind"), [(arithmetic.gelu_erf, "none"), (arithmetic.gelu_tanh, "tanh")]
)
def test_each_gelu_is_pytorch_s(ours, kind):
    x = np.concatenate([np.linspace(-12, 12, 10_001, dtype="f4"), np.float32([-1e9, 7e4, 1e9])])
    expected = torch.nn.functional.gelu(torch.tensor(x).double(), approximate=kind)
    np.testing.assert_allclose(ours(x), expected, rtol=2e-7, atol=4e-7)


def test_every_grid_is_that_of_transformers():
    rng = np.random.default_rng(0)
    sizes = [
        (1, 1),
        (80, 112),
        (30, 305),
        (3024, 4032),
        *np.int_(np.exp(rng.uniform(4, 9, (500, 2)))),
    ]
    for (height, width), most in zip(sizes, rng.choice([8, 256, 1024, 16384], 504), strict=True):
        expected = smart_resize(int(height), int(width), 32, 8 * 32**2, int(most) * 32**2)
        assert tuple(32 * n for n in CONFIG.grid(width, height, most)) == expected


@torch.no_grad()
def test_the_tower_s_rows_are_those_of_transformers(unrounded):
    """The bound is under what a float16 cache, or one GELU for both, would cost."""
    pixels = random_pixels(3, 7)
    inputs = processed([Image.fromarray(pixels)])
    expected = (
        models(None)[1].model.visual(inputs.pixel_values, inputs.image_grid_thw).pooler_output
    )
    np.testing.assert_allclose(encoded(ReferenceEncoderOps(), TOWER, pixels), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("block", "sizes"),
    [
        (128, [(150, 203)]),
        (None, [(64, 128)]),
        (128, [(96, 96), (96, 96), (30, 305), (1, 1)]),
    ],
)
@torch.no_grad()
def test_logits_after_images_are_those_of_transformers(unrounded, block, sizes):
    (checkpoint, oracle), images = models(block), [noise(*size) for size in sizes]
    prompt = [5, 6, 7, *[1, PAD, 2] * len(images), 8, 9, 10, 11]
    engine = engine_of(in_memory(checkpoint, backend="reference"))
    ids, found = image_logits(engine, TOWER, prompt, map(as_file, images))

    inputs, ids = processed(images), torch.tensor([ids])
    expected = oracle(input_ids=ids, mm_token_type_ids=(ids == PAD).int(), **inputs).logits[0]
    assert np.abs(found - expected.numpy()).max() < 2e-4 * expected.std()


def test_no_bit_depends_on_the_size_of_a_piece(monkeypatch):
    pixels = random_pixels(3, 6)
    whole = encoded(ReferenceEncoderOps(), TOWER, pixels)
    monkeypatch.setattr(ReferenceEncoderOps, "rows", 64)
    assert_same_bits(encoded(ReferenceEncoderOps(), TOWER, pixels), whole)


def as_file(image):
    image.save(data := io.BytesIO(), "PNG")
    return ImageFile(data.getvalue())
