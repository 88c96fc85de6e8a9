"""Asks a running server, for `ps` and `stop`."""

import json
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.cli.flags.api_key import find_key

_TIMEOUT = 60  # Seconds.
_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # For a server that listens on every address.


def ask(given: dict[str, Any], path: str, body: object = None) -> dict[str, Any]:
    """Send a request to the server that the `given` flags name, and return its JSON."""
    host, port = _OWN_ADDRESS.get(given["host"], given["host"]), given["port"]
    key, _ = find_key(given["api_key"], given["api_key_file"], allow_no_key=True)
    headers = {"x-api-key": key.encode(errors="surrogateescape")} if key else {}
    method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
    try:
        with closing(HTTPConnection(host, port, timeout=_TIMEOUT)) as connection:
            connection.request(method, path, data, headers)
            response = connection.getresponse()
            answer = json.loads(response.read())
    except (OSError, HTTPException, ValueError):
        answer = None
    if not isinstance(answer, dict):
        raise BonsaiError(
            f"No bonsai-mlx server answers at {host}:{port}. Start one with `bonsai-mlx serve`, "
            "or name another with --host and --port.",
            options=["host", "port"],
        )
    if response.status != 200:
        error = answer.get("error", f"The server answered {response.status}.")
        raise BonsaiError(error.get("message") if isinstance(error, dict) else error)
    return answer
