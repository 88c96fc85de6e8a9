"""llama-server's routes for editors: /completion, /infill and /props."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from bonsai_mlx.engine.scheduler import MAX_RUNNING
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.dispatch import COMPLETIONS
from bonsai_mlx.protocols.request import ApiRequest
from bonsai_mlx.server.errors import json_response
from bonsai_mlx.server.holding import Wanted, wanted_offer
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
        offer = await wanted_offer(pool, Wanted(request.query_params.get("model", "")))
        facts = await pool.facts(offer)  # Any web page can send a GET, so none may load a model.
        return json_response(
            {
                "chat_template": facts.chat_template or "",
                "default_generation_settings": {"n_ctx": facts.context},
                "total_slots": MAX_RUNNING,
                "model_alias": offer.name,
                "modalities": {"vision": facts.sees is not False, "audio": False},
            }
        )

    for path, protocol in COMPLETIONS.items():
        routes.post_to_model(path, partial(complete, protocol))
    routes.add("GET", "/props", props)
