"""The routes that say what is served, and how it fares: /v1/models, /health and /metrics."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from bonsai_mlx.protocols.protocol import Json
from bonsai_mlx.server.metrics import Metrics
from bonsai_mlx.server.routing import Routes


class Served(NamedTuple):
    name: str
    backend: str
    context: int | None = None  # An image model has none.


def add_routes(routes: Routes, metrics: Metrics, served: Callable[[], Served]) -> None:
    """They run on the event loop, so that they answer even when every thread is busy."""
    started = int(time.time())

    async def model() -> Json:
        """Both APIs have this route, and their fields do not clash."""
        name, _, context = served()
        openai = {"id": name, "object": "model", "created": started, "owned_by": "bonsai-mlx"}
        anthropic = {
            "type": "model",
            "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
            "display_name": name,
            "lifecycle": "active",
            "max_input_tokens": context,
        }
        return {**openai, **anthropic, "context_length": context} if context else openai

    async def models() -> Json:
        return {"object": "list", "data": [await model()], "has_more": False}

    async def health() -> Json:
        return {"status": "ok", "backend": served().backend}

    async def measured() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes.add("GET", "/v1/models/{name:path}", model)
    routes.add("GET", "/v1/models", models)
    routes.add("GET", "/health", health)
    routes.add("GET", "/metrics", measured)
