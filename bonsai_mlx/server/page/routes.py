"""The chat page's files, and the three routes that only the page uses."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import cast

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from bonsai_mlx.engine.engine import Engine, sampling_defaults
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.reply import Reply
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.openai import ChatCompletion
from bonsai_mlx.protocols.request import Json, event
from bonsai_mlx.server.page import markdown
from bonsai_mlx.server.routing import Routes
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.streaming import GenerationResponse
from bonsai_mlx.server.worker import EngineWorker
from bonsai_mlx.text.messages import Message

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
# The files hold nothing of the model or its users, and need no API key: the page asks for the key.
FILES = {"/": _STATIC / "index.html"} | {
    f"/page/{file.relative_to(_STATIC).as_posix()}": file
    for file in _STATIC.rglob("*")
    if file.suffix in (".js", ".css", ".svg")
}
FREQUENT = ("/page/model", "/page/markdown")  # Requests that would drown the log.

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types markdown"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # Modules of two releases must not meet.
}


class PageCompletion(ChatCompletion):
    """A chat completion that drops old turns to fit the context, and reports counts and speed."""

    def read(self, body: Body) -> None:
        body.accept_only("n", 1)
        super().read(body)
        self.truncatable = cast(list[Message], self.prompts[0])

    def start_events(self, prompt_tokens: int) -> Iterator[str]:
        yield event({"figures": {"prompt": prompt_tokens, "leftOut": self.turns_left_out}})

    def end_events(self, replies: list[Reply]) -> Iterator[str]:
        (reply,) = replies
        figures = {"generated": reply.generated_tokens, "speed": reply.generation_tps}
        yield event({"figures": figures, "ending": reply.finish_reason})


def add_routes(routes: Routes, settings: Settings) -> None:
    def file(request: Request) -> Response:
        if not (path := FILES.get(request.scope["path"])):
            raise HTTPException(404, "The chat page has no such file.")
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])

    def model(body: Body, worker: EngineWorker) -> Json:
        switch = Options.parse(body.options("think"))
        body.finish()
        engine, can_think = worker.model, worker.model.prompts.template.can_think
        options = switch.with_defaults(settings.defaults) if can_think else settings.defaults
        facts = {"name": worker.name, "context": engine.context, "canThink": can_think}
        return facts | {"defaults": _defaults(engine, options)}

    def reply(body: Body, worker: EngineWorker) -> Response:
        request = PageCompletion(body, worker.name, worker.model.tokenizer)
        return GenerationResponse(request, worker, settings)

    def render(body: Body) -> list[Json]:
        text = body.take("text", str)
        body.finish()
        return list(markdown.blocks(text))

    routes.add("GET", "/", file)
    routes.add("GET", "/page/{name:path}", file)
    routes.post_to_model("/page/model", model)
    routes.post_to_model("/page/reply", reply)
    routes.post("/page/markdown", render)


def _defaults(engine: Engine, options: Options) -> Json:
    """The options that a first message would get. Some models sample otherwise when they think."""
    ids, form, _ = engine.prompts.build("Hi", options)
    own = sampling_defaults(engine.checkpoint, engine.tokenizer, ids)
    sampling = options.sampling(own, engine.tokenizer.size)
    return asdict(sampling) | {
        "presence_penalty": sampling.presence_penalty or sampling.recent_penalty,
        "max_tokens": options.max_tokens,  # With no flag, no limit: the page has a stop button.
        "think": form.parser.thinking or form.parser.may_think,  # A template may open the block.
    }
