"""Looking after downloads: listing, refreshing and deleting them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.hub import cache, contents, repos
from bonsai_mlx.hub.address import Address, address_of
from bonsai_mlx.hub.catalog import PACKS, PUBLISHED


@dataclass(frozen=True)
class Entry:
    name: str
    repo: str
    size: int
    downloaded: bool
    path: Path | None = None
    ours: bool = False  # False too for one from release 0.1, which kept no record.


class Removal(NamedTuple):
    deleted: list[Path]
    freed: int
    kept: list[Path]  # The model's other files, which we did not download.


def entries() -> list[Entry]:
    """Each short name, and then the other models that we fetched or that PrismML published."""
    found = [
        _entry(name) or Entry(name, listed.repo, listed.size, downloaded=False)
        for name, listed in (PUBLISHED | PACKS).items()
    ]
    publishers = {entry.repo.partition("/")[0] for entry in found}
    for repo in cache.repos():
        is_published = repo.partition("/")[0] in publishers
        if is_published or cache.Ledger(repo):
            for entry in filter(None, map(_entry, _names_in(repo))):
                if (is_published or entry.ours) and all(entry.path != e.path for e in found):
                    found.append(entry)
    return found


def _names_in(repo: str) -> list[str]:
    mains = contents.main_files({name for files in cache.snapshots(repo) for name in files})
    return [repo if contents.is_folder(main) else f"{repo}/{main}" for main in mains]


def _entry(name: str) -> Entry | None:
    if not (address := address_of(name)) or not (model := repos.held(address)):
        return None
    largest = max(model.files.values(), key=lambda path: path.stat().st_size)
    ours = cache.Ledger(address.repo).has_link(largest)
    return Entry(name, address.repo, _size_of(model.files.values()), True, model.path, ours)


def interrupted() -> dict[str, int]:
    """The bytes of unfinished downloads, by repo."""
    sizes = {repo: _size_of(cache.partials(repo)) for repo in cache.repos()}
    return {repo: size for repo, size in sizes.items() if size}


def _size_of(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in {path.resolve() for path in paths})


def update(
    address: Address, vet: Callable[[Path], object], check: Callable[[Path], object]
) -> tuple[Path, bool]:
    """Fetch what has changed on the Hub. Return the model's path, and whether anything had.

    The earlier version is deleted once the new one has passed `check`, and stays in use otherwise.
    """
    old = repos.held(address)
    if old and not address.file and old.main.endswith(".gguf"):
        address = Address(address.repo, old.main, or_other=True)
    try:
        path = repos.download_model(address, vet)
        check(path)
    except BonsaiError as error:
        new = repos.held(address)
        if not old or not new or _blobs(old) == _blobs(new):
            raise
        latest = next(cache.snapshots(address.repo))
        _delete_ours(address.repo, set(_links(latest, [new.main])).difference(old.files.values()))
        raise type(error)(f"{error} The earlier version stays in use.") from None

    if not old or not (new := repos.held(address)):
        return path, True
    changed = _blobs(old) != _blobs(new)
    snapshots, mains = cache.snapshots(address.repo), [old.main, new.main]
    links = {link for files in snapshots for link in _links(files, mains)}
    _delete_ours(address.repo, links.difference(new.files.values()))
    return path, changed


def _blobs(model: repos.Held) -> dict[str, Path]:
    return {name: link.resolve() for name, link in model.files.items()}


def remove(address: Address, *, force: bool = False) -> Removal:
    """Delete a model, or all of a repo's. Only `force` deletes files that we did not download."""
    ledger, links = cache.Ledger(address.repo), set[Path]()
    for files in cache.snapshots(address.repo):
        mains = repos.named(address, files) if address.file else contents.main_files(files)
        links.update(_links(files, mains))
        if not set(contents.main_files(files)) - set(mains):  # What an unfinished pull has left.
            links.update(filter(ledger.has_link, files.values()))
    deleted = sorted(link for link in links if force or ledger.has_link(link))
    freed = cache.delete_links(address.repo, deleted)
    freed += cache.delete_partials(address.repo, address.file)
    cache.delete_if_empty(address.repo)
    return Removal(deleted, freed, sorted(links.difference(deleted)))


def _delete_ours(repo: str, links: Iterable[Path]) -> None:
    cache.delete_links(repo, list(filter(cache.Ledger(repo).has_link, links)))


def _links(files: cache.Snapshot, mains: Collection[str]) -> Iterator[Path]:
    """The links of some models in a snapshot, but not those that its other models use too."""

    def used_by(chosen: Iterable[str]) -> set[str]:
        return {name for main in chosen if main in files for name in repos.files_of(main, files)}

    others = set(contents.main_files(files)).difference(mains)
    return (files[name] for name in used_by(mains) - used_by(others) if name in files)
