"""The routes that say what is served, and how it fares: /v1/models, /health and /metrics."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from bonsai_mlx.protocols.request import Json
from bonsai_mlx.server.errors import json_response
from bonsai_mlx.server.routing import Routes
from bonsai_mlx.server.worker import Worker


def add_routes(
    routes: Routes, worker: Worker[Any], can_see: Callable[[], bool | None] = lambda: None
) -> None:
    """`can_see` tells whether the model takes images, if that is known. It may read files."""
    started = int(time.time())

    async def model() -> Json:
        """The model's description, with both OpenAI's fields and Anthropic's."""
        name, _, context = worker.describe()
        openai = {"id": name, "object": "model", "created": started, "owned_by": "bonsai-mlx"}
        anthropic = {
            "type": "model",
            "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
            "display_name": name,
            "lifecycle": "active",
            "max_input_tokens": context,
        }
        described = {**openai, **anthropic, "context_length": context} if context else openai
        if (sees := await asyncio.to_thread(can_see)) is None:
            return described
        inputs = ["text", "image"] if sees else ["text"]
        return described | {"architecture": {"input_modalities": inputs}}  # As at OpenRouter.

    async def retrieve(_: Request) -> Response:
        return json_response(await model())

    async def listing(_: Request) -> Response:
        return json_response({"object": "list", "data": [await model()], "has_more": False})

    def metrics() -> Response:
        return Response(generate_latest(worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes.add("GET", "/v1/models/{name:path}", retrieve)
    routes.add("GET", "/v1/models", listing)
    routes.get("/health", lambda: {"status": "ok", "backend": worker.describe().backend})
    routes.get("/metrics", metrics)
