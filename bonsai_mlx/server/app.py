"""The server, with its table of routes."""

from functools import partial

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.options import Options, Prompt
from bonsai_mlx.protocols.anthropic import Messages
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.dispatch import PROTOCOLS, options_for
from bonsai_mlx.protocols.openai import ChatCompletion, TextCompletion
from bonsai_mlx.protocols.request import ApiRequest
from bonsai_mlx.protocols.store import ResponseStore
from bonsai_mlx.server.errors import json_response
from bonsai_mlx.server.holding import PICTURES_ROUTE
from bonsai_mlx.server.page import routes as page
from bonsai_mlx.server.pool import Pool
from bonsai_mlx.server.routes import completion, models, ollama, ollama_models, status, tokens
from bonsai_mlx.server.routes.embeddings import EmbeddingResponse
from bonsai_mlx.server.routes.images import ImageResponse
from bonsai_mlx.server.routing import Routes
from bonsai_mlx.server.run import serve_app
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.streaming import GenerationResponse, PromptResponse
from bonsai_mlx.server.worker import EngineWorker


def serve(settings: Settings) -> None:
    pool = Pool(settings)
    serve_app(create_app(pool, settings), pool, settings)


def create_app(pool: Pool, settings: Settings) -> Starlette:
    main = [*PROTOCOLS, "/v1/embeddings", PICTURES_ROUTE, "/v1/models", "/health"]
    routes, store = Routes(pool, settings, main), ResponseStore()
    _add_generation(routes, settings, store)
    _add_stored(routes, store)
    ollama.add_routes(routes, pool, settings)
    ollama_models.add_routes(routes, pool)
    completion.add_routes(routes, pool, settings)
    tokens.add_routes(routes, pool)
    models.add_routes(routes, pool)
    status.add_routes(routes, pool)
    page.add_routes(routes, settings)
    embed = partial(EmbeddingResponse, settings=settings)
    # Two models' vectors cannot be compared, so ours must not pass for another's.
    routes.post_to_model("/v1/embeddings", embed, any_name=False)
    routes.post_to_model(PICTURES_ROUTE, partial(ImageResponse, settings=settings), pictures=True)
    return routes.app


def _add_generation(routes: Routes, settings: Settings, store: ResponseStore) -> None:
    """Add the routes that generate text, and those that show the prompt for such a request."""

    def parse(protocol: type[ApiRequest], body: Body, worker: EngineWorker) -> ApiRequest:
        return protocol(body, worker.name, worker.model.tokenizer, store)

    def generate(protocol: type[ApiRequest], body: Body, worker: EngineWorker) -> Response:
        return GenerationResponse(parse(protocol, body, worker), worker, settings)

    def prompt(request: ApiRequest, worker: EngineWorker) -> tuple[Prompt, Options]:
        return request.prompts[0], options_for(request, worker.model, settings.defaults)

    def count_tokens(body: Body, worker: EngineWorker) -> Response:
        def count() -> object:
            return {"input_tokens": worker.model.prompts.count(*prompt(request, worker))}

        request = parse(Messages, body, worker)
        return PromptResponse(request, count, worker, settings)

    def apply_template(body: Body, worker: EngineWorker) -> Response:
        def render() -> object:
            return {"prompt": worker.model.prompts.render(*prompt(request, worker))}

        request = parse(ChatCompletion, body, worker)
        return PromptResponse(request, render, worker, settings)

    for path, protocol in PROTOCOLS.items():
        media = protocol is not TextCompletion
        routes.post_to_model(path, partial(generate, protocol), media=media)
    routes.post_to_model("/v1/messages/count_tokens", count_tokens, media=True)
    routes.post_to_model("/apply-template", apply_template, media=True)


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
