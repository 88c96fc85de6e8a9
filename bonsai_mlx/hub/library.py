"""Lists and deletes downloaded models, for `list` and `rm`."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bonsai_mlx.formats.names import shard_name
from bonsai_mlx.formats.tower_names import is_tower
from bonsai_mlx.hub import cache, local, repo_files, repos, towers
from bonsai_mlx.hub.address import MAIN, Address, address_of
from bonsai_mlx.hub.catalog import PACKS, PUBLISHED


@dataclass(frozen=True)
class LibraryEntry:
    """A row of `bonsai-mlx list`."""

    name: str
    repo: str
    size: int
    downloaded: bool
    path: Path | None = None
    ours: bool = False  # Whether the download record says that bonsai-mlx fetched it.
    mmproj: Path | None = None  # Its vision tower, if that is downloaded. `size` includes it.


class Removal(NamedTuple):
    """What `remove` did."""

    deleted: list[Path]
    freed: int
    kept: list[Path]  # The model's other files, which we did not download.


def entries() -> list[LibraryEntry]:
    """Each short name, and then the other models that we fetched or that PrismML published.

    A vision tower has an entry of its own only if we fetched it and it belongs to none of these.
    """
    found = [
        _entry(name, address_of(name))
        or LibraryEntry(name, listed.repo, listed.size, downloaded=False)
        for name, listed in (PUBLISHED | PACKS).items()
    ]
    publishers = {entry.repo.partition("/")[0] for entry in found}
    for repo in cache.repos():
        is_published = repo.partition("/")[0] in publishers
        if is_published or cache.DownloadRecord(repo):
            for address in _addresses_in(repo):
                entry = _entry(str(address), address)
                if not entry or any(entry.path in (other.path, other.mmproj) for other in found):
                    continue
                if entry.ours or (is_published and not is_tower(address.file or "")):
                    found.append(entry)
    return found


def local_entry(model: local.LocalModel) -> LibraryEntry:
    """The entry of a model that lies outside the cache. Its origin stands in place of a repo."""
    size = sum(local.size_on_disk(path) for path in (model.path, model.mmproj) if path)
    return LibraryEntry(model.name, model.origin, size, True, model.path, mmproj=model.mmproj)


def _addresses_in(repo: str) -> Iterator[Address]:
    for revision in sorted(cache.refs(repo), key=lambda revision: revision != MAIN):
        names = {name for _, files in cache.snapshots(repo, revision) for name in files}
        for main in repo_files.main_files(names):
            yield Address(repo, None if repo_files.is_folder(main) else main, revision=revision)
        for tower in sorted(filter(is_tower, names)):
            yield Address(repo, tower, revision=revision)


def _entry(name: str, address: Address | None) -> LibraryEntry | None:
    if not address or not (model := repos.find_cached(address)):
        return None
    largest = max(model.files.values(), key=lambda path: path.stat().st_size)
    ours = cache.DownloadRecord(address.repo).has_link(largest)
    tower = towers.find_own(towers.Place(address.repo, model.commit, model.main))
    size = _size_of([*model.files.values(), *([tower] if tower else [])])
    return LibraryEntry(name, address.repo, size, True, model.path, ours, tower)


def interrupted() -> dict[str, int]:
    """The bytes of unfinished downloads, by repo."""
    sizes = {repo: _size_of(cache.partials(repo)) for repo in cache.repos()}
    return {repo: size for repo, size in sizes.items() if size}


def bytes_fetched(short_name: str) -> int:
    """How much of a published model the cache holds, with what is being downloaded."""
    repo = (PUBLISHED | PACKS)[short_name].repo
    # A pack has its repo to itself. A GGUF is one file, whose repo may hold others.
    whole = cache.linked_blobs(repo) if short_name in PACKS else ()
    with suppress(FileNotFoundError):  # A file has just been completed.
        return _size_of([*whole, *cache.partials(repo)])
    return 0


def _size_of(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in {path.resolve() for path in paths})


def remove(address: Address, *, force: bool = False) -> Removal:
    """Delete a model, or all of a repo's. Only `force` deletes files that we did not download.

    A vision tower goes with the last model that uses it.
    """
    record, links = cache.DownloadRecord(address.repo), set[Path]()
    is_begun = bool(_partials_of(address, record, is_last=False))
    for commit, files in cache.snapshots(address.repo, address.revision):
        mains = (
            repo_files.main_files(files)
            if address.is_whole_repo
            else repos.matching_mains(address, files)
        )
        links.update(repos.own_links(files, mains), towers.own_links(address.repo, commit, mains))
        is_only_model = (mains or is_begun) and set(repo_files.main_files(files)) <= set(mains)
        if address.is_whole_repo:
            links.update(filter(record.has_link, files.values()))
        elif is_only_model and not is_tower(address.file or ""):
            # Take what an unfinished pull has left. A tower that remains was fetched for itself.
            rest = (link for name, link in files.items() if not is_tower(name))
            links.update(filter(record.has_link, rest))
    deleted = sorted(link for link in links if force or record.has_link(link))
    freed = cache.delete_links(address.repo, deleted)
    is_last = bool(deleted) and not any(_addresses_in(address.repo))
    freed += cache.delete_partials(_partials_of(address, record, is_last))
    cache.delete_if_empty(address.repo)
    return Removal(deleted, freed, sorted(links.difference(deleted)))


def _partials_of(address: Address, record: cache.DownloadRecord, is_last: bool) -> list[Path]:
    partials = cache.partials(address.repo)
    if address.is_whole_repo:
        return partials
    begun = [(shard_name(file), path) for path in partials for file in record.files_begun_in(path)]
    mains = repos.matching_mains(address, {main for main, _ in begun})
    # A tower's download goes with the last model, since until then another may want it.
    return [path for main, path in begun if main in mains or (is_tower(main) and is_last)]
