"""The routes that list models, and llama-server's two that load and unload them."""

import time
from contextlib import suppress
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.request import Json
from bonsai_mlx.server.errors import json_response
from bonsai_mlx.server.offers import Offer
from bonsai_mlx.server.pool import Pool, State
from bonsai_mlx.server.routing import Routes

_STATUS = {State.WAITING: "loading", State.LOADING: "loading", State.LOADED: "loaded"}


def add_routes(routes: Routes, pool: Pool) -> None:
    started = int(time.time())

    async def retrieve(request: Request) -> Response:
        offer = await pool.offers.find(request.path_params["name"], any_name=True)
        return json_response(await _described(pool, offer, started))

    async def listing(_: Request) -> Response:
        data = []
        for offer in await pool.offers.scan():
            with suppress(BonsaiError):  # A request for such a model says what is wrong with it.
                data.append(await _described(pool, offer, started))
        return json_response({"object": "list", "data": data, "has_more": False})

    def loaded(body: Body, _: object) -> Json:
        body.finish()
        return {"success": True}

    async def load(body: Body) -> Response:
        name = body.peek("model")
        offer = await pool.offers.find(name if isinstance(name, str) else "")
        return routes.with_model(body, loaded, pictures=offer.makes_pictures)

    async def unload(body: Body) -> Json:
        offer = await pool.offers.find(body.take("model", str, ""))
        body.finish()
        await pool.unload(offer)
        return {"success": True}

    routes.add("GET", "/v1/models/{name:path}", retrieve)
    routes.add("GET", "/v1/models", listing)
    routes.post("/models/load", load)
    routes.post("/models/unload", unload)


async def _described(pool: Pool, offer: Offer, created: int) -> Json:
    """A model's description, with the fields of OpenAI, Anthropic, OpenRouter and llama-server."""
    facts, tenant = await pool.facts(offer), pool.tenant(offer)
    status = {"value": _STATUS.get(tenant.state, "unloaded") if tenant else "unloaded"}
    openai = {"id": offer.name, "object": "model", "created": created, "owned_by": "bonsai-mlx"}
    if offer.makes_pictures:
        return openai | {"status": status}
    described = openai | {
        "type": "model",
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "display_name": offer.name,
        "lifecycle": "active",
        "max_input_tokens": facts.context,
        "context_length": facts.context,
        "status": status,
    }
    if facts.sees is None:
        return described
    inputs = ["text", "image"] if facts.sees else ["text"]
    return described | {"architecture": {"input_modalities": inputs}}
