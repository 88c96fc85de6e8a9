"""The text-to-image pipeline: encode the prompt, denoise the latents in steps, and decode."""

import logging
import threading
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache

from bonsai_mlx import registry
from bonsai_mlx.backends.arrays.protocol import ArrayOps
from bonsai_mlx.base import machine
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.checks import check_switch
from bonsai_mlx.base.display import card
from bonsai_mlx.base.errors import BackendError, ModelError
from bonsai_mlx.base.files import format_size
from bonsai_mlx.hub import DEFAULT_IMAGE_MODEL
from bonsai_mlx.hub.sources import Source, locate_pack
from bonsai_mlx.image import encoder, schedule
from bonsai_mlx.image.decoder import VaeDecoder
from bonsai_mlx.image.demo import demo_pack
from bonsai_mlx.image.pack import ImagePack, Part, open_pack
from bonsai_mlx.image.picture import Picture
from bonsai_mlx.image.request import CELL, SIDE, STEPS, ImageRequest
from bonsai_mlx.models.flux2 import FEATURES, Flux2

log = logging.getLogger(__name__)

Progress = Callable[[str, int, int], None]  # Takes the stage's name, and parts done and in all.
Stage = TypeVar("Stage")

_ENCODINGS = 4  # How many of the latest prompts' encodings are kept, at 16 MB each.


def load(
    model: Source = DEFAULT_IMAGE_MODEL,
    *,
    backend: str = "auto",
    threads: int | None = None,
    exact: bool = False,
    keep: bool = False,
    cpu_encoder: bool = False,
) -> "ImageModel":
    """Open an image model by its short name, repo or folder, downloading it if need be.

    `exact` makes up for the rounding of activations to int8, in twice the time. With `keep`, the
    stages that fit in memory stay loaded between pictures. `cpu_encoder` encodes on the CPU.
    """
    backends = registry.image_backends(backend)
    threads, exact = machine.thread_count(threads), check_switch("exact", exact)
    keep = check_switch("keep", keep)
    cpu = registry.usable("cpu") if check_switch("cpu_encoder", cpu_encoder) else None
    encoder_ops = cpu.array_ops(threads, exact) if cpu else None
    pack = demo_pack() if model == "demo" else open_pack(locate_pack(model))
    return ImageModel(pack, backends, threads, encoder_ops, exact, keep)


def check_prompt(model: "ImageModel", prompt: str) -> None:
    """Refuse a prompt that is too long, without waiting for the picture that is being made."""
    encoder.prompt_ids(model._pack.tokenizer, prompt)


def limit_memory(model: "ImageModel", limit: int | None) -> None:
    """Keep a model within this many bytes, since others need the rest. None lifts the limit."""
    model._limit = limit


def memory_needed(pack: ImagePack, width: int, height: int) -> int:
    """The bytes that a picture takes to make, if no stage is kept."""
    tokens = encoder.ROWS + (width // CELL) * (height // CELL)
    return max(
        pack.transformer.size + pack.transformer.config.working_bytes(tokens),
        pack.decoder.size + pack.decoder.config.working_bytes(width * height),
    )


class ImageModel:
    """An image model, made by `load`. Threads may share it, and take turns to make pictures."""

    def __init__(
        self,
        pack: ImagePack,
        backends: list[str],
        threads: int,
        encoder_ops: ArrayOps | None,
        exact: bool,
        keep: bool,
    ) -> None:
        self._pack, self._backends, self._threads = pack, backends, threads
        self._encoder_ops, self._exact, self._keep = encoder_ops, exact, keep
        self._limit: int | None = None
        self._lock = threading.Lock()
        self._stages: dict[Part[Any], Any] = {}  # The stages to keep. None until one is loaded.
        self._encodings: LRUCache[str, Floats] = LRUCache(_ENCODINGS)
        self._start()

    @property
    def name(self) -> str:
        return self._pack.name

    @property
    def backend(self) -> str:
        return self._ops.name

    def generate(
        self,
        prompt: str,
        *,
        seed: int | None = None,
        steps: int = STEPS,
        width: int = SIDE,
        height: int = SIDE,
        progress: Progress | None = None,
    ) -> Picture:
        """Return a Pillow image. `progress` is called often, and may raise to give up."""
        request = ImageRequest.parse(prompt, seed, steps, width, height)
        return self._paint(request, progress, each_step=False)[0]

    def progression(
        self,
        prompt: str,
        *,
        seed: int | None = None,
        steps: int = STEPS,
        width: int = SIDE,
        height: int = SIDE,
        progress: Progress | None = None,
    ) -> list[Picture]:
        """Return the picture that the model foresees at each step. The last is `generate`'s."""
        request = ImageRequest.parse(prompt, seed, steps, width, height)
        return self._paint(request, progress, each_step=True)

    def __repr__(self) -> str:
        return f"<ImageModel {self.name} on {self.backend}>"

    def _repr_html_(self) -> str:
        config = self._pack.transformer.config
        blocks = f"FLUX.2: {config.double_blocks} double and {config.single_blocks} single blocks"
        return card(self.name, blocks, self.backend)

    def _start(self) -> None:
        """Switch to the first of the remaining backends that works."""
        self._stages.clear()
        self._encodings.clear()
        try:
            self._ops = registry.usable(self._backends[0]).array_ops(self._threads, self._exact)
        except BackendError as reason:
            self._fall_back(reason)

    def _fall_back(self, reason: BackendError) -> None:
        """Give up on the current backend, or raise `reason` if no other is left."""
        if len(self._backends) == 1:
            raise reason
        log.warning("Using %s instead of %s. %s", self._backends[1], self._backends[0], str(reason))
        self._backends = self._backends[1:]
        self._start()

    def _paint(
        self, request: ImageRequest, progress: Progress | None, each_step: bool
    ) -> list[Picture]:
        """Run the three stages, starting again on the next backend if this one fails."""
        raised: list[Exception] = []

        def report(stage: str, done: int, total: int) -> None:
            try:
                if progress:
                    progress(stage, done, total)
            except Exception as error:
                raised.append(error)
                raise

        with self._lock:
            while True:
                self._plan(request)
                try:
                    text = self._encode(request.prompt, report)
                    guesses = self._denoise(request, text, report, each_step)
                    return self._decode(request, guesses, report)
                except BackendError as reason:
                    if raised:  # MLX's session takes the caller's error for its own.
                        raise raised.pop() from None
                    self._fall_back(reason)

    def _plan(self, request: ImageRequest) -> None:
        """Refuse a picture that cannot fit. Keep stages within the limit, or half of memory."""
        pack, memory = self._pack, self._limit or machine.memory()
        needed = memory_needed(pack, request.width, request.height)
        if needed > memory:
            raise ModelError(
                f"A picture of {request.width}x{request.height} needs {format_size(needed)} of "
                f"memory, and there is {format_size(memory)}."
            )
        stages = {}
        for part in (pack.transformer, pack.decoder, pack.encoder):
            if self._keep and needed + part.size <= (self._limit or memory / 2):
                stages[part], needed = self._stages.get(part), needed + part.size
        self._stages = stages

    def _stage(self, part: Part[Any], make: Callable[..., Stage], ops: ArrayOps) -> Stage:
        """Return a part's network, loading it unless it was kept from an earlier picture."""
        stage: Stage = self._stages.get(part) or make(part.config, part.read, ops)
        if part in self._stages:
            self._stages[part] = stage
        return stage

    def _encode(self, prompt: str, progress: Progress) -> Floats:
        pack, ops = self._pack, self._encoder_ops or self._ops
        if prompt not in self._encodings:
            ids = encoder.prompt_ids(pack.tokenizer, prompt)
            make = partial(encoder.Encoder, keep=pack.encoder in self._stages)
            with ops.session():
                text = self._stage(pack.encoder, make, ops).encode(
                    ids, pack.tokenizer.markers[encoder.PADDING], partial(progress, "Encoding")
                )
            self._encodings[prompt] = self._finite(text, "text encoder")
        return self._encodings[prompt]

    def _denoise(
        self, request: ImageRequest, text: Floats, progress: Progress, each_step: bool
    ) -> list[Floats]:
        """Return guesses at the latents without any noise. The last step's guess is the result."""
        levels = schedule.noise_levels(request.steps, request.grid[0] * request.grid[1])
        latents, guesses = schedule.noise(request.seed, FEATURES, *request.grid), []
        progress("Loading", 0, 1)
        with self._ops.session():
            transformer = self._stage(self._pack.transformer, Flux2, self._ops)
            for step, (level, following) in enumerate(pairwise(levels), 1):
                report = partial(progress, f"Step {step} of {request.steps}")
                velocity = transformer.velocity(latents, text, level, report)
                if each_step or step == request.steps:
                    guesses.append(latents - level * velocity)
                latents = self._finite(latents + (following - level) * velocity, "transformer")
            del transformer  # Before the session's end, which gives a device's memory back.
        return guesses

    def _decode(
        self, request: ImageRequest, guesses: list[Floats], progress: Progress
    ) -> list[Picture]:
        made_by = {"model": self.name, "backend": self.backend, "exact": self._exact}
        with self._ops.session():
            decoder = self._stage(self._pack.decoder, VaeDecoder, self._ops)
            values = (decoder.decode(guess, partial(progress, "Decoding")) for guess in guesses)
            return [Picture(self._finite(v, "VAE"), asdict(request) | made_by) for v in values]

    def _finite(self, values: Floats, stage: str) -> Floats:
        if not np.isfinite(values).all():
            raise ModelError(f"{self.name} is damaged: its {stage} gave infinity or NaN.")
        return values
