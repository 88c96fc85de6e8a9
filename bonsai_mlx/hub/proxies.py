"""The proxy variables, as huggingface_hub's HTTP client needs them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from bonsai_mlx.base.errors import InputError

_VARIABLES = ("all_proxy", "http_proxy", "https_proxy")
_SCHEMES = ("http", "https", "socks5", "socks5h")


@contextmanager
def usable_proxies() -> Iterator[None]:
    """Spell `socks://`, which desktops and VPN clients export, as `socks5://` during the block.

    The client reads the variables whenever it reconnects, and fails on any scheme that it does not
    know, even in a variable that it would not use.
    """
    given = {name: value for name, value in os.environ.items() if name.lower() in _VARIABLES}
    respelled = {}
    for name, value in given.items():
        scheme, separator, rest = value.partition("://")
        if scheme.lower() == "socks":
            respelled[name] = f"socks5://{rest}"
        elif (
            separator and scheme.lower() not in _SCHEMES and given.get(name.lower(), value) == value
        ):
            raise InputError(
                f"{name} names a {scheme:.20} proxy. Downloads can use {', '.join(_SCHEMES)}."
            )
    os.environ.update(respelled)
    try:
        yield
    finally:
        os.environ.update({name: given[name] for name in respelled})
