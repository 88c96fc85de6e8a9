"""Ollama's routes that run a model: chat, generate and the two for embeddings."""

import asyncio
from functools import partial

from starlette.responses import Response
from starlette.types import Scope, Send

from bonsai_mlx.engine.embedding import Embeddings
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.ollama import OllamaChat, OllamaGenerate, OllamaRequest, Stopwatch
from bonsai_mlx.protocols.ollama_embeddings import OllamaEmbed, OllamaOlderEmbed
from bonsai_mlx.server import logs
from bonsai_mlx.server.errors import json_response
from bonsai_mlx.server.keep_alive import parse_keep_alive
from bonsai_mlx.server.pool import Pool
from bonsai_mlx.server.routing import Routes
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.streaming import GenerationResponse, QueuedResponse
from bonsai_mlx.server.worker import EngineWorker


def add_routes(routes: Routes, pool: Pool, settings: Settings) -> None:
    async def generate(protocol: type[OllamaRequest], body: Body) -> object:
        if protocol.is_empty(body):
            return await load_or_unload(protocol, body)
        stopwatch, asked = Stopwatch(), body.peek("model")

        def respond(body: Body, worker: EngineWorker) -> Response:
            stopwatch.note_loaded()
            request = protocol(body, asked or worker.name, worker.model.tokenizer)
            request.stopwatch = stopwatch
            return GenerationResponse(request, worker, settings)

        return routes.with_model(body, respond)

    async def load_or_unload(protocol: type[OllamaRequest], body: Body) -> object:
        asked, keep_alive = body.take("model", str, ""), body.raw("keep_alive")
        body.ignore(*body.unread())  # With no reply to make, no other field matters.
        offer = await pool.choose(asked, any_name=True)
        acknowledge = partial(protocol.acknowledgement, asked or offer.name)
        if keep_alive is not None and parse_keep_alive(keep_alive) == 0:
            await pool.unload(offer)
            return acknowledge("unload")
        load = Body({"model": offer.name, "keep_alive": keep_alive})
        return routes.with_model(
            load, lambda *_: acknowledge("load"), pictures=offer.makes_pictures
        )

    async def embed(protocol: type[OllamaEmbed], body: Body) -> Response:
        stopwatch, asked = Stopwatch(), body.peek("model")

        def respond(body: Body, worker: EngineWorker) -> Response:
            stopwatch.note_loaded()
            return _EmbedResponse(protocol(body, asked or worker.name, stopwatch), worker, settings)

        return routes.with_model(body, respond, any_name=False)

    routes.post("/api/chat", partial(generate, OllamaChat), media=True)
    routes.post("/api/generate", partial(generate, OllamaGenerate), media=True)
    routes.post("/api/embed", partial(embed, OllamaEmbed))
    routes.post("/api/embeddings", partial(embed, OllamaOlderEmbed))


class _EmbedResponse(QueuedResponse[EngineWorker]):
    """Computes the embeddings when it is sent."""

    def __init__(self, request: OllamaEmbed, worker: EngineWorker, settings: Settings) -> None:
        super().__init__(worker, settings)
        self._request = request

    async def _run(self, scope: Scope, send: Send) -> Response:
        request = self._request
        job = await asyncio.to_thread(
            Embeddings, self._worker.model, request.texts, request.dimensions, request.truncate
        )
        if request.texts:
            await self._worker.embed(job)
        logs.request_fields(scope).update(texts=len(request.texts), prompt_tokens=job.tokens)
        return await asyncio.to_thread(lambda: json_response(request.response(job)))
