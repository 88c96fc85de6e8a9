"""The errors that a user can cause. Each message names the cause and, if it can, the fix."""


class BonsaiError(Exception):
    """Base of every error that comes from input or the machine, not from a bug."""


class ModelError(BonsaiError):
    """A model is missing, damaged, unsupported or too large."""


class BackendError(BonsaiError):
    """A backend cannot run here, or cannot run this model."""


class DeviceMemoryError(BackendError):
    """A model and its context do not fit in what a GPU can spare."""


class ClosedError(BonsaiError):
    def __init__(self, message: str = "The model is closed. Load it again to use it.") -> None:
        super().__init__(message)


class InputError(BonsaiError, ValueError):
    """A prompt, an option or a file of text is not valid."""


class ContextLengthError(InputError):
    """A prompt leaves no room for a reply."""
