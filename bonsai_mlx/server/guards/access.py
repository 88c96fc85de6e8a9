"""The Host and Origin checks, which keep a foreign web page from reaching the model."""

import re
import socket
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.server.settings import Settings, ip_address, is_loopback


class Access:
    """Checks a request's Host and Origin headers against --allow-host and --cors-origin."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.origins = _any_of(map(_origin, _items(settings.cors_origin)))  # A regex.
        names = [_host(item.rpartition("//")[2]) for item in _items(settings.allow_host)]
        if not is_loopback(settings.host):
            machine = socket.gethostname()
            names += [settings.host, machine, f"{machine.partition('.')[0]}.local"]
        self._names = _any_of(names)

    def check(self, headers: Headers) -> None:
        address, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self._answers_to(host := _host(address)):
            raise HTTPException(
                403, f"This server does not answer to {host!r:.80}; name it with --allow-host."
            )
        own = (f"http://{address}", f"https://{address}")  # A proxy may add TLS.
        if origin is not None and origin not in own and not re.fullmatch(self.origins, origin):
            raise HTTPException(
                403, f"The origin {origin!r:.80} is not allowed; name it with --cors-origin."
            )

    def _answers_to(self, host: str) -> bool:
        """Whether a Host header is acceptable.

        This check stops DNS rebinding, in which a page points its own name at our address, and so
        passes the Origin check.
        """
        if is_loopback(host) or re.fullmatch(self._names, host):
            return True
        # An IP address cannot be rebound, and a page that rebinds a name does not have the key.
        is_safe = bool(ip_address(host) or self._settings.api_key)
        return is_safe and not is_loopback(self._settings.host)


def _items(values: Iterable[str]) -> Iterator[str]:
    """Split values at commas, since an environment variable cannot be repeated as a flag can."""
    return (item for value in values for item in value.replace(",", " ").split())


def _origin(text: str) -> str:
    """The origin as a browser sends it: with no final slash, and no default port."""
    origin = text.lower()
    if not re.fullmatch(r"\*|null|[\w.+*-]+://[^/?#]+/?", origin):
        raise InputError(
            f"--cors-origin takes a scheme and a host with no path, such as "
            f"http://localhost:3000 or vscode-webview://*, not {text!r:.80}.",
            options=["cors_origin"],
        )
    origin = origin.removesuffix("/")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _any_of(patterns: Iterable[str]) -> str:
    """A regex for any of the patterns, where * stands for any text. No patterns match nothing."""
    choices = [re.escape(pattern).replace(r"\*", ".{0,300}") for pattern in patterns if pattern]
    return f"(?i){'|'.join(choices) or '(?!)'}"


def _host(address: str) -> str:
    try:
        return urlsplit(f"//{address}").hostname or ""
    except ValueError:
        return ""
