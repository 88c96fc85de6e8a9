"""An image model's server: OpenAI's /v1/images/generations, one picture at a time."""

import asyncio
import base64
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Self

from starlette.responses import Response
from starlette.types import Scope, Send

from bonsai_mlx.base.checks import check_choice, check_number
from bonsai_mlx.image import ImageModel
from bonsai_mlx.image.pipeline import Progress, check_prompt
from bonsai_mlx.image.request import MAX_SEED, ImageRequest, parse_size
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.protocol import Json
from bonsai_mlx.server.failures import json_response
from bonsai_mlx.server.guards.admission import Queue, loaded
from bonsai_mlx.server.metrics import Metrics
from bonsai_mlx.server.routes import status
from bonsai_mlx.server.routing import Routes
from bonsai_mlx.server.run import host
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.streaming import Answer

log = logging.getLogger(__name__)

ROUTE = "/v1/images/generations"
MAX_PICTURES = 10  # In a request, as at OpenAI.


def serve(load: Callable[[], ImageModel], settings: Settings) -> None:
    painter, metrics = Painter(settings.max_requests), Metrics()

    def served() -> status.Served:
        return status.Served(painter.model.name, painter.model.backend)

    routes = Routes(settings, [ROUTE, "/v1/models", "/health"])
    routes.post(ROUTE, lambda body: _Pictures(_Order.read(body), painter, settings))
    status.add_routes(routes, metrics, served)
    host(routes.app, metrics, lambda: painter.start(load), painter.stop, settings)


class Painter:
    """The model, and the one thread that runs it, so that requests are served in their order."""

    def __init__(self, max_requests: int) -> None:
        self.queue, self.thread = Queue(max_requests), ThreadPoolExecutor(1)
        self._model: ImageModel | None = None

    @property
    def model(self) -> ImageModel:
        return loaded(self._model)

    def start(self, load: Callable[[], ImageModel]) -> None:
        self._model = load()
        log.info("Serving %s on %s", self._model.name, self._model.backend)

    def stop(self) -> None:
        self.thread.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class _Order:
    request: ImageRequest
    count: int
    format: str
    quality: int  # Of a JPEG or WebP file.
    as_url: bool

    @classmethod
    def read(cls, body: Body) -> Self:
        size = body.take("size", str, "auto")
        settings = body.options("seed", "steps", num_inference_steps="steps")
        if settings.get("seed") == -1:  # As in other local servers, that means any.
            del settings["seed"]
        sides = {} if size == "auto" else parse_size(size)
        form, file = body.raw("response_format", "b64_json"), body.raw("output_format", "png")
        order = cls(
            ImageRequest.parse(body.take("prompt", str), **settings, **sides),
            check_number("n", body.raw("n", 1), int, 1, MAX_PICTURES),
            check_choice("output_format", file, ["png", "jpeg", "webp"]),
            check_number("output_compression", body.raw("output_compression", 100), int, 0, 100),
            check_choice("response_format", form, ["b64_json", "url"]) == "url",
        )
        body.only("stream", False)
        body.off("partial_images", 0)
        body.off("background", "auto", "opaque")
        body.finish("model", "user", "safety_identifier", "quality", "style", "moderation")
        return order

    def fill(self, model: ImageModel, progress: Progress) -> Response:
        def picture(index: int) -> Json:
            request = replace(self.request, seed=(self.request.seed + index) % (MAX_SEED + 1))
            made = model.generate(**asdict(request), progress=progress)
            text = base64.b64encode(made.encoded(self.format, quality=self.quality)).decode()
            url = f"data:image/{self.format};base64,{text}"
            return {"seed": request.seed, **({"url": url} if self.as_url else {"b64_json": text})}

        data = [picture(index) for index in range(self.count)]
        size = f"{self.request.width}x{self.request.height}"
        return json_response(
            {"created": int(time.time()), "data": data, "output_format": self.format, "size": size}
        )


class _Pictures(Answer):
    def __init__(self, order: _Order, painter: Painter, settings: Settings) -> None:
        super().__init__(painter.queue, settings.timeout)
        check_prompt(painter.model, order.request.prompt)
        self._order, self._painter = order, painter

    async def _run(self, scope: Scope, send: Send) -> Response:
        abandoned, painter = threading.Event(), self._painter

        def progress(*_: object) -> None:
            painter.queue.note_progress()
            if abandoned.is_set():
                raise CancelledError

        try:
            work = painter.thread.submit(self._order.fill, painter.model, progress)
            return await asyncio.wrap_future(work)
        finally:
            abandoned.set()
