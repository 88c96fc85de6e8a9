"""A prompt with an image, from its pixels to its logits, on each backend with a device."""

import gc

import numpy as np
import pytest

from bonsai_mlx import registry
from bonsai_mlx.backends.gpu.tuning import fallback
from bonsai_mlx.backends.step import ImageTokens, Span
from tests.gpus import EMULATED, make_device, needs_gpu
from tests.helpers import assert_same_bits, relative_errors
from tests.image_prompts import PAD, ask, image, text
from tests.image_prompts import start as start

pytestmark = [needs_gpu, pytest.mark.slow]


@pytest.fixture(params=["metal", "cuda"])
def gpu(request, monkeypatch, tmp_path):
    """The name of a GPU backend, which is emulated unless the machine has that GPU."""
    name = request.param
    monkeypatch.setenv("BONSAI_CACHE", str(tmp_path))
    monkeypatch.setattr(fallback, "fallbacks", lambda variant: ())  # No kernel may be replaced.
    if registry.BACKENDS[name].expected():
        yield name
    elif not EMULATED:
        pytest.skip("needs that GPU, or x86-64 Linux")
    elif name == "metal":
        entry = registry.GpuEntry(name, lambda: make_device(thorough=False))
        monkeypatch.setitem(registry.BACKENDS, name, entry)
        yield name
    else:
        from tests.emulator.driver import EmulatedCard, install

        monkeypatch.setitem(registry.BACKENDS, name, registry.GpuEntry(name, EmulatedCard))
        driver = install()
        yield name
        gc.collect()
        complaints = driver.complaints
        driver.reset()
        assert complaints == []


def predicted_states(engine):
    """The draft layer's results among an image's rows: in a long span, and then in a short one."""
    states, rows = np.random.default_rng(0).normal(size=(2, 12, 256)).astype(np.float32)
    ids, images = [*text(4), *[PAD] * 8], (ImageTokens(4, 2, 4),)
    long, short = Span(0, 10, 10, (0,), images=images), Span(10, 12, 2, (0,), images=images)
    first = engine._draft.advance(long, states[:10], ids[:10], dict(enumerate(rows[4:10], 4)))
    second = engine._draft.advance(short, states[10:], ids[10:], dict(enumerate(rows[10:])))
    return np.concatenate([first, second])


def test_a_gpu_gives_the_cpu_s_hash_and_drafts(start, gpu):
    prompt, engines = (
        [*text(3), image(2, 4), 7],
        [start(backend=b, draft="mtp") for b in (gpu, "cpu")],
    )
    found, expected = (ask(engine, prompt, max_tokens=3).logits_sha256 for engine in engines)
    assert engines[0].network.backend.name == gpu and found == expected
    assert_same_bits(*map(predicted_states, engines))


@pytest.mark.parametrize("half", [False, True], ids=["float32", "float16"])
def test_mlx_agrees_within_the_rounding_of_the_activations(start, monkeypatch, half):
    monkeypatch.setattr("bonsai_mlx.backends.mlx.backend.on_gpu", lambda: half)
    engines = [start(backend=backend, draft="mtp", kv="f16") for backend in ("mlx", "cpu")]
    assert ask(engines[0], [*text(3), image(2, 4), 7], max_tokens=3).prompt_tokens == 14
    assert relative_errors(*map(predicted_states, engines)).max() < 0.05
