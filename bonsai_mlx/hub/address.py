"""Where on the Hub a name points."""

import os
import re
from typing import NamedTuple

from bonsai_mlx.hub.catalog import PACKS, PUBLISHED

_HUB_NAME = re.compile(
    r"(\w[\w.-]*/\w[\w.-]*)(?:/((?:\w[\w.-]*/)*\w[\w.-]*\.(?:gguf|onnx)))?", re.A
)


class Address(NamedTuple):
    repo: str
    file: str | None = None  # The main file. None takes the repo's best.
    or_other: bool = False  # If that file has left the repo, another will do.


def address_of(model: object) -> Address | None:
    if not isinstance(model, str):
        return None
    if published := PUBLISHED.get(model.lower()):
        return Address(published.repo, published.file, or_other=True)
    if pack := PACKS.get(model.lower()):
        return Address(pack.repo)
    found = _HUB_NAME.fullmatch(model)
    suffixes = (".gguf", ".onnx", ".safetensors")
    if not found or found[1].endswith(suffixes) or os.path.isdir(found[1]):
        return None  # A mistyped path is not worth a request.
    return Address(found[1], found[2])
