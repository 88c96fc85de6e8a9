"""OpenAI's /v1/embeddings."""

import asyncio
import base64

from starlette.responses import Response
from starlette.types import Scope, Send

from bonsai_mlx.base.checks import check_choice
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.embedding import Embeddings
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.fields import MAX_INPUTS, one_or_many
from bonsai_mlx.server import logs
from bonsai_mlx.server.errors import json_response
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.streaming import QueuedResponse
from bonsai_mlx.server.worker import EngineWorker


class EmbeddingResponse(QueuedResponse[EngineWorker]):
    """Checks a request for embeddings, and computes them when it is sent."""

    def __init__(self, body: Body, worker: EngineWorker, settings: Settings) -> None:
        super().__init__(worker, settings)
        self._texts, self._dimensions = one_or_many(body.raw("input")), body.raw("dimensions")
        if len(self._texts) > MAX_INPUTS:
            raise InputError(f"A request may have at most {MAX_INPUTS:,} inputs.")
        are_ids = any(isinstance(text, list) and text for text in self._texts)
        if are_ids and not settings.allow_token_ids:
            raise InputError(
                "Token ids from another tokenizer would mean other words to this model. Send "
                "text: in LangChain, set check_embedding_ctx_length=False. For ids from this "
                "model's own tokenizer, start the server with --allow-token-ids."
            )
        form = body.raw("encoding_format", "float")
        self._as_base64 = check_choice("encoding_format", form, ["float", "base64"]) == "base64"
        body.finish("user")

    async def _run(self, scope: Scope, send: Send) -> Response:
        engine = self._worker.model
        embeddings = await asyncio.to_thread(Embeddings, engine, self._texts, self._dimensions)
        await self._worker.embed(embeddings)
        logs.request_fields(scope).update(texts=len(self._texts), prompt_tokens=embeddings.tokens)
        return await asyncio.to_thread(self._response, embeddings)

    def _response(self, embeddings: Embeddings) -> Response:
        data = []
        for index, vector in enumerate(embeddings.vectors()):
            if self._as_base64:
                encoded = base64.b64encode(vector.astype("<f4").data).decode()
            else:
                encoded = vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": encoded})
        model = self._worker.name
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), embeddings.tokens)
        return json_response({"object": "list", "data": data, "model": model, "usage": usage})
