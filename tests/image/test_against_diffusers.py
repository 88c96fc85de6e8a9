from functools import cache

import numpy as np
import pytest

from bonsai_mlx import image, registry
from bonsai_mlx.models import flux2
from bonsai_mlx.registry import GpuEntry
from tests import gpus
from tests.image import packs
from tests.image.packs import decibels, relative_error

pytestmark = pytest.mark.slow

ODD = {"prompt": "A bonsai in the snow", "seed": 2**40 + 7, "steps": 4, "width": 80, "height": 48}
ONE_STEP = ODD | {"steps": 1, "width": 16, "height": 144}
LONG = ODD | {"prompt": "A very long prompt. " * 32, "steps": 2}  # Nearly all 512 tokens.


@pytest.fixture(scope="module")
def expected(pack):
    oracle = cache(lambda bits: packs.oracle(pack(bits)[1]))
    return cache(lambda bits, **asked: oracle(bits)(**asked))


@pytest.mark.parametrize(("bits", "asked"), [(2, ODD), (1, ODD), (1, ONE_STEP), (2, LONG)])
def test_the_latents_and_the_picture_are_diffusers(pack, expected, decoded, bits, asked):
    latents, picture = expected(bits, **asked)
    assert np.asarray(picture).std() > 30

    unrounded = image.load(pack(bits)[0], backend="reference").generate(**asked)
    assert np.abs(decoded[-1] - latents).max() < 1e-4 and decibels(unrounded, picture) > 65

    shipped = image.load(pack(bits)[0], backend="cpu").generate(**asked)
    assert shipped.size == picture.size and decibels(shipped, picture) > 35


def test_outliers_blur_int8_activations_and_exact_restores_them(
    pack, expected, decoded, monkeypatch
):
    gains, modulated = np.ones(256, np.float32), flux2._modulated
    gains[packs.UNREAD] = 64
    monkeypatch.setattr(flux2, "_modulated", lambda *given: modulated(*given) * gains)
    latents, picture = expected(2, **ODD)
    for exact in (False, True):
        made = image.load(pack(2)[0], backend="cpu", exact=exact).generate(**ODD)
    blurred, restored = (relative_error(found, latents) for found in decoded)
    assert blurred > 0.02 and restored < 1e-3 and decibels(made, picture) > 55


@pytest.mark.parametrize(
    ("backend", "bits", "least"),
    [("mlx", 2, 55), pytest.param("metal", 1, 35, marks=gpus.needs_gpu)],
)
def test_a_mac_s_backends_paint_the_same_picture(pack, expected, monkeypatch, backend, bits, least):
    device = GpuEntry("metal", lambda: gpus.make_device(thorough=False))
    monkeypatch.setitem(registry.BACKENDS, "metal", device)
    # The two have one encoder, which is slow on MLX's CPU device.
    model = image.load(pack(bits)[0], backend=backend, cpu_encoder=backend == "metal")
    made = model.generate(**ONE_STEP)
    assert made.settings["backend"] == backend
    assert decibels(made, expected(bits, **ONE_STEP)[1]) > least
