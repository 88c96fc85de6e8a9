"""Errors in the server's own files, whose paths go to the log and never to a client."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bonsai_mlx.base.errors import BackendError, BonsaiError, InputError

_PATH_OR_FILE = re.compile(r"[/\\]|\.(gguf|safetensors|onnx|json|jinja)", re.I)


class UnknownModelError(InputError):
    """A request names a model that is not served."""


class ServerFaultError(BonsaiError):
    """An `error` that is not the request's fault. A client is told only the `public` message."""

    def __init__(self, error: BonsaiError, public: str) -> None:
        super().__init__(str(error))
        self.error, self.public = error, public


@contextmanager
def server_fault(name: str, path: Path | None = None, summary: str = "") -> Iterator[None]:
    """Turn an error from the block into a ServerFaultError. See `public_message`."""
    try:
        yield
    except (UnknownModelError, ServerFaultError):
        raise
    except BonsaiError as error:
        raise ServerFaultError(error, public_message(error, name, path, summary)) from error


def public_message(
    error: BonsaiError, name: str, path: Path | None = None, summary: str = ""
) -> str:
    """An error's message, with the model's `name` in place of its `path`.

    Where another path or a list of files ends cannot be told. So a message that has one is replaced
    whole: by `summary`, or else by what its kind of error means.
    """
    pieces = str(error).split(str(path)) if path else [str(error)]
    if not any(_PATH_OR_FILE.search(piece.replace(name, "")) for piece in pieces):
        return name.join(pieces)
    return f"{summary or _summary(error, name)} The server's log has the details."


def _summary(error: BonsaiError, name: str) -> str:
    if isinstance(error, BackendError):
        return f"{name} cannot run on the server's backend."
    if "mmproj" in error.options:
        return (
            f"{name} cannot see images: its vision tower was not found, or cannot be used. "
            "Send only text, or serve the model with --mmproj."
        )
    return f"{name} cannot run: a file that it needs is missing, damaged or not supported."
