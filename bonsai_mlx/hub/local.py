"""Finds the models that lie outside the Hub's cache: in --models-dir, LM Studio's and Ollama's.

Nothing here writes to those folders. A file that is damaged or unreadable is passed over.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from bonsai_mlx.base.errors import BonsaiError, InputError
from bonsai_mlx.formats import tower_names
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.gguf.header import read_header
from bonsai_mlx.formats.names import is_accessory, is_litter, shard_name, shard_names, unsplit_name
from bonsai_mlx.hub.catalog import PACK_INDEX, PACKS, PUBLISHED

LM_STUDIO, OLLAMA = "LM Studio", "Ollama"

_LM_STUDIO_FOLDERS = ("~/.lmstudio/models", "~/.cache/lm-studio/models")
# A user's own store, and then that of the service that Ollama's installer sets up on Linux.
_OLLAMA_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
_MAX_DEPTH = 3  # Of folders within a folder of models: OWNER/REPO/QUANT.
_MAX_MANIFEST = 1_000_000  # Bytes.
_SHORT_NAMES = {listed.file.lower(): name for name, listed in PUBLISHED.items()} | {
    listed.repo.partition("/")[2].lower(): name for name, listed in PACKS.items()
}


@dataclass(frozen=True)
class LocalModel:
    """A model that was found by its name. It can stand wherever a path can."""

    name: str
    path: Path
    origin: str  # LM_STUDIO, OLLAMA, or the folder that the user named.
    mmproj: Path | None = None
    aliases: tuple[str, ...] = ()

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return self.name


def models(models_dir: str | os.PathLike[str] | None = None) -> list[LocalModel]:
    """Every model in these places, under a name that no earlier one has."""
    found: list[LocalModel] = []
    if models_dir is not None:
        folder = _folder(models_dir)
        if not os.path.isdir(folder):
            raise InputError(f"--models-dir {folder} is not a folder.", options=["models_dir"])
        found += _in_folder(folder, str(folder))
        found += _in_ollama_store(folder)
    for place in _LM_STUDIO_FOLDERS:
        found += _in_folder(_folder(place), LM_STUDIO)
    for place in [moved] if (moved := os.environ.get("OLLAMA_MODELS")) else _OLLAMA_STORES:
        found += _in_ollama_store(_folder(place))

    by_name: dict[str, LocalModel] = {}
    for model in found:
        free = (name for name in (model.name, *model.aliases) if name.lower() not in by_name)
        is_new = all(model.path != other.path for other in by_name.values())
        if (is_new or model.origin == OLLAMA) and (name := next(free, None)):
            by_name[name.lower()] = replace(model, name=name)
    return list(by_name.values())


def find(name: str, models_dir: str | os.PathLike[str] | None = None) -> LocalModel | None:
    """The model with this name, or else with this alias, in any case."""
    wanted, found = name.lower(), models(models_dir)
    named = [model for model in found if model.name.lower() == wanted]
    aliased = [model for model in found if wanted in map(str.lower, model.aliases)]
    return next(iter(named + aliased), None)


def runnable(found: Iterable[LocalModel], is_supported: Callable[[str], bool]) -> list[LocalModel]:
    """The image models, and the language models whose architecture is supported."""
    return [
        model
        for model in found
        if os.path.exists(model.path / PACK_INDEX) or is_supported(_architecture(model.path))
    ]


def size_on_disk(path: Path) -> int:
    """The bytes in a folder, or in a file and its other shards."""
    files = path.rglob("*") if path.is_dir() else map(path.with_name, shard_names(path.name))
    return sum(file.stat().st_size for file in files if file.is_file())


def _folder(place: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(place)).absolute()


def _in_folder(root: Path, origin: str) -> Iterator[LocalModel]:
    """The GGUFs and the model folders in a folder. Each is named by its stem."""
    for place, subfolders, files in os.walk(root, followlinks=True):
        folder = Path(place)
        inner = folder.relative_to(root)
        is_model = PACK_INDEX in files or (
            "config.json" in files and any(name.endswith(".safetensors") for name in files)
        )
        is_last = is_model or len(inner.parts) == _MAX_DEPTH
        subfolders[:] = [] if is_last else sorted(s for s in subfolders if not s.startswith("."))
        if is_model:
            yield LocalModel(folder.name, folder, origin, None, _aliases(inner, folder.name))
        ggufs = {shard_name(name) for name in files if name.endswith(".gguf")}
        ggufs = {name for name in ggufs if not (is_accessory(name) or is_litter(name))}
        for name in sorted(ggufs):
            aliases = _aliases(inner / name, name)
            if len(ggufs) == 1 and inner.parts and not is_model:
                aliases += (inner.as_posix(),)  # OWNER/REPO, as LM Studio shows it.
            tower = next((folder / own for own in tower_names.own_towers(name, files)), None)
            stem = unsplit_name(name).removesuffix(".gguf")
            yield LocalModel(stem, folder / name, origin, tower, aliases)


def _aliases(inner: Path, file_name: str) -> tuple[str, ...]:
    """A model's path within its folder of models, and its short name if it has one."""
    short = _SHORT_NAMES.get(file_name.lower())
    return (inner.as_posix(), short) if short else (inner.as_posix(),)


def _in_ollama_store(store: Path) -> Iterator[LocalModel]:
    """The models of Ollama's manifests, which lie at manifests/HOST/NAMESPACE/MODEL/TAG."""
    for manifest in sorted(store.glob("manifests/*/*/*/*")):
        blobs = _blobs(manifest, store)
        if model := blobs.get("application/vnd.ollama.image.model"):
            *place, tag = manifest.parts[-4:]
            name = "/".join(place)
            name = re.sub(r"^registry\.ollama\.ai/(library/)?", "", name)
            tower = blobs.get("application/vnd.ollama.image.projector")
            aliases = (name,) if tag == "latest" else ()
            yield LocalModel(f"{name}:{tag}", model, OLLAMA, tower, aliases)


def _blobs(manifest: Path, store: Path) -> dict[str, Path]:
    """A manifest's layers that the store holds, by their media type."""
    blobs: dict[str, Path] = {}
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if manifest.is_file() and manifest.stat().st_size <= _MAX_MANIFEST:
            for layer in json.loads(manifest.read_bytes())["layers"]:
                digest = re.fullmatch(r"sha256[:-]([0-9a-f]{64})", layer["digest"])
                if digest and (blob := store / "blobs" / f"sha256-{digest[1]}").is_file():
                    blobs.setdefault(layer["mediaType"], blob)
    return blobs


def _architecture(path: Path) -> str:
    """A model's architecture, or "" if that cannot be read."""
    try:
        return _read_architecture(path, path.stat().st_mtime_ns) or ""
    except (OSError, BonsaiError):
        return ""


@lru_cache(1024)  # A header holds the whole vocabulary, and a server lists its models often.
def _read_architecture(path: Path, modified: int) -> str | None:
    if path.is_dir():
        return Fields.read(path / "config.json").find("model_type", str)
    return read_header(path).fields.find("general.architecture", str)
