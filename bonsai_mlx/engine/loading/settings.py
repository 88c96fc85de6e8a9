"""The keywords of `load`, which are the commands' flags too, and what they are parsed into."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from bonsai_mlx.backends.state import Precision
from bonsai_mlx.base.checks import check_choice, check_names, check_number, check_path
from bonsai_mlx.base.machine import thread_count
from bonsai_mlx.engine.loading.selection import check_backend
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.hub import DEFAULT_MODEL
from bonsai_mlx.hub.sources import Source, with_draft_layer

QUANTS = {"q8_0": QuantType.INT8, "q4_0": QuantType.INT4}
KV_SETTINGS = {**{each.label: (each,) for each in Precision}, "auto": tuple(Precision)}
DRAFTS = ("lookup", "mtp", "off")
_MEGABYTES = {
    "kv_memory": "kv_bytes",
    "cache_memory": "cache_bytes",
    "prompt_cache_size": "prompt_cache_bytes",
}


class LoadOptions(TypedDict, total=False):
    backend: str | None
    context: int | None
    threads: int | None
    kv: str | None
    kv_memory: float | None
    cache_memory: float | None
    draft: Source | None
    quant: str | None
    tokenizer: Source | None
    layout: str | None
    prompt_cache: Source | None
    prompt_cache_size: float | None


@dataclass(frozen=True)
class LoadSettings:
    """None leaves a choice to the model and the machine."""

    model: Source = DEFAULT_MODEL
    backend: str = "auto"
    context: int | None = None
    threads: int | None = None
    precisions: tuple[Precision, ...] = (Precision.F16,)  # Those that requests may get.
    kv_bytes: int | None = None
    cache_bytes: int | None = None
    draft: Source | None = None  # One of DRAFTS, or a smaller model.
    quant: QuantType | None = None
    tokenizer: Source | None = None
    layout: str | None = None
    prompt_cache: Path | None = None
    prompt_cache_bytes: int = 10_000_000_000

    @classmethod
    def parse(cls, model: Source = DEFAULT_MODEL, **options: Any) -> "LoadSettings":
        """Check all that needs no file, since opening one may mean a long download."""
        check_names(options, LoadOptions.__annotations__)
        given = {name: value for name, value in options.items() if value is not None}
        if "threads" in given:
            given["threads"] = thread_count(given["threads"])
        check_backend(given.get("backend", "auto"))
        if "quant" in given:
            given["quant"] = QUANTS[check_choice("quant", given["quant"], QUANTS)]
        if "context" in given:
            given["context"] = check_number("context", given["context"], int, 2, math.inf)
        if "prompt_cache" in given:
            given["prompt_cache"] = check_path("prompt_cache", given["prompt_cache"])
        for option, field in _MEGABYTES.items():
            if option in given:
                given[field] = round(1e6 * check_number(option, given.pop(option), float, 0, 1e9))
        if "kv" in given:
            given["precisions"] = KV_SETTINGS[check_choice("kv", given.pop("kv"), KV_SETTINGS)]
        return cls(with_draft_layer(model) if given.get("draft") == "mtp" else model, **given)
