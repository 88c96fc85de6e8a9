"""Turns each way in which a request to the Hub can fail into a clear error."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
from huggingface_hub import __version__, errors

from bonsai_mlx.base.errors import BonsaiError, InputError, ModelError

DEMO_HINT = "To try without a download, use --model demo."

_PROXY_VARIABLES = ("all_proxy", "http_proxy", "https_proxy")
_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")


class NoSuchFileError(ModelError):
    """The repo is there, but the file is not."""


class WrongAnswerError(Exception):
    """What answered is not the Hub, or what it sent is not the file."""


@contextmanager
def hub_errors(what: str) -> Iterator[None]:
    """Wrap a request about `what`, so that any failure is a ModelError that says what to do."""
    try:
        with _usable_proxies():
            yield
    except BonsaiError:
        raise
    except Exception as error:
        if not (problem := _problem(error)):
            unknown = f"{type(error).__name__} with huggingface_hub {__version__}: {error!s:.200}"
            raise ModelError(f"Cannot get {what}: {unknown}") from error
        no_such_file = isinstance(error, errors.RemoteEntryNotFoundError)
        error_type = NoSuchFileError if no_such_file else ModelError
        raise error_type(f"Cannot get {what}: {problem}. {DEMO_HINT}") from None


def _problem(error: Exception) -> str | None:
    """Describe a known failure.

    The order of the cases matters: most of these errors are subclasses of OSError, and the error
    for a gated repo is a subclass of the error for a missing repo.
    """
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
        case OSError() | httpx2.HTTPError():
            return (
                f"the Hub is unreachable, or the connection broke ({error!s:.120}). "
                "Another try will resume"
            )
        case httpx2.InvalidURL():
            return f"HF_ENDPOINT or a proxy's address is not valid ({error!s:.120})"
        case ImportError(name="huggingface_hub.utils"):
            return f"huggingface_hub {__version__} lacks what we need. Install version 2.8"
    return None


@contextmanager
def _usable_proxies() -> Iterator[None]:
    """Spell `socks://`, which desktops and VPN clients export, as `socks5://` during the block.

    The HTTP client reads the variables whenever it reconnects, and fails on any scheme that it does
    not know, even in a variable that it would not use.
    """
    given = {name: value for name, value in os.environ.items() if name.lower() in _PROXY_VARIABLES}
    respelled = {}
    for name, value in given.items():
        scheme, separator, rest = value.partition("://")
        is_overruled = given.get(name.lower(), value) != value  # The lower-case variable wins.
        if scheme.lower() == "socks":
            respelled[name] = f"socks5://{rest}"
        elif separator and scheme.lower() not in _PROXY_SCHEMES and not is_overruled:
            raise InputError(
                f"{name} names a {scheme:.20} proxy. Downloads can use {', '.join(_PROXY_SCHEMES)}."
            )
    os.environ.update(respelled)
    try:
        yield
    finally:
        os.environ.update({name: given[name] for name in respelled})
