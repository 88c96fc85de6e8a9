"""What a file's name tells, in a folder or in a Hub repo."""

import re
from pathlib import PurePosixPath

_LITTER = (".DS_Store", "Icon\r", "Thumbs.db", "ehthumbs.db", "desktop.ini", ".directory")
_ACCESSORY = re.compile(r"mmproj|dspark|dflash|kv-bias|imatrix\.gguf|(^|/)mtp[-/]", re.I)
_SHARD = re.compile(r"-\d{5}-of-(?!00000)(\d{5})(?=\.gguf$)", re.A)


def is_litter(name: str) -> bool:
    """Whether a file manager made the file. macOS adds a `._NAME` to each file on other disks."""
    base = PurePosixPath(name).name
    return base in _LITTER or base.startswith("._")


def is_accessory(name: str) -> bool:
    """Whether the file only accompanies a model, as a vision tower or a draft model does."""
    return bool(_ACCESSORY.search(name))


def shard_names(name: str) -> list[str]:
    """Every shard's name, given any such as `NAME-00002-of-00003.gguf`. Else the name alone."""
    count = int(found[1]) if (found := _SHARD.search(name)) else 1
    return [shard_name(name, number) for number in range(1, count + 1)]


def shard_name(name: str, number: int = 1) -> str:
    """The name of one shard of the same split GGUF, counting from 1. Other names stay the same."""
    return _SHARD.sub(rf"-{number:05}-of-\1", name)


def unsplit_name(name: str) -> str:
    """The name that a split GGUF would have as one file."""
    return _SHARD.sub("", name)
