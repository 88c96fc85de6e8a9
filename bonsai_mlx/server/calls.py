"""Which call each route makes, and from a call to the engine's generations."""

from collections.abc import Mapping
from typing import Any

from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.sampling import layered
from bonsai_mlx.server.anthropic import Messages
from bonsai_mlx.server.dialect import Call
from bonsai_mlx.server.openai import ChatCompletion, TextCompletion
from bonsai_mlx.server.responses import Responses

DIALECTS: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}


def options_for(call: Call, engine: Engine, defaults: Mapping[str, Any]) -> dict[str, Any]:
    options = layered(defaults, call.options)
    # Agents ask for thinking as a matter of course; a model that cannot think answers directly.
    if options.get("think") is True and (
        options.get("raw") or not engine.prompts.template.can_think
    ):
        del options["think"]
    return options


def generations(call: Call, engine: Engine, defaults: Mapping[str, Any]) -> list[Generation]:
    """Copies of a prompt take consecutive seeds, or they would all be the same."""
    options, made = options_for(call, engine, defaults), []
    for prompt in call.prompts:
        for copy in range(call.copies):
            seed = {"seed": (options["seed"] + copy) % 2**64} if copy and "seed" in options else {}
            made.append(engine.generation(prompt, options | seed))
    return made
