"""`bonsai-mlx list`: show the models that are downloaded or can be."""

from typing import TYPE_CHECKING

import click

from bonsai_mlx.base.files import format_size
from bonsai_mlx.cli.flags import options
from bonsai_mlx.cli.terminal import console

if TYPE_CHECKING:
    from bonsai_mlx.hub.library import LibraryEntry


@click.command("list")
@options.as_json
def command(as_json: bool) -> None:
    """Show the models that are downloaded, and those that can be. Also `ls`."""
    from bonsai_mlx.hub import library

    entries = sorted(library.entries(), key=lambda entry: not entry.downloaded)
    interrupted = library.interrupted()
    if as_json:
        console.write_json({"models": entries, "interrupted": interrupted})
        return
    rows = [(e.name, f"{format_size(e.size):>8}", _downloaded(e), e.repo) for e in entries]
    console.write_table([("NAME", f"{'SIZE':>8}", "DOWNLOADED", "REPO"), *rows])
    for repo, size in interrupted.items():
        console.note(f"{repo} has {format_size(size)} of an unfinished download.")


def _downloaded(entry: "LibraryEntry") -> str:
    if entry.mmproj:
        return "with vision"
    return "yes" if entry.downloaded else "no"
