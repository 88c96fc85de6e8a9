"""The tokenizer's routes, which suit the clients of both llama-server and vLLM."""

from starlette.requests import Request
from starlette.responses import Response

from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.request import Json
from bonsai_mlx.server.errors import json_response
from bonsai_mlx.server.holding import Wanted, wanted_offer
from bonsai_mlx.server.pool import Pool
from bonsai_mlx.server.routing import Routes
from bonsai_mlx.server.worker import EngineWorker
from bonsai_mlx.text.tokenizer import Tokenizer


def add_routes(routes: Routes, pool: Pool) -> None:
    def tokenize(body: Body, worker: EngineWorker) -> Json:
        text = body.raw("content", body.raw("prompt"))
        markers = body.take("parse_special", bool, True)
        with_pieces = body.take("with_pieces", bool, False)
        add_bos = body.take("add_special", bool, body.take("add_special_tokens", bool, False))
        body.finish()
        tokenizer = worker.model.tokenizer
        ids = tokenizer.encode(text, markers=markers)
        ids = tokenizer.with_bos(ids) if add_bos else ids
        tokens = [_with_piece(tokenizer, token) for token in ids] if with_pieces else ids
        return {"tokens": tokens, "count": len(ids)}

    def detokenize(body: Body, worker: EngineWorker) -> Json:
        ids = body.take("tokens", list)
        body.finish()
        text = worker.model.tokenizer.decode(ids)
        return {"content": text, "prompt": text}

    async def tokenizer_info(request: Request) -> Response:
        offer = await wanted_offer(pool, Wanted(request.query_params.get("model", "")))
        facts = await pool.facts(offer)  # Any web page can send a GET, so none may load a model.
        tokens = {"bos_token": facts.bos_token, "eos_token": facts.eos_token}
        return json_response(tokens | {"chat_template": facts.chat_template})

    routes.post_to_model("/tokenize", tokenize)
    routes.post_to_model("/detokenize", detokenize)
    routes.add("GET", "/tokenizer_info", tokenizer_info)


def _with_piece(tokenizer: Tokenizer, token: int) -> Json:
    """A token's id and text. As in llama.cpp, a part of a character is given as its bytes."""
    data = tokenizer.token_bytes(token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}
