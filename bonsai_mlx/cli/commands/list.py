"""`bonsai-mlx list`: show the models that are downloaded or can be."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from bonsai_mlx.base.files import format_size
from bonsai_mlx.cli.flags import options
from bonsai_mlx.cli.terminal import console

if TYPE_CHECKING:
    from bonsai_mlx.hub.library import LibraryEntry


@click.command("list")
@options.models_dir
@options.as_json
def command(models_dir: Path | None, as_json: bool) -> None:
    """Show the models that are on this machine, and those that can be downloaded. Also `ls`."""
    from bonsai_mlx.hub import library, local
    from bonsai_mlx.models.registry import is_supported

    found = local.runnable(local.models(models_dir), is_supported)
    entries = [*library.entries(), *map(library.local_entry, found)]
    entries.sort(key=lambda entry: not entry.downloaded)
    interrupted = library.interrupted()
    if as_json:
        console.write_json({"models": entries, "interrupted": interrupted})
        return
    rows = [(e.name, f"{format_size(e.size):>8}", _downloaded(e), e.repo) for e in entries]
    console.write_table([("NAME", f"{'SIZE':>8}", "DOWNLOADED", "FROM"), *rows])
    for repo, size in interrupted.items():
        console.note(f"{repo} has {format_size(size)} of an unfinished download.")


def _downloaded(entry: "LibraryEntry") -> str:
    if entry.mmproj:
        return "with vision"
    return "yes" if entry.downloaded else "no"
