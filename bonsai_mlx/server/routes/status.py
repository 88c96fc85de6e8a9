"""The routes that say how the server fares: /health and /metrics."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response

from bonsai_mlx.protocols.request import Json
from bonsai_mlx.server.pool import Pool
from bonsai_mlx.server.routing import Routes


def add_routes(routes: Routes, pool: Pool) -> None:
    def health() -> Json:
        pool.offers.check_open()
        return {"status": "ok", "backend": pool.backend}

    def metrics() -> Response:
        return Response(generate_latest(pool.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes.get("/health", health)
    routes.get("/metrics", metrics)
