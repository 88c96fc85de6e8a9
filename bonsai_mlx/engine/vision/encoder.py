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

    digest: bytes
    steps: Generator[None, None, Floats]


class ImageEncoder:
    """Gives requests the embeddings, a row for each token, of images that prefill will soon reach.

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
        reach = self._network.backend.step_limits.tokens
        waiting = {r: placed for r in requests if (placed := r.awaited_image(reach))}
        # An interrupt would end the job's generator, so the job is put back only after its step.
        job, self._job = self._job, None
        if job and not any(placed.image.digest == job.digest for placed in waiting.values()):
            job = None
        for placed in waiting.values():
            placed.rows = self._recent.get(placed.image.digest)
            if not job and placed.rows is None:
                job = _Job(placed.image.digest, self._encode(placed.image))
        if job:
            self._continue(job, {r: p for r, p in waiting.items() if p.image.digest == job.digest})
        return bool(waiting)

    def close(self) -> None:
        self._tower = self._job = None
        self._recent.clear()

    def _continue(self, job: _Job, waiting: dict[Request, PlacedImage]) -> None:
        """Take a job's next step. Its result or its error goes to the requests that await it."""
        try:
            next(job.steps)
            self._job = job
        except StopIteration as end:
            for placed in waiting.values():
                placed.rows = end.value
        except Exception as error:
            for request in waiting:
                request.fail(error)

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
