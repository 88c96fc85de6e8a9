"""OpenAI's /v1/images/generations, one picture at a time."""

import asyncio
import base64
import threading
import time
from concurrent.futures import CancelledError
from dataclasses import asdict, replace

from starlette.responses import Response
from starlette.types import Scope, Send

from bonsai_mlx.base.checks import check_choice, check_number
from bonsai_mlx.image.pipeline import Progress, check_prompt
from bonsai_mlx.image.request import MAX_SEED, ImageRequest, parse_size
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.request import Json
from bonsai_mlx.server.errors import json_response
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.streaming import QueuedResponse
from bonsai_mlx.server.worker import ImageWorker

MAX_IMAGES = 10  # In a request, as at OpenAI.


class ImageResponse(QueuedResponse[ImageWorker]):
    """Checks a request for images, and generates them when it is sent."""

    def __init__(self, body: Body, worker: ImageWorker, settings: Settings) -> None:
        super().__init__(worker, settings)
        size = body.take("size", str, "auto")
        options = body.options("seed", "steps", num_inference_steps="steps")
        if options.get("seed") == -1:  # As in other local servers, that means any.
            del options["seed"]
        sides = {} if size == "auto" else parse_size(size)
        form, file = body.raw("response_format", "b64_json"), body.raw("output_format", "png")
        self._request = ImageRequest.parse(body.take("prompt", str), **options, **sides)
        self._count = check_number("n", body.raw("n", 1), int, 1, MAX_IMAGES)
        self._format = check_choice("output_format", file, ["png", "jpeg", "webp"])
        quality = body.raw("output_compression", 100)  # Of a JPEG or WebP file.
        self._quality = check_number("output_compression", quality, int, 0, 100)
        self._as_url = check_choice("response_format", form, ["b64_json", "url"]) == "url"
        body.accept_only("stream", False)
        body.accept_off("partial_images", 0)
        body.accept_off("background", "auto", "opaque")
        body.finish("user", "safety_identifier", "quality", "style", "moderation")
        check_prompt(worker.model, self._request.prompt)

    def _image(self, index: int, progress: Progress) -> Json:
        request = replace(self._request, seed=(self._request.seed + index) % (MAX_SEED + 1))
        image = self._worker.model.generate(**asdict(request), progress=progress)
        text = base64.b64encode(image.encoded(self._format, quality=self._quality)).decode()
        if self._as_url:
            return {"seed": request.seed, "url": f"data:image/{self._format};base64,{text}"}
        return {"seed": request.seed, "b64_json": text}

    def _generate(self, progress: Progress) -> Response:
        data = [self._image(index, progress) for index in range(self._count)]
        size = f"{self._request.width}x{self._request.height}"
        result = {"data": data, "output_format": self._format, "size": size}
        return json_response({"created": int(time.time()), **result})

    async def _run(self, scope: Scope, send: Send) -> Response:
        abandoned, worker = threading.Event(), self._worker

        def progress(*_: object) -> None:
            worker.note_progress()
            if abandoned.is_set():
                raise CancelledError

        try:
            return await asyncio.wrap_future(worker.painter.submit(self._generate, progress))
        finally:
            abandoned.set()
