"""The errors that a user can cause. Each message names the cause and, if it can, the fix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class BonsaiError(Exception):
    """Base of every error that comes from input or the machine, not from a bug.

    `options` holds the keywords whose values may be at fault, such as "top_p". The command line
    uses them to say which variable set such a value.
    """

    def __init__(self, *args: object, options: Sequence[str] = ()) -> None:
        super().__init__(*args)
        self.options = options


class ModelError(BonsaiError):
    """A model is missing, damaged, unsupported or too large."""


class BackendError(BonsaiError):
    """A backend cannot run here, or cannot run this model."""


class DeviceMemoryError(BackendError):
    """A model and its context do not fit in what a GPU can spare."""


class ClosedError(BonsaiError):
    """A model was used after it was closed."""

    def __init__(self, message: str = "The model is closed. Load it again to use it.") -> None:
        super().__init__(message)


class InputError(BonsaiError, ValueError):
    """A prompt, an option or a file of text is not valid."""


class ContextLengthError(InputError):
    """A prompt leaves no room for a reply."""


@contextmanager
def blame(*options: str) -> Iterator[None]:
    """Put these options on any error from the block that does not yet name its own."""
    try:
        yield
    except BonsaiError as error:
        error.options = error.options or options
        raise
