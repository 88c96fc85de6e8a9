"""The model and flags that made a record, so that a resumed job can tell that they changed."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_NO_EFFECT = ("threads", "kv_memory", "cache_memory", "draft", "prompt_cache", "prompt_cache_size")
_WEIGHTS = (".gguf", ".safetensors", ".onnx", ".onnx_data", ".data")
_LONGEST = 60  # Characters of a value that every record may repeat.
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def settings_of(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the flags that can change a reply, in a form that is short and the same anywhere."""
    kept = {name: value for name, value in flags.items() if name not in _NO_EFFECT}
    if kept.get("backend") != "mlx":  # Every other backend gives the same bits.
        kept.pop("backend", None)
    if kept.get("kv") == "f16":
        del kept["kv"]
    return {
        name: _source(str(value)) if name in ("model", "tokenizer") else _short(value)
        for name, value in sorted(kept.items())
    }


def differences(earlier: Iterable[Mapping[str, Any]], now: Mapping[str, Any]) -> list[str]:
    def shown(settings: Mapping[str, Any], name: str) -> str:
        return json.dumps(settings[name]) if name in settings else "not set"

    found = (
        f"--{name.replace('schema', 'json-schema').replace('_', '-')} "
        f"was {shown(then, name)} and is now {shown(now, name)}"
        for then in earlier
        for name in sorted({*then, *now})
        if then.get(name) != now.get(name)
    )
    return list(dict.fromkeys(found))


def _short(value: object) -> object:
    text = json.dumps(value)
    if len(text) <= _LONGEST:
        return json.loads(text)
    return f"#{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _source(source: str) -> str:
    """A file is known by its name and samples of its bytes: it may be moved, or written anew."""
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
