"""An engine whose prompts are lists of token ids and images, for tests that count tokens."""

import io
from dataclasses import replace
from types import SimpleNamespace

import pytest
from PIL import Image

from bonsai_mlx.engine.loading import startup
from bonsai_mlx.engine.options import Options
from bonsai_mlx.formats.images import ImageFile
from tests import seeing
from tests.helpers import engine_of, in_memory, token_ids
from tests.random_hybrid import random_hybrid
from tests.random_vision import CONFIG, random_pixels, random_tower

TOKENS = seeing.vocabulary()
MODEL = random_hybrid(block=128, draft_layer=True, vocabulary=len(TOKENS.tokens))
MODEL = replace(MODEL, vocabulary=TOKENS)
PAD = TOKENS.tokens.index("<|image_pad|>")
OPTIONS = {"max_tokens": 12, "seed": 1, "ignore_eos": True, "fingerprint": True}


def image(rows, columns, seed=0):
    Image.fromarray(random_pixels(rows, columns, seed)).save(data := io.BytesIO(), "BMP")
    return ImageFile(data.getvalue())


def text(count, seed=0):
    return token_ids(count, seed, vocabulary=256)


@pytest.fixture
def start(monkeypatch):
    """Start an engine with a random tower, whose prompts are lists of token ids and images."""

    def started(tower=None, name=b"tower", **options):
        read = (tower or random_tower()).__getitem__
        opened = SimpleNamespace(config=CONFIG, read=read, size=10**6, digest=lambda: name, path="")
        monkeypatch.setattr(startup, "open_vision", lambda *_: opened)
        engine = engine_of(in_memory(MODEL, **{"draft": "off", "threads": 1} | options))
        build, read_image = engine.prompts.build, engine.prompts._read_image

        def with_images(parts, options):
            ids = [i for p in parts for i in ([1, PAD, 2] if isinstance(p, ImageFile) else [p])]
            images = [read_image(part) for part in parts if isinstance(part, ImageFile)]
            return *build(ids, options)[:2], images

        engine.prompts.build = with_images
        return engine

    return started


def ask(engine, *prompts, **options):
    parsed = Options.parse(OPTIONS | options)
    replies = engine.all_replies([engine.generation(prompt, parsed) for prompt in prompts])
    return replies[0] if len(prompts) == 1 else replies
