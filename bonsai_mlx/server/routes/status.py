"""The routes that say what is served, and how it fares: /v1/models, /health and /metrics."""

import time
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response

from bonsai_mlx.protocols.request import Json
from bonsai_mlx.server.routing import Routes
from bonsai_mlx.server.worker import Worker


def add_routes(routes: Routes, worker: Worker[Any]) -> None:
    started = int(time.time())

    def model() -> Json:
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
        return {**openai, **anthropic, "context_length": context} if context else openai

    def metrics() -> Response:
        return Response(generate_latest(worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes.get("/v1/models/{name:path}", model)
    routes.get("/v1/models", lambda: {"object": "list", "data": [model()], "has_more": False})
    routes.get("/health", lambda: {"status": "ok", "backend": worker.describe().backend})
    routes.get("/metrics", metrics)
