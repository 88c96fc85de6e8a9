"""Ollama's routes that describe and manage models: tags, ps, show, pull, delete and version."""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import lru_cache

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.ollama import NDJSON, line, timestamp
from bonsai_mlx.protocols.request import Json
from bonsai_mlx.server.errors import explain, json_response
from bonsai_mlx.server.faults import server_fault
from bonsai_mlx.server.offers import Offer
from bonsai_mlx.server.pool import Pool, Tenant
from bonsai_mlx.server.routing import Routes
from bonsai_mlx.server.shares import Facts
from bonsai_mlx.text import fim
from bonsai_mlx.text.chat_template import ChatTemplate
from bonsai_mlx.text.tokenizer import Tokenizer

VERSION = "0.18.3"  # Of Ollama. Copilot refuses an old version, and any text after the numbers.
_NEVER = 200 * 365 * 24 * 3600  # Seconds. For a model that never expires, Ollama gives a far date.
# Continue turns code completion on if the template mentions this variable of Ollama's templates.
_SUFFIX_NOTE = "{#- A prompt with a .Suffix is written in FIM tokens instead. -#}"


def add_routes(routes: Routes, pool: Pool) -> None:
    async def tags(_: Request) -> Response:
        models = []
        for offer in await pool.offers.scan():
            if not offer.makes_pictures:  # Clients would offer it for a chat.
                with suppress(BonsaiError):  # A request for the model says what is wrong with it.
                    entry = _entry(offer, await pool.facts(offer))
                    models.append(entry | {"modified_at": timestamp(offer.modified)})
        return json_response({"models": models})

    async def ps(_: Request) -> Response:
        facts = {tenant: await pool.facts(tenant.offer) for tenant in pool.loaded()}
        still_loaded = [tenant for tenant in pool.loaded() if tenant in facts]
        return json_response({"models": [_loaded(t, facts[t]) for t in still_loaded]})

    @lru_cache(64)
    def described(offer: Offer, facts: Facts) -> Json:
        common = {"details": _details(offer, facts), "modified_at": timestamp(offer.modified)}
        if offer.makes_pictures:
            architecture = {"general.architecture": facts.architecture}
            return common | {"model_info": architecture, "capabilities": ["image"]}
        with server_fault(offer.name, offer.path):
            return common | _language_model(pool.planner.open(offer), facts)

    async def show(body: Body) -> Json:
        offer = await pool.choose(_name_in(body), any_name=True)
        body.ignore("verbose")
        return await asyncio.to_thread(described, offer, await pool.facts(offer))

    async def pull(request: Request) -> Response:
        body = await routes.read(request)
        name = pool.offers.check_managed(_name_in(body))
        if body.take("stream", bool, True):
            return StreamingResponse(_pull_lines(pool, name, request), media_type=NDJSON)
        async for _ in pool.offers.pull(name):
            pass
        return json_response({"status": "success"})

    async def delete(request: Request) -> Response:
        await pool.delete(_name_in(await routes.read(request)))
        return Response()

    routes.get("/api/version", lambda: {"version": VERSION})
    routes.add("GET", "/api/tags", tags)
    routes.add("GET", "/api/ps", ps)
    routes.post("/api/show", show)
    routes.add("POST", "/api/pull", pull)
    routes.add("DELETE", "/api/delete", delete)


def _name_in(body: Body) -> str:
    older = body.take("name", str, "")
    return body.take("model", str, "") or older


async def _pull_lines(pool: Pool, name: str, request: Request) -> AsyncIterator[str]:
    """Download a model, and yield its progress as that of one layer."""
    yield line({"status": "pulling manifest"})
    layer = {"status": f"pulling {name}", "digest": f"sha256:{_digest(name)}"}
    try:
        async for done, total in pool.offers.pull(name):
            yield line(layer | {"total": total, "completed": done})
    except Exception as error:
        yield line({"error": explain(request.scope, error)[1]})
    else:
        yield line({"status": "success"})


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _entry(offer: Offer, facts: Facts) -> Json:
    """What /api/tags and /api/ps both say of a model. Clients expect every name to have a tag."""
    name = offer.name if ":" in offer.name else f"{offer.name}:latest"
    return {
        "name": name,
        "model": name,
        "size": offer.size,
        # Hashing the weights would take minutes.
        "digest": _digest(f"{offer.name} {offer.size} {offer.modified}"),
        "details": _details(offer, facts),
    }


def _details(offer: Offer, facts: Facts) -> Json:
    count = facts.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    file_format = "onnx" if offer.path.suffix == ".onnx" else "gguf"
    return {
        "parent_model": "",
        "format": "safetensors" if offer.path.is_dir() else file_format,
        "family": facts.architecture,
        "families": [facts.architecture],
        "parameter_size": size if count else "",
        "quantization_level": facts.quant,
    }


def _loaded(tenant: Tenant, facts: Facts) -> Json:
    is_on_cpu = tenant.worker.backend.startswith(("cpu", "reference"))
    return _entry(tenant.offer, facts) | {
        "size": tenant.memory,
        "size_vram": 0 if is_on_cpu else tenant.memory,
        "expires_at": timestamp(time.time() + min(tenant.seconds_left, _NEVER)),
        "context_length": facts.context or 0,
    }


def _language_model(checkpoint: Checkpoint, facts: Facts) -> Json:
    """The part of /api/show that only a language model has."""
    config = checkpoint.config
    tokenizer = Tokenizer(checkpoint.vocabulary, config.vocabulary)
    template = ChatTemplate(tokenizer)
    source, fills_in = template.source or "", fim.markers_in(tokenizer.markers) is not None
    abilities = {
        "completion": True,
        "tools": "tools" in source,
        "insert": fills_in,
        "thinking": template.can_think,
        "vision": facts.sees is not False,  # The first image fetches a tower that is on the Hub.
    }
    general = {
        "general.architecture": config.architecture,
        "general.parameter_count": facts.parameters,
    }
    # Clients fit their prompts to this, so it is the context in use, and not the model's longest.
    context = {f"{config.architecture}.context_length": facts.context}
    return {
        "capabilities": ["embedding"] if facts.embedder else [a for a in abilities if abilities[a]],
        "template": source + _SUFFIX_NOTE if fills_in else source,
        "parameters": f"num_ctx {facts.context}",
        "model_info": general | config.to_gguf() | context,
    }
