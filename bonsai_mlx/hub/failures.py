"""A message of its own for each way in which the Hub can fail."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import __version__, errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from bonsai_mlx.base.errors import BonsaiError, ModelError
from bonsai_mlx.hub.proxies import usable_proxies

DEMO_HINT = "To try without a download, use --model demo."


class NoSuchFileError(ModelError):
    """The repo is there, but the file is not."""


class WrongAnswerError(Exception):
    """What answered is not the Hub, or what it sent is not the file."""


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Surrounds each exchange with the Hub about `what`."""
    try:
        with usable_proxies():
            yield
    except BonsaiError:
        raise
    except Exception as error:
        if not (problem := _problem(error)):
            unknown = f"{type(error).__name__} with huggingface_hub {__version__}: {error!s:.200}"
            raise ModelError(f"Cannot get {what}: {unknown}") from error
        kind = NoSuchFileError if isinstance(error, errors.RemoteEntryNotFoundError) else ModelError
        raise kind(f"Cannot get {what}: {problem}. {DEMO_HINT}") from None


def _problem(error: Exception) -> str | None:
    """The order matters: most of these are kinds of OSError, and a gated repo is a missing one."""
    match error:
        case errors.OfflineModeIsEnabled():
            return "it is not in the cache, and HF_HUB_OFFLINE is set"
        case errors.GatedRepoError():
            return "it is gated. Accept its terms on the Hub, then run `hf auth login`"
        case errors.RemoteEntryNotFoundError():
            return "the repo has no such file"
        case errors.RevisionNotFoundError():
            return "the repo has no such branch, tag or commit"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "there is no such file here, and no such public repo on the Hub"
        case errors.HfHubHTTPError() if error.response.status_code == 401:
            return "the Hub rejected your token. Unset HF_TOKEN, or run `hf auth login`"
        case errors.HfHubHTTPError():
            reason = error.server_message or error.response.reason_phrase
            return f"the Hub answered with status {error.response.status_code} ({reason:.200})"
        case WrongAnswerError() | json.JSONDecodeError():
            return (
                "what arrived is a web page or is damaged, and was not kept. "
                "Check your proxy, and try again"
            )
        case OSError(strerror=str(reason)):
            return reason
        case OSError() | httpx.HTTPError():
            return (
                f"the Hub is unreachable, or the connection broke ({error!s:.120}). "
                "Another try will resume"
            )
        case httpx.InvalidURL():
            return f"HF_ENDPOINT or a proxy's address is not valid ({error!s:.120})"
    return None
