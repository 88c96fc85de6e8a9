"""The tokenizer's routes, which suit the clients of both llama-server and vLLM."""

from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.request import Json
from bonsai_mlx.server.routing import Routes
from bonsai_mlx.server.worker import EngineWorker
from bonsai_mlx.text.tokenizer import Tokenizer


def add_routes(routes: Routes, worker: EngineWorker) -> None:
    def tokenize(body: Body) -> Json:
        text = body.raw("content", body.raw("prompt"))
        markers = body.take("parse_special", bool, True)
        with_pieces = body.take("with_pieces", bool, False)
        add_bos = body.take("add_special", bool, body.take("add_special_tokens", bool, False))
        body.finish("model")
        tokenizer = worker.model.tokenizer
        ids = tokenizer.encode(text, markers=markers)
        ids = tokenizer.with_bos(ids) if add_bos else ids
        tokens = [_with_piece(tokenizer, token) for token in ids] if with_pieces else ids
        return {"tokens": tokens, "count": len(ids)}

    def detokenize(body: Body) -> Json:
        ids = body.take("tokens", list)
        body.finish("model")
        text = worker.model.tokenizer.decode(ids)
        return {"content": text, "prompt": text}

    def describe() -> Json:
        vocabulary = worker.model.tokenizer.vocabulary
        named = {"bos_token": vocabulary.bos_id, "eos_token": next(iter(vocabulary.end_ids), None)}
        texts = {key: None if n is None else vocabulary.tokens[n] for key, n in named.items()}
        return texts | {"chat_template": vocabulary.chat_template}

    routes.post("/tokenize", tokenize)
    routes.post("/detokenize", detokenize)
    routes.get("/tokenizer_info", describe)


def _with_piece(tokenizer: Tokenizer, token: int) -> Json:
    """A token's id and text. As in llama.cpp, a part of a character is given as its bytes."""
    data = tokenizer.token_bytes(token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}
