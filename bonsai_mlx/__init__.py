"""Run PrismML's 1-bit and ternary Bonsai models straight from their packed weights."""

from bonsai_mlx.base.errors import (
    BackendError,
    BonsaiError,
    ContextLengthError,
    InputError,
    ModelError,
)

TYPE_CHECKING = False  # Importing typing would delay the command's handling of Ctrl-C.
if TYPE_CHECKING:
    from bonsai_mlx.api.chat import Chat
    from bonsai_mlx.api.model import Model, load
    from bonsai_mlx.engine.reply import Piece, Reply, TokenLogprob
    from bonsai_mlx.models.inspection import Trace, Weight
    from bonsai_mlx.text.parser import ToolCall
    from bonsai_mlx.text.tokenizer import Tokenizer

__version__ = "0.2.0"

__all__ = [
    "BackendError",
    "BonsaiError",
    "Chat",
    "ContextLengthError",
    "InputError",
    "Model",
    "ModelError",
    "Piece",
    "Reply",
    "TokenLogprob",
    "Tokenizer",
    "ToolCall",
    "Trace",
    "Weight",
    "load",
]

# Imported at first use, so that `bonsai-mlx --help` need not wait for NumPy.
_HOMES = {
    "Model": "api.model",
    "load": "api.model",
    "Chat": "api.chat",
    "TokenLogprob": "engine.reply",
    "Trace": "models.inspection",
    "Weight": "models.inspection",
    "Piece": "engine.reply",
    "Reply": "engine.reply",
    "Tokenizer": "text.tokenizer",
    "ToolCall": "text.parser",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
