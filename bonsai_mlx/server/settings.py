"""The server's settings and limits."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.options import Options

MAX_BODY_WITHOUT_MEDIA = 8_000_000  # Bytes. Text costs far more to parse than base64 does.
STALL_SECONDS = 600  # With no --timeout, a request ends after this long without progress.


@dataclass(frozen=True)
class Settings:
    """The flags of `bonsai-mlx serve` that concern the server, rather than the model."""

    host: str
    port: int
    max_requests: int
    log_format: str
    model: str  # As the user named it.
    mmproj: str | None = None  # Likewise.
    timeout: float | None = None  # For a whole request.
    api_key: str | None = field(default=None, repr=False)
    allow_no_key: bool = False
    cors_origin: Sequence[str] = ()
    allow_host: Sequence[str] = ()
    allow_token_ids: bool = False
    ignore_unknown_fields: bool = False
    defaults: Options = field(default_factory=Options)  # For what a request leaves out.
    env_files: Sequence[Path] = ()  # The .env files that were read, for the log.

    def __post_init__(self) -> None:
        if not (is_loopback(self.host) or self.api_key or self.allow_no_key):
            raise InputError(
                f"With --host {self.host!r}, anyone who can reach this machine could use the "
                "model. Set BONSAI_API_KEY or --api-key, or pass --allow-no-key.",
                options=["host"],
            )


def is_loopback(host: str) -> bool:
    address = ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
