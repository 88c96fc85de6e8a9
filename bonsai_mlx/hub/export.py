"""Copies a downloaded model out of the cache as plain files, for `pull --out`."""

import filecmp
import os
import shutil
from pathlib import Path, PurePosixPath

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import atomic_write, format_size
from bonsai_mlx.formats import tower_names
from bonsai_mlx.hub import repo_files, repos, towers
from bonsai_mlx.hub.address import Address


def export(address: Address, tower: Path | None, out: Path) -> tuple[Path, Path | None]:
    """Copy a cached model and its tower into `out`, and return the paths of the two copies.

    A GGUF keeps its name. A model of several files gets a folder with its repo's name. With no
    `tower`, the model's own is copied if it is downloaded.
    """
    if not (model := repos.find_cached(address)):
        raise InputError(f"{address} is not downloaded.")
    if model.main.endswith(".gguf"):
        copies = {out / link.name: link for link in model.files.values()}
        main = out / model.path.name
    else:
        folder = out / address.repo.partition("/")[2]
        copies = {folder / name: link for name, link in model.files.items()}
        inner = PurePosixPath(model.main)
        main = folder / (inner.parent if repo_files.is_folder(model.main) else inner)
    tower = tower or towers.find_own(towers.Place(address.repo, model.commit, model.main))
    tower_copy = main if tower else None  # A folder holds its tower among its weights.
    if tower and tower.is_file():
        tower_copy = out / tower_names.name_to_pair(main.name, tower.name)
        copies[tower_copy] = tower
    _copy_all(copies, out)
    return main, tower_copy


def _copy_all(copies: dict[Path, Path], out: Path) -> None:
    """Copy each source to its target, once it is clear that all fit and that none replaces."""
    missing = {target: source for target, source in copies.items() if not os.path.lexists(target)}
    for target in copies.keys() - missing.keys():
        if not (target.is_file() and filecmp.cmp(target, copies[target], shallow=False)):
            raise InputError(f"{target} exists, and differs. Delete it, or choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    needed, free = (
        sum(link.stat().st_size for link in missing.values()),
        shutil.disk_usage(out).free,
    )
    if needed > free:
        raise InputError(
            f"The copy needs {format_size(needed)}, but {out} has {format_size(free)}."
        )
    for target, source in missing.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as original, atomic_write(target) as copy:
            shutil.copyfileobj(original, copy)
