"""The protocol of each API path, and the step from a parsed request to the engine's generations."""

from dataclasses import replace

from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.truncation import Truncator
from bonsai_mlx.protocols.anthropic import Messages
from bonsai_mlx.protocols.llama_server import Completion, InfillCompletion
from bonsai_mlx.protocols.ollama import OllamaRequest
from bonsai_mlx.protocols.openai import ChatCompletion, TextCompletion
from bonsai_mlx.protocols.request import ApiRequest
from bonsai_mlx.protocols.responses import Responses

PROTOCOLS: dict[str, type[ApiRequest]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
COMPLETIONS: dict[str, type[ApiRequest]] = {"/completion": Completion, "/infill": InfillCompletion}


def protocol_for_errors(path: str) -> type[ApiRequest]:
    """The protocol in whose shape a path's errors are sent, even if there is no such route."""
    if path.startswith("/api/"):
        return OllamaRequest
    return Messages if path.startswith("/v1/messages") else COMPLETIONS.get(path, ApiRequest)


def options_for(request: ApiRequest, engine: Engine, defaults: Options) -> Options:
    """The request's options, with `defaults` for those that it leaves out."""
    options = replace(Options.parse(request.options), **request.extra_options).with_defaults(
        defaults
    )
    # Agents ask for thinking as a matter of course; a model that cannot think answers directly.
    if options.think and (options.raw or not engine.prompts.template.can_think):
        return replace(options, think=None)
    return options


def generations(request: ApiRequest, engine: Engine, defaults: Options) -> list[Generation]:
    """Make a generation for each choice of each prompt, in the order of the response's indexes."""
    options = options_for(request, engine, defaults)
    if request.truncatable:
        truncator = Truncator(engine)
        generation = truncator.generation(request.truncatable, options)
        request.turns_left_out = truncator.turns_left_out
        return [generation]
    choices = [options]
    for n in range(1, request.num_choices):  # With one seed, every choice would be the same.
        seed = None if options.seed is None else (options.seed + n) % 2**64
        choices.append(replace(options, seed=seed))
    made = [engine.generation(prompt, choice) for prompt in request.prompts for choice in choices]
    request.prepare(made)
    return made
