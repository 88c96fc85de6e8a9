"""A language model's server, with its table of routes."""

from collections.abc import Callable
from functools import partial

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from bonsai_mlx.base.errors import InputError, ModelError
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.options import Options, Prompt
from bonsai_mlx.hub.sources import is_on_hub
from bonsai_mlx.models.loading.vision import own_tower, takes_images
from bonsai_mlx.protocols.anthropic import Messages
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.dispatch import PROTOCOLS, options_for
from bonsai_mlx.protocols.openai import ChatCompletion, TextCompletion
from bonsai_mlx.protocols.request import ApiRequest
from bonsai_mlx.protocols.store import ResponseStore
from bonsai_mlx.server.errors import json_response
from bonsai_mlx.server.page import routes as page
from bonsai_mlx.server.routes import status, tokens
from bonsai_mlx.server.routes.embeddings import EmbeddingResponse
from bonsai_mlx.server.routing import Routes
from bonsai_mlx.server.run import serve_app
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.streaming import GenerationResponse
from bonsai_mlx.server.worker import EngineWorker


def serve(load: Callable[[], Engine], settings: Settings) -> None:
    worker = EngineWorker(settings.max_requests)
    serve_app(create_app(worker, settings), worker, load, settings)


def create_app(worker: EngineWorker, settings: Settings) -> Starlette:
    routes = Routes(settings, [*PROTOCOLS, "/v1/embeddings", "/v1/models", "/health"])
    store = ResponseStore()
    _add_generation(routes, worker, settings, store)
    _add_stored(routes, store)
    tokens.add_routes(routes, worker)
    status.add_routes(routes, worker, lambda: _can_see(worker.model, settings))
    page.add_routes(routes, worker, settings)
    routes.post("/v1/embeddings", lambda body: EmbeddingResponse(body, worker, settings))
    routes.post("/v1/images/generations", _refuse_images)
    return routes.app


def _add_generation(
    routes: Routes, worker: EngineWorker, settings: Settings, store: ResponseStore
) -> None:
    """Add the routes that generate text, and those that show the prompt for such a request."""

    def parse(protocol: type[ApiRequest], body: Body) -> ApiRequest:
        return protocol(body, worker.model.checkpoint.name, worker.model.tokenizer, store)

    def generate(protocol: type[ApiRequest], body: Body) -> Response:
        return GenerationResponse(parse(protocol, body), worker, settings)

    def prompt(protocol: type[ApiRequest], body: Body) -> tuple[Prompt, Options]:
        request = parse(protocol, body)
        return request.prompts[0], options_for(request, worker.model, settings.defaults)

    def count_tokens(body: Body) -> object:
        return {"input_tokens": worker.model.prompts.count(*prompt(Messages, body))}

    def apply_template(body: Body) -> object:
        return {"prompt": worker.model.prompts.render(*prompt(ChatCompletion, body))}

    for path, protocol in PROTOCOLS.items():
        routes.post(path, partial(generate, protocol), media=protocol is not TextCompletion)
    routes.post("/v1/messages/count_tokens", count_tokens, media=True)
    routes.post("/apply-template", apply_template, media=True)


def _add_stored(routes: Routes, store: ResponseStore) -> None:
    """Add the routes that fetch and delete stored responses."""

    def retrieve(request: Request) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise InputError("A stored response cannot be streamed again.")
        return Response(store.response(request.path_params["name"]), media_type="application/json")

    def delete(request: Request) -> Response:
        name = request.path_params["name"]
        store.delete(name)
        return json_response({"id": name, "object": "response.deleted", "deleted": True})

    routes.add("GET", "/v1/responses/{name}", retrieve)
    routes.add("DELETE", "/v1/responses/{name}", delete)


def _can_see(engine: Engine, settings: Settings) -> bool | None:
    """Whether the model takes images, or None if only the Hub could tell."""
    if not (takes_images(engine.checkpoint) and engine.prompts.images.template_shows_images):
        return False
    try:
        if settings.mmproj or own_tower(settings.model, engine.checkpoint, download=False):
            return True
    except ModelError:
        return False
    return None if is_on_hub(settings.model) else False


def _refuse_images(body: Body) -> Response:
    raise InputError(
        "This server has a language model. For pictures, run: bonsai-mlx serve image-ternary"
    )
