"""How a server is set up."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field

from bonsai_mlx.engine.options import Options

MAX_BODY = 32_000_000  # Bytes, as at Anthropic. An agent resends all its screenshots.
MAX_BODY_WITHOUT_MEDIA = 8_000_000  # The rest costs far more to parse.
MAX_STORED = 256_000_000  # Bytes of responses, with their conversations.


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    max_requests: int
    timeout: float
    log_format: str
    api_key: str | None = field(default=None, repr=False)
    cors_origin: Sequence[str] = ()
    allow_host: Sequence[str] = ()
    ignore_unknown_fields: bool = False
    defaults: Options = field(default_factory=Options)  # For what a request leaves out.


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
