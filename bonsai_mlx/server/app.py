"""A language model's server."""

from collections.abc import Callable

from fastapi import FastAPI, Response

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.options import Options, Prompt
from bonsai_mlx.protocols.anthropic import Messages
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.calls import DIALECTS, options_for
from bonsai_mlx.protocols.openai import ChatCompletion
from bonsai_mlx.protocols.protocol import ApiRequest
from bonsai_mlx.protocols.store import ResponseStore
from bonsai_mlx.server.failures import json_response
from bonsai_mlx.server.page import routes as page
from bonsai_mlx.server.routes import status, tokens
from bonsai_mlx.server.routes.embeddings import Vectors
from bonsai_mlx.server.routing import Routes
from bonsai_mlx.server.run import host
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.streaming import Replies
from bonsai_mlx.server.worker import Worker


def serve(load: Callable[[], Engine], settings: Settings) -> None:
    worker = Worker(settings.max_requests)
    app = create_app(worker, settings)
    host(app, worker.metrics, lambda: worker.run(load), worker.stop, settings)


def create_app(worker: Worker, settings: Settings) -> FastAPI:
    def served() -> status.Served:
        engine = worker.engine
        return status.Served(engine.checkpoint.name, engine.network.backend.name, engine.context)

    routes = Routes(settings, [*DIALECTS, "/v1/embeddings", "/v1/models", "/health"])
    store = ResponseStore()
    _add_calls(routes, worker, settings, store)
    _add_stored(routes, store)
    tokens.add_routes(routes, worker)
    status.add_routes(routes, worker.metrics, served)
    page.add_routes(routes, worker, settings)
    routes.post("/v1/embeddings", lambda body: Vectors(body, worker, settings))
    routes.post("/v1/images/generations", _refuse_pictures)
    return routes.app


def _add_calls(routes: Routes, worker: Worker, settings: Settings, store: ResponseStore) -> None:
    def call(dialect: type[ApiRequest], body: Body) -> ApiRequest:
        return dialect(body, worker.engine.checkpoint.name, worker.engine.tokenizer, store)

    def answering(dialect: type[ApiRequest]) -> Callable[[Body], Response]:
        return lambda body: Replies(call(dialect, body), worker, settings)

    def prompt(dialect: type[ApiRequest], body: Body) -> tuple[Prompt, Options]:
        asked = call(dialect, body)
        return asked.prompts[0], options_for(asked, worker.engine, settings.defaults)

    def count_tokens(body: Body) -> Response:
        return json_response({"input_tokens": worker.engine.prompts.count(*prompt(Messages, body))})

    def apply_template(body: Body) -> Response:
        text = worker.engine.prompts.render(*prompt(ChatCompletion, body))
        return json_response({"prompt": text})

    for path, dialect in DIALECTS.items():
        routes.post(path, answering(dialect))
    routes.post("/v1/messages/count_tokens", count_tokens)
    routes.post("/apply-template", apply_template)


def _add_stored(routes: Routes, store: ResponseStore) -> None:
    def retrieve(name: str, stream: str = "false") -> Response:
        if stream != "false":
            raise InputError("A stored response cannot be streamed again.")
        return Response(store.response(name), media_type="application/json")

    def delete(name: str) -> Response:
        store.delete(name)
        return json_response({"id": name, "object": "response.deleted", "deleted": True})

    routes.add("GET", "/v1/responses/{name}", retrieve)
    routes.add("DELETE", "/v1/responses/{name}", delete)


def _refuse_pictures(body: Body) -> Response:
    raise InputError(
        "This server has a language model. For pictures, run: bonsai-mlx serve image-ternary"
    )
