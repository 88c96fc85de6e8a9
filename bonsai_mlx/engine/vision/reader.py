"""Reads a prompt's images, on the thread that makes the request. No step waits for this."""

import hashlib
import struct
import threading
from collections.abc import Callable

from cachetools import LRUCache

from bonsai_mlx.base.errors import BonsaiError, InputError
from bonsai_mlx.engine.vision.placement import PromptImage
from bonsai_mlx.formats.images import ImageFile
from bonsai_mlx.models.loading.vision_checkpoint import VisionCheckpoint

_KEPT_PIXELS = 256 << 20  # Bytes. Clients send every image again with each turn.


class ImageReader:
    """Decodes and resizes images for one model. The first image opens the model's vision tower."""

    def __init__(
        self, open_tower: Callable[[], VisionCheckpoint], max_tokens: int, hash_weights: bool
    ) -> None:
        """With `hash_weights`, which a prompt cache needs, digests cover the tower's weights."""
        self._open_tower, self._max_tokens = open_tower, max_tokens
        self._hash_weights = hash_weights
        self._tower: tuple[VisionCheckpoint, bytes] | None = None
        self._recent = LRUCache[bytes, PromptImage](_KEPT_PIXELS, lambda kept: kept.pixels.nbytes)
        self._lock = threading.Lock()  # Also bounds memory, since one image is decoded at a time.

    def read(self, file: ImageFile) -> PromptImage:
        """Raises InputError if the file is damaged, or if the model cannot see."""
        with self._lock:
            if not (image := self._recent.get(file.digest)):
                image = self._recent[file.digest] = self._prepared(file)
            return image

    def _prepared(self, file: ImageFile) -> PromptImage:
        tower, identity = self._opened()
        grid = tower.config.grid(file.width, file.height, self._max_tokens)
        side = tower.config.token_side
        pixels = file.pixels(grid.columns * side, grid.rows * side)
        digest = hashlib.sha256(identity + struct.pack("<2I", *grid) + pixels.tobytes()).digest()
        return PromptImage(tower, grid, pixels, digest)

    def _opened(self) -> tuple[VisionCheckpoint, bytes]:
        if not self._tower:
            try:
                tower = self._open_tower()
                self._tower = tower, tower.digest() if self._hash_weights else b""
            except BonsaiError as error:  # The model is sound, and can answer without the image.
                raise InputError(str(error), options=["mmproj"]) from error
        return self._tower
