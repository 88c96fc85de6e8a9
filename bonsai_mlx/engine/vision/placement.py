"""An image in a prompt, and the tokens and cache keys that stand for it.

A template writes one pad token for an image, which becomes one for each cell of the image's grid.
All images thus have the same token ids, so the caches go by *cache keys*. A text token's key is its
id. An image's keys are negative numbers from a hash of its pixels, its grid and the tower.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bonsai_mlx.backends.step import ImageTokens
from bonsai_mlx.base.arrays import Bytes, Floats
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.models.loading.vision import IMAGE_PAD
from bonsai_mlx.models.loading.vision_checkpoint import VisionCheckpoint
from bonsai_mlx.models.vision_config import Grid


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image that is ready for a vision tower."""

    tower: VisionCheckpoint
    grid: Grid
    pixels: Bytes  # RGB, [height, width, 3], filling the grid.
    digest: bytes  # Of the pixels, the grid and the tower.


@dataclass(eq=False)
class PlacedImage:
    """An image at its place in a request."""

    image: PromptImage
    tokens: ImageTokens
    rows: Floats | None = None  # The image's embeddings, held only while steps need them.


def place(
    ids: Sequence[int], images: Sequence[PromptImage], pad: int
) -> tuple[list[int], list[PlacedImage]]:
    """Repeat each image's pad token for its whole grid. Return the new ids, and the places."""
    pads = [index for index, token in enumerate(ids) if token == pad]
    if len(pads) != len(images):
        raise ModelError(
            f"The model's chat template wrote {IMAGE_PAD} {len(pads)} times for {len(images)} "
            "images. Use a template that shows each image once."
        )
    expanded: list[int] = []
    placed, copied = [], 0
    for index, image in zip(pads, images, strict=True):
        expanded += ids[copied:index]
        placed.append(PlacedImage(image, ImageTokens(len(expanded), *image.grid)))
        expanded += [pad] * image.grid.tokens
        copied = index + 1
    return [*expanded, *ids[copied:]], placed


def keys_through_images(ids: Sequence[int], images: Sequence[PlacedImage]) -> list[int]:
    """Return the keys of the tokens up to the last image's end.

    A key has 31 bits, too few to tell two images apart for certain. So the marker before an image
    gets a key from the hash too, and no token of an image matches on fewer than two.
    """
    keys = list(ids[: images[-1].tokens.stop]) if images else []
    for placed in images:
        first, stop = max(placed.tokens.start - 1, 0), placed.tokens.stop
        stream = hashlib.shake_128(placed.image.digest + str(keys[first]).encode())
        words = np.frombuffer(stream.digest(4 * (stop - first)), "<i4")
        keys[first:stop] = (words | np.int32(-(2**31))).tolist()
    return keys
