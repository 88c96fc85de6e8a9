"""`bonsai-mlx ps`: show the models that a server has loaded."""

import math
from datetime import UTC, datetime
from typing import Any

import click

from bonsai_mlx.base.files import format_size
from bonsai_mlx.cli.flags import options, server_address
from bonsai_mlx.cli.terminal import console

_UNITS = (("hours", 3600), ("minutes", 60))
_FOREVER = 10 * 365 * 24 * 3600  # Seconds. Ollama's API has no other way to say "never".


@click.command("ps")
@server_address.flags
@options.as_json
def command(as_json: bool, **given: Any) -> None:
    """Show the models that a running server has loaded."""
    from bonsai_mlx.cli.terminal.server_client import ask

    models = ask(given, "/api/ps").get("models", [])
    if as_json:
        console.write_json({"models": models})
    else:
        console.write_table(
            [("NAME", "MEMORY", "PROCESSOR", "CONTEXT", "UNTIL"), *map(_row, models)]
        )


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    processor = "GPU" if model["size_vram"] else "CPU"
    context = f"{length:,}" if (length := model.get("context_length")) else ""
    seconds = (datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)).total_seconds()
    return model["name"], format_size(model["size"]), processor, context, _until(seconds)


def _until(seconds: float) -> str:
    if seconds > _FOREVER:
        return "forever"
    unit, size = next((each for each in _UNITS if seconds >= 2 * each[1]), ("seconds", 1))
    return f"{max(0, math.ceil(seconds / size))} {unit} from now"
