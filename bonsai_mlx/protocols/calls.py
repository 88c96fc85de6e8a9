"""Which call each route makes, and from a call to the engine's generations."""

from dataclasses import replace

from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.truncation import Truncator
from bonsai_mlx.protocols.anthropic import Messages
from bonsai_mlx.protocols.openai import ChatCompletion, TextCompletion
from bonsai_mlx.protocols.protocol import ApiRequest
from bonsai_mlx.protocols.responses import Responses

DIALECTS: dict[str, type[ApiRequest]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}


def options_for(call: ApiRequest, engine: Engine, defaults: Options) -> Options:
    options = replace(Options.parse(call.options), **call.extras).over(defaults)
    # Agents ask for thinking as a matter of course; a model that cannot think answers directly.
    if options.think and (options.raw or not engine.prompts.template.can_think):
        return replace(options, think=None)
    return options


def generations(call: ApiRequest, engine: Engine, defaults: Options) -> list[Generation]:
    """Copies of a prompt take consecutive seeds, or they would all be the same."""
    copies = [options := options_for(call, engine, defaults)]
    if call.trimmable:
        truncator = Truncator(engine)
        fitted = truncator.generation(call.trimmable, options)
        call.turns_left_out = truncator.turns_left_out
        return [fitted]
    for copy in range(1, call.copies):
        seed = None if options.seed is None else (options.seed + copy) % 2**64
        copies.append(replace(options, seed=seed))
    made = [engine.generation(prompt, own) for prompt in call.prompts for own in copies]
    call.prepare(made)
    return made
