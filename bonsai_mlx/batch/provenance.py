"""The model and flags that made a record, and whether other settings would give the same answer."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bonsai_mlx.batch.columns import OPTIONS
from bonsai_mlx.batch.journal import Usage
from bonsai_mlx.engine.option_declarations import PRESETS
from bonsai_mlx.engine.sampling.sampler import SamplingParams
from bonsai_mlx.formats.names import shard_names
from bonsai_mlx.protocols.request import Json

_NO_EFFECT = ("threads", "kv_memory", "cache_memory", "draft", "prompt_cache", "prompt_cache_size")
_SOURCES = ("model", "tokenizer")
# Flags that a row's own option replaces. An API's system message may join that of --system.
_OVERRIDABLE = OPTIONS.keys() - {"system"}
_SAMPLING_ONLY = {"temperature", "top_k", "top_p", "min_p", "seed", "preset"}  # Unused if greedy.
_WEIGHTS = (".gguf", ".safetensors", ".onnx", ".onnx_data", ".data")
_MODEL_SETTINGS = re.compile(r"(\w+_)?config\.json|(tokenizer|hadamard)\.json|chat_template\.jinja")
_LONGEST = 60  # Characters of a value that every record may repeat.
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_UNSET_LIMITS = {"max_tokens": SamplingParams.max_tokens, "context": math.inf}


def settings_of(flags: Mapping[str, Any], model: Path | None) -> Json:
    """Keep the flags that can change a reply, in a form that is short and the same anywhere.

    `model` is the model's file or folder, if this machine has it.
    """
    kept = {name: value for name, value in flags.items() if name not in _NO_EFFECT}
    if kept.get("backend") != "mlx":  # Every other backend gives the same bits.
        kept.pop("backend", None)
    if kept.get("kv") == "f16":
        del kept["kv"]
    settings = {
        name: _sampled_name(str(value)) if name in (*_SOURCES, "mmproj") else _short(value)
        for name, value in sorted(kept.items())
    }
    if model:
        tokenizer = [Path(kept["tokenizer"]).expanduser()] if "tokenizer" in kept else []
        settings["model_hash"] = _hash_of_files([model, *tokenizer])
    return settings


class SettingsChange:
    """The change from an earlier answer's settings to today's, as far as it affects that answer."""

    def __init__(self, then: Json, now: Json, own_options: Json, usage: Usage) -> None:
        own = {name: own_options[name] for name in _OVERRIDABLE & own_options.keys()}
        self._then, self._now = (_with_preset(flags) | _with_preset(own) for flags in (then, now))
        self._truncated = usage.truncated
        # How much of each limit the answer used.
        self._used = {"max_tokens": usage.generated_tokens}
        if own_options.get("truncation") != "auto":  # Or the context also shapes the prompt.
            self._used["context"] = usage.prompt_tokens + usage.generated_tokens

    def conflicts(self) -> Iterator[str]:
        """Describe each difference that could have altered the answer."""
        then, now = self._then, self._now
        changed = {name for name in then | now if then.get(name) != now.get(name)}
        if _is_greedy(then) and _is_greedy(now):
            changed -= _SAMPLING_ONLY
        if "model_hash" in then and "model_hash" in now:
            if "model_hash" not in changed:
                changed -= set(_SOURCES)
            elif changed.isdisjoint(_SOURCES):
                yield "the files of --model have changed"
        for name in sorted(changed - {"model_hash"}):
            if name not in self._used or self._extra_room(name) < 0:
                flag = {"schema": "json-schema"}.get(name, name.replace("_", "-"))
                yield f"--{flag} was {_shown(then, name)} and is now {_shown(now, name)}"

    def raises_the_limit(self) -> bool:
        """Whether the reply was cut at a limit that is higher now."""
        if not self._truncated:
            return False
        limits = {name: self._then.get(name, 0) for name in self._used}
        reached = [name for name, limit in limits.items() if 0 < limit <= self._used[name]]
        unset = [name for name, limit in limits.items() if limit <= 0]
        return any(
            self._now.get(name, 0) != limits[name] and self._extra_room(name) > 0
            for name in reached or unset
        )

    def _extra_room(self, limit: str) -> float:
        """By how many tokens today's limit exceeds what the answer needed."""
        # The usage of a request for several choices is their sum, which may exceed the limit.
        needed = min(self._used[limit], self._then.get(limit, math.inf))
        return float(self._now.get(limit, _UNSET_LIMITS[limit]) - needed)


def _with_preset(options: Json) -> Json:
    """The options, and those that their preset stands for."""
    return PRESETS.get(str(options.get("preset")), {}) | options


def _is_greedy(options: Json) -> bool:
    return options.get("temperature") == 0 or options.get("top_k") == 1


def _shown(settings: Json, name: str) -> str:
    return json.dumps(settings[name]) if name in settings else "not set"


def _short(value: object) -> object:
    """The value as JSON has it, or a hash if the value is long."""
    text = json.dumps(value)
    if len(text) <= _LONGEST:
        return json.loads(text)
    return f"#{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _sampled_name(source: str) -> str:
    """A model's file name with a hash of samples of its weights.

    Records of earlier releases have no `model_hash`, so they are compared by this name.
    """
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if source == "demo" or not os.path.exists(path):
        return source
    inside = (file for pattern in ("*", "onnx/*") for file in path.glob(pattern))
    files = sorted(file for file in inside if file.suffix in _WEIGHTS) if path.is_dir() else [path]
    digest = hashlib.sha256()
    for file in filter(Path.is_file, files):
        with file.open("rb") as stream:
            size = file.stat().st_size
            for n in range(_SAMPLES):
                stream.seek(size * n // _SAMPLES)
                digest.update(stream.read(_SAMPLE_BYTES))
    return f"{path.name} #{digest.hexdigest()[:8]}"


def _hash_of_files(sources: list[Path]) -> str:
    """Hash every byte of a model, since a fine-tune may differ from its original in only a few."""
    digest = hashlib.sha256()
    for path in (path for source in sources for path in _files_of(source) if path.is_file()):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _files_of(source: Path) -> list[Path]:
    """A model's weights, and the files beside them that hold its settings."""
    if source.suffix in (".safetensors", ".onnx"):
        folder = source.parent.parent if source.parent.name == "onnx" else source.parent
    elif source.is_dir():
        folder = source
    else:
        return [source.with_name(name) for name in shard_names(source.name)]
    graph = source.name if source.suffix == ".onnx" else ""  # A folder may hold several.
    return sorted(
        path
        for path in (*folder.glob("*"), *folder.glob("onnx/*"))
        if _MODEL_SETTINGS.fullmatch(path.name)
        or (path.suffix in _WEIGHTS and path.name.startswith(graph))
    )
