"""A split GGUF, as llama.cpp writes it: the first shard has the keys, and each has some tensors."""

from pathlib import Path

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.gguf.header import GgufHeader, read_header
from bonsai_mlx.formats.names import shard_names


def read_shards(path: Path) -> list[GgufHeader]:
    """Read the header of each shard, in order, given any shard. An unsplit GGUF is one shard."""
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if path.exists():
        number, count = _place(named := read_header(path))
        if count == 1:
            return [named]
        if count != len(paths):
            raise ModelError(
                f"{path} is shard {number} of {count} of a split GGUF, and the others are found by "
                f"their names. Give it back the name that ends in -{number:05}-of-{count:05}.gguf."
            )
    if missing := [shard for shard in paths if not shard.exists()]:
        raise ModelError(
            f"{missing[0]} is missing. This split GGUF needs all {len(paths)} shards in one folder."
        )

    headers = [named if shard == path else read_header(shard) for shard in paths]
    for number, header in enumerate(headers, 1):
        if _place(header) != (number, len(paths)):
            raise ModelError(
                f"{header.path} is not shard {number} of {len(paths)}, as its name says. "
                "Download it again."
            )
    names = [entry.name for header in headers for entry in header.entries]
    if len(set(names)) < len(names):
        raise ModelError(f"The shards of {path} repeat a tensor. Download them all again.")
    return headers


def _place(header: GgufHeader) -> tuple[int, int]:
    """A shard's number, from 1, and the number of shards. A merged file says that it has 0."""
    return header.fields.get("split.no", int, 0) + 1, header.fields.get("split.count", int, 1) or 1
