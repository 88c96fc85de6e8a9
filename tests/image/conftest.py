from functools import cache

import pytest

from bonsai_mlx.image.decoder import VaeDecoder
from tests.image import packs


@pytest.fixture(scope="session")
def pack(tmp_path_factory):
    """Return a function that makes, once, a pack's folder and its weights."""

    @cache
    def make(bits=2):
        folder = tmp_path_factory.mktemp("pack")
        return folder, packs.write_pack(folder, bits)

    return make


@pytest.fixture
def decoded(monkeypatch):
    """The latents of each picture, as they reach the decoder."""
    seen, decode = [], VaeDecoder.decode

    def noting(self, latents, progress):
        seen.append(latents)
        return decode(self, latents, progress)

    monkeypatch.setattr(VaeDecoder, "decode", noting)
    return seen
