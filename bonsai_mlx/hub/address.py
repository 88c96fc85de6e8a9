"""Parses a model's name or URL into its place on the Hugging Face Hub."""

import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, quote, urlsplit

from bonsai_mlx.formats.names import shard_name
from bonsai_mlx.hub.catalog import PACKS, PUBLISHED

MAIN = "main"

_WORD = r"\w[\w.-]*"
_HUB_NAME = re.compile(rf"({_WORD}/{_WORD})(?:/((?:{_WORD}/)*{_WORD}\.(?:gguf|onnx)))?", re.A)
_TAGGED = re.compile(rf"(.*?)(?::({_WORD}))?\Z", re.A | re.S)
_SITE = re.compile(r"^(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.I)
_REVISION = re.compile(rf"{_WORD}(/{_WORD})*", re.A)


class Address(NamedTuple):
    """A model in a Hub repo.

    A model's *main file* is the one that stands for it: a GGUF's first shard, an ONNX graph, or a
    folder's safetensors or index.
    """

    repo: str
    file: str | None = None  # The main file. Without it, `tag` and `folder` narrow the choice.
    allow_substitute: bool = False  # Whether another file will do if `file` has left the repo.
    tag: str | None = None  # A GGUF's quantization, as in OWNER/REPO:Q2_0. In lower case.
    folder: str | None = None
    revision: str = MAIN  # A branch, a Git tag or a commit.

    @property
    def is_whole_repo(self) -> bool:
        return not (self.file or self.tag or self.folder)

    def __str__(self) -> str:
        """Return a name that `address_of` parses back into this address."""
        path = f"/{inner}" if (inner := self.file or self.folder) else ""
        place = self.repo + path
        if self.revision != MAIN or not _HUB_NAME.fullmatch(place):
            place = f"hf://{self.repo}@{quote(self.revision, safe='')}{path}"
        return f"{place}:{self.tag}" if self.tag else place


def address_of(model: object) -> Address | None:
    """Parse a short name, OWNER/REPO, OWNER/REPO/FILE or a Hub URL. A repo may end in `:TAG`."""
    if not isinstance(model, str):
        return None
    if published := PUBLISHED.get(model.lower()):
        return Address(published.repo, published.file, allow_substitute=True)
    if pack := PACKS.get(model.lower()):
        return Address(pack.repo)
    name, tag = _TAGGED.findall(model)[0]
    url = _SITE.sub("https://huggingface.co/", name)
    address = _from_url(url) if "://" in url else None
    if not address:
        address = _from_name(_SITE.sub("", name), may_be_a_path=name == model)
    if not address or tag.lower() in ("", "latest"):
        return address
    return None if address.file else address._replace(tag=tag.lower())


def _from_name(name: str, *, may_be_a_path: bool) -> Address | None:
    found = _HUB_NAME.fullmatch(name)
    suffixes = (".gguf", ".onnx", ".safetensors")
    if not found or found[1].endswith(suffixes) or (may_be_a_path and os.path.isdir(found[1])):
        return None  # A mistyped path is not worth a request.
    return Address(found[1], shard_name(found[2]) if found[2] else None)


def _from_url(url: str) -> Address | None:
    """Parse a URL on the Hub's own hosts or HF_ENDPOINT. No request goes to the URL itself."""
    from huggingface_hub import constants, parse_hf_uri  # Slow to import.

    try:
        uri = parse_hf_uri(url, endpoint=constants.ENDPOINT)
    except ValueError:
        return None
    shown = parse_qs(urlsplit(url).query).get("show_file_info")  # By the Hub's GGUF viewer.
    path, revision = PurePosixPath(shown[0] if shown else uri.path_in_repo), uri.revision or MAIN
    escapes = path.is_absolute() or ".." in path.parts or not _REVISION.fullmatch(revision)
    if uri.type != "model" or escapes:
        return None
    if path.suffix in (".gguf", ".onnx"):
        return Address(uri.id, shard_name(str(path)), revision=revision)
    folder = path.parent if path.suffix in (".safetensors", ".json", ".md") else path
    return Address(uri.id, folder=str(folder) if folder.name else None, revision=revision)
