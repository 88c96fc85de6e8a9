"""What users of Ollama and OxiBonsai type in a chat: their commands' names, and triple quotes."""

import json
import re
import shlex
from collections.abc import Callable

from bonsai_mlx.base.errors import InputError

ALIASES = {"/bye": "/exit", "/reset": "/clear", "/?": "/help"}

_QUOTES = '"""'
_PHRASES = {
    "think": ("/think", "on"),
    "think true": ("/think", "on"),
    "think false": ("/think", "off"),
    "nothink": ("/think", "off"),
    "verbose": ("/verbose", "on"),
    "quiet": ("/verbose", "off"),
    "format json": ("/set", 'schema {"type": "object"}'),
    "noformat": ("/set", "schema default"),
}
_PARAMETERS = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}


def first_word(text: str) -> tuple[str, str]:
    """Split a text into its first word and the rest."""
    word, _, rest = re.sub(r"\s+", " ", text.strip(), count=1).partition(" ")
    return word, rest


def translate(command: str, argument: str, context: int) -> tuple[str, str]:
    """Turn a command of Ollama's, with its argument, into ours. Leave any other unchanged."""
    if command != "/set":
        return ALIASES.get(command, command), argument
    if phrase := _PHRASES.get(" ".join(argument.split())):
        return phrase
    match first_word(argument):
        case "system", text:
            return "/system", text
        case "think", level:
            return "/set", f"reasoning_effort {level}"
        case "parameter", setting if setting:
            return "/set", _parameter(*first_word(setting), context)
    return command, argument


def _parameter(name: str, value: str, context: int) -> str:
    """Turn the argument of Ollama's `/set parameter` into that of our `/set`."""
    if name == "num_ctx":
        raise InputError("The context is fixed when the model loads. Start with --context N.")
    if name == "num_predict" and value in ("-1", "-2"):  # No limit but the context.
        value = str(context)
    elif (name, value) == ("seed", "-1"):  # A new seed for each reply.
        value = "default"
    elif name == "stop" and value not in ("", "default"):
        try:
            value = json.dumps(shlex.split(value))
        except ValueError as error:
            raise InputError(f"Cannot read the stop strings: {error}.") from None
    return f"{_PARAMETERS.get(name, name)} {value}"


def read_quoted(start: str, read_line: Callable[[], str]) -> str:
    """If `start` opens triple quotes, read on and return the quoted text. Else return `start`."""
    lines = [start.removeprefix(_QUOTES)]
    closes_early = _QUOTES in lines[0] and not lines[0].rstrip().endswith(_QUOTES)
    if not start.startswith(_QUOTES) or closes_early:
        return start
    try:
        while not lines[-1].rstrip().endswith(_QUOTES):
            lines.append(read_line())
    except EOFError:
        raise InputError(f"The text has no closing {_QUOTES}, so it was left out.") from None
    return "\n".join(lines).rstrip().removesuffix(_QUOTES).strip("\n")
