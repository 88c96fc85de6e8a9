"""The chat page: its files, and the three routes that only it calls."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import cast

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from bonsai_mlx.engine.defaults import sampling_defaults
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.reply import Reply
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.openai import ChatCompletion
from bonsai_mlx.protocols.protocol import Json, event
from bonsai_mlx.server.failures import json_response
from bonsai_mlx.server.page import markdown
from bonsai_mlx.server.routing import Routes
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.streaming import Replies
from bonsai_mlx.server.worker import Worker
from bonsai_mlx.text.messages import Message

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
# These hold nothing of the model or its users, so they need no key: the page has to ask for it.
FILES = {"/": _STATIC / "index.html"} | {
    f"/page/{file.name}": file
    for kind in ("js", "css", "svg")
    for file in _STATIC.glob(f"*.{kind}")
}
FREQUENT = ("/page/model", "/page/markdown")  # They would drown the log.

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types markdown"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # Modules of two releases must not meet.
}


class PageReply(ChatCompletion):
    """A chat completion that outlives the context, and tells the page its figures."""

    def read(self, body: Body) -> None:
        body.only("n", 1)
        super().read(body)
        self.trimmable = cast(list[Message], self.prompts[0])

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield event({"figures": {"prompt": prompt_tokens, "leftOut": self.turns_left_out}})

    def closing(self, replies: list[Reply]) -> Iterator[str]:
        (reply,) = replies
        figures = {"generated": reply.generated_tokens, "speed": reply.generation_tps}
        yield event({"figures": figures, "ending": reply.finish_reason})


def add_routes(routes: Routes, worker: Worker, settings: Settings) -> None:
    def file(request: Request) -> Response:
        if not (path := FILES.get(request.scope["path"])):
            raise HTTPException(404, "The chat page has no such file.")
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])

    def model(body: Body) -> Response:
        switch = Options.parse(body.options("think"))
        body.finish()
        engine, can_think = worker.engine, worker.engine.prompts.template.can_think
        options = switch.over(settings.defaults) if can_think else settings.defaults
        facts = {"name": engine.checkpoint.name, "context": engine.context, "canThink": can_think}
        return json_response(facts | {"defaults": _defaults(engine, options)})

    def reply(body: Body) -> Response:
        call = PageReply(body, worker.engine.checkpoint.name, worker.engine.tokenizer)
        return Replies(call, worker, settings)

    def render(body: Body) -> Response:
        text = body.take("text", str)
        body.finish()
        return json_response(list(markdown.blocks(text)))

    routes.add("GET", "/", file)
    routes.add("GET", "/page/{name}", file)
    routes.post("/page/model", model)
    routes.post("/page/reply", reply)
    routes.post("/page/markdown", render)


def _defaults(engine: Engine, options: Options) -> Json:
    """What a first message would get. Some models sample otherwise when they think."""
    ids, form = engine.prompts.build("Hi", options)
    own = sampling_defaults(engine.checkpoint, engine.tokenizer, ids)
    sampling = options.sampling(own, engine.tokenizer.size)
    return asdict(sampling) | {
        "presence_penalty": sampling.presence_penalty or sampling.recent_penalty,
        "max_tokens": options.max_tokens,  # With no flag, no limit: the page has a stop button.
        "think": form.parser.thinking or form.parser.may_think,  # A template may open the block.
    }
