"""The server's settings and limits."""

import ipaddress
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.options import Options

MAX_BODY_WITHOUT_MEDIA = 8_000_000  # Bytes. Text costs far more to parse than base64 does.
STALL_SECONDS = 600  # With no --timeout, a request ends after this long without progress.
_IDLE_SECONDS = 300  # With several models, the default keep-alive. It is Ollama's too.


@dataclass(frozen=True)
class Settings:
    """The flags of `bonsai-mlx serve`."""

    host: str
    port: int
    max_requests: int
    log_format: str
    models: Sequence[str]  # As the user named them.
    all_models: bool = False
    load_options: Mapping[str, Any] = field(default_factory=dict)  # Keywords of `load`.
    exact: bool = False  # For image models.
    keep_alive: float | None = None  # Seconds.
    max_models: int | None = None
    max_memory: float | None = None  # Megabytes.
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

    @property
    def has_several_models(self) -> bool:
        return self.all_models or len(set(self.models)) > 1

    @property
    def idle_seconds(self) -> float:
        """How long an idle model stays loaded, unless a request says otherwise."""
        if self.keep_alive is not None:
            return self.keep_alive
        return _IDLE_SECONDS if self.has_several_models else math.inf

    @property
    def models_dir(self) -> Path | None:
        return self.load_options.get("models_dir")


def is_loopback(host: str) -> bool:
    address = ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
