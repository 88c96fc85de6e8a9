"""Runs the vision tower between the engine's steps, a little at a time."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.vision.placement import PlacedImage, PromptImage
from bonsai_mlx.models.network import Network
from bonsai_mlx.models.vision_tower import VisionTower

# Bytes. Rows are needed again when an edit before an image leaves its KV pages of no use.
_KEPT_ROWS = 128 << 20


class _Job(NamedTuple):
    """An image that is partly encoded."""

    image: PromptImage
    steps: Generator[None, None, Floats]


class ImageEncoder:
    """Gives requests the rows of each image that their prefill is about to reach.

    An image whose tokens the caches supplied is never reached, and so never encoded.
    """

    def __init__(self, network: Network, make_room: Callable[[int], None]) -> None:
        """`make_room` is called with the tower's size, before the tower is loaded."""
        self._network, self._make_room = network, make_room
        self._recent = LRUCache[bytes, Floats](_KEPT_ROWS, lambda rows: rows.nbytes)
        self._tower: VisionTower | None = None
        self._job: _Job | None = None

    def advance(self, requests: Sequence[Request]) -> bool:
        """Take one step of encoding, if any request awaits an image. Return whether any did."""
        # An interrupt would end the job's generator, so the job is put back only after its step.
        job, self._job = self._job, None
        awaited = {image.image.digest: image.image for r in requests if (image := self._next(r))}
        if not awaited:
            return False
        if known := next((digest for digest in awaited if digest in self._recent), None):
            self._deliver(requests, known, self._recent[known])
            self._job = job
            return True
        image = job.image if job and job.image.digest in awaited else next(iter(awaited.values()))
        try:
            if not job or job.image is not image:
                job = _Job(image, self._encode(image))
            next(job.steps)
            self._job = job
        except StopIteration as end:
            self._deliver(requests, image.digest, end.value)
        except Exception as error:  # This fails only the requests with that image.
            for request in requests:
                if (placed := self._next(request)) and placed.image.digest == image.digest:
                    request.fail(error)
        return True

    def close(self) -> None:
        self._tower = self._job = None
        self._recent.clear()

    def _next(self, request: Request) -> PlacedImage | None:
        return request.awaited_image(self._network.backend.step_limits.tokens)

    def _encode(self, image: PromptImage) -> Generator[None, None, Floats]:
        if not self._tower:
            self._make_room(image.tower.size)
            ops = self._network.backend.encoder_ops()
            self._tower = VisionTower(image.tower.config, image.tower.read, ops)
        rows = yield from self._tower.encode(image.pixels)
        if not np.isfinite(rows).all():
            raise ModelError(f"{image.tower.path} gave rows that are not finite. It is damaged.")
        if rows.nbytes <= _KEPT_ROWS:
            self._recent[image.digest] = rows
        return rows

    def _deliver(self, requests: Sequence[Request], digest: bytes, rows: Floats) -> None:
        for request in requests:
            if (placed := self._next(request)) and placed.image.digest == digest:
                placed.rows = rows
