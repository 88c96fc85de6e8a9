"""Which files of a Hub repo make up its model. The cache is asked first, and the network last."""

import re
from collections.abc import Collection
from pathlib import Path

import huggingface_hub

from bonsai_mlx.errors import ModelError
from bonsai_mlx.formats import download
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.folder import read_settings
from bonsai_mlx.formats.safetensors import INDEX, SINGLE

_NEEDED = ("config.json", "tokenizer.json")
_OPTIONAL = ("tokenizer_config.json", "generation_config.json", "chat_template.jinja")
# Most wanted first. A repo's F16 file is taken only where it has none of the others.
_ENDINGS = (
    "-PQ2_0.gguf", "-Q1_0.gguf", "-Q2_0_g64.gguf", "-Q2_0.gguf", "Q8_0.gguf", "Q4_0.gguf",
    "/model_q2f16.onnx", "/model_q2.onnx", "/model_q1.onnx", "F16.gguf",
)  # fmt: skip


def is_cached(repo: str, file: str) -> bool:
    return file in download.cached_files(repo)


def fetch_model(repo: str, file: str | None = None) -> Path:
    """Return the path of a model's file, or of its folder."""
    cached = download.cached_files(repo)
    main = file or _main_file(cached)
    if not main or not _is_complete(main, cached):
        path = _download(repo, file)
        return path.parent if path.name in (SINGLE, INDEX) else path
    return cached[main].parent if main in (SINGLE, INDEX) else cached[main]


def _main_file(files: Collection[str]) -> str | None:
    ranked = [name for name in (SINGLE, INDEX) if name in files]
    ranked += [f for end in _ENDINGS for f in sorted(files) if f.lower().endswith(end.lower())]
    ggufs = [name for name in files if name.endswith(".gguf")]
    ranked += ggufs if len(ggufs) == 1 else []
    return next((name for name in ranked if not re.search("mmproj|dspark|dflash", name)), None)


def _is_complete(main: str, cached: dict[str, Path]) -> bool:
    """The main file is fetched last, so it vouches for the rest, unless another tool fetched it."""
    if main not in cached or main.endswith(".gguf"):
        return main in cached
    shards = (
        Fields.read(cached[main]).section("weight_map").values.values() if main == INDEX else ()
    )
    return all(str(name) in cached for name in (*_NEEDED, *shards))


def _download(repo: str, file: str | None) -> Path:
    if file and file.endswith(".gguf"):
        return download.fetch([download.describe(repo, file)])
    with download.explained(repo):
        listing = huggingface_hub.model_info(repo, timeout=download.PATIENCE).siblings or []
    files = [entry.rfilename for entry in listing]
    if not (main := file or _main_file(files)):
        raise ModelError(
            f"{repo} has no model that bonsai-mlx can pick; name a file, as in {repo}/FILE.gguf. "
            + download.DEMO_HINT
        )
    wanted = [main]
    if not main.endswith(".gguf"):
        # A model that we do not run is refused before its weights are fetched.
        read_settings(download.fetch([download.describe(repo, "config.json")]).parent)
        parts = (
            r"model-\d+(-of-\d+)?\.safetensors"
            if main == INDEX
            else rf"{re.escape(main)}_data(_\d+)?"
        )
        wanted[:0] = [
            "tokenizer.json",
            *(f for f in files if f in _OPTIONAL or re.fullmatch(parts, f)),
        ]
    return download.fetch([download.describe(repo, name) for name in wanted])
