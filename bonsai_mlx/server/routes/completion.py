"""llama-server's routes for editors: /completion, /infill and /props."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from bonsai_mlx.engine.scheduler import MAX_RUNNING
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.dispatch import COMPLETIONS
from bonsai_mlx.protocols.request import ApiRequest, Json
from bonsai_mlx.server.pool import Pool
from bonsai_mlx.server.routing import Routes
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.streaming import GenerationResponse
from bonsai_mlx.server.worker import EngineWorker


def add_routes(routes: Routes, pool: Pool, settings: Settings) -> None:
    def complete(protocol: type[ApiRequest], body: Body, worker: EngineWorker) -> Response:
        request = protocol(body, worker.name, worker.model.tokenizer)
        return GenerationResponse(request, worker, settings)

    async def props(request: Request) -> Response:
        offer = await pool.choose(request.query_params.get("model", ""), any_name=True)
        sees = (await pool.facts(offer)).sees is not False

        def describe(_: Body, worker: EngineWorker) -> Json:
            return {
                "chat_template": worker.model.prompts.template.source or "",
                "default_generation_settings": {"n_ctx": worker.model.context},
                "total_slots": MAX_RUNNING,
                "model_alias": worker.name,
                "modalities": {"vision": sees, "audio": False},
            }

        return routes.with_model(Body({"model": offer.name}), describe)

    for path, protocol in COMPLETIONS.items():
        routes.post_to_model(path, partial(complete, protocol))
    routes.add("GET", "/props", props)
