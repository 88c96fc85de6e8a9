"""Finds a Hub repo's model in the cache, or else chooses its files and downloads them."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bonsai_mlx.base.errors import BonsaiError, ModelError
from bonsai_mlx.formats import lora
from bonsai_mlx.hub import cache, download, repo_files
from bonsai_mlx.hub.address import Address
from bonsai_mlx.hub.failures import DEMO_HINT, NoSuchFileError

log = logging.getLogger(__name__)


class CachedModel(NamedTuple):
    """A model whose files are all in the cache."""

    main: str
    commit: str
    snapshot: cache.Snapshot
    files: cache.Snapshot  # The part of the snapshot that belongs to this model.
    blobs: dict[str, Path]  # What each of these files linked to when the model was found.

    @property
    def path(self) -> Path:
        return _opened_by(self.main, self.files[self.main])


def fetch_model(address: Address, check_settings: Callable[[Path], object]) -> Path:
    """Return the path of a model's file, or of its folder."""
    cached = find_cached(address)
    return cached.path if cached else download_model(address, check_settings)


def find_cached(address: Address) -> CachedModel | None:
    return next(cached_versions(address), None)


def cached_versions(address: Address) -> Iterator[CachedModel]:
    """Each whole cached copy of a model that the address may mean. The copy in use is first."""
    for commit, snapshot in cache.snapshots(address.repo, address.revision):
        for main in matching_mains(address, snapshot):
            names = files_of(main, snapshot)
            if all(name in snapshot for name in names):
                files = {name: snapshot[name] for name in names}
                blobs = {name: link.resolve() for name, link in files.items()}
                yield CachedModel(main, commit, snapshot, files, blobs)


def matching_mains(address: Address, files: Collection[str]) -> list[str]:
    """The main files among some cached files that the address may mean, the likeliest first."""
    files = in_folder(address, files)
    if address.file:
        exact = [address.file] if address.file in {*files, *repo_files.main_files(files)} else []
    elif address.tag:
        exact = _unambiguous(address, repo_files.tagged(files, address.tag))
    else:
        return [main] if (main := repo_files.preferred(files)) else []
    if not (address.allow_substitute or address.tag):
        return exact
    record = cache.DownloadRecord(address.repo)
    return exact + [name for name in files if record.has_substitute(_substitute_key(address), name)]


def files_of(main: str, snapshot: cache.Snapshot) -> list[str]:
    """Every file that the model needs, and the optional ones that the snapshot has."""
    settings, optional, needed = repo_files.companions(main, snapshot)
    names = [main, *settings, *optional, *needed]
    if main in snapshot:
        with suppress(BonsaiError):  # Opening reports a damaged index, and `rm` must get past one.
            names += repo_files.weight_files(main, snapshot[main])
    return names


def own_links(snapshot: cache.Snapshot, mains: Collection[str]) -> Iterator[Path]:
    """The links of some models in a snapshot, but not those that its other models use too."""

    def used_by(chosen: Iterable[str]) -> set[str]:
        return {name for main in chosen for name in files_of(main, snapshot)}

    others = set(repo_files.main_files(snapshot)).difference(mains)
    return (snapshot[name] for name in used_by(mains) - used_by(others) if name in snapshot)


def download_model(address: Address, check_settings: Callable[[Path], object]) -> Path:
    if address.file and address.file.endswith(".gguf"):  # A named GGUF needs no listing.
        try:
            return _download(address, address.file, (), check_settings)
        except NoSuchFileError:
            if not address.allow_substitute:
                raise

    files = download.list_files(address.repo, address.revision)
    main = _choose(address, files)
    if address.is_whole_repo or repo_files.is_folder(main):
        lora.refuse_files(address.repo, files)
    path = _download(address, main, files, check_settings)
    if address.allow_substitute or (address.tag and not repo_files.tagged([main], address.tag)):
        cache.DownloadRecord(address.repo).add_substitute(_substitute_key(address), main)
    return path


def _download(
    address: Address, main: str, files: Collection[str], check_settings: Callable[[Path], object]
) -> Path:
    fetch = partial(download.fetch, address.repo, revision=address.revision)
    settings, optional, needed = repo_files.companions(main, files)
    if settings:
        check_settings(fetch(*settings)[settings[-1]].parent)
    # The optional files come first, so that a cached model that is whole has them too.
    path = fetch(*optional, *needed, main)[main]
    if parts := repo_files.weight_files(main, path):
        fetch(*parts)
    return _opened_by(main, path)


def _choose(address: Address, files: Collection[str]) -> str:
    """The main file to download, from the repo's listing."""
    if address.file and not address.allow_substitute:
        return address.file
    offered = in_folder(address, files)
    if address.file:
        if other := repo_files.substitute(address.file, offered):
            log.warning("%s has left %s, so %s takes its place.", address.file, address.repo, other)
            return other
        problem = f"{address.file} has left {address.repo}, which has no other like it"
    elif tag := address.tag:
        mains = repo_files.tagged(offered, tag) or repo_files.tagged(offered, tag, anywhere=True)
        if _unambiguous(address, mains):
            return mains[0]
        problem = f"{address._replace(tag=None)} has no GGUF with the tag {tag.upper()}"
    elif main := repo_files.preferred(offered):
        return main
    else:
        lora.refuse_files(address.repo, files)
        problem = f"{address} has no model that bonsai-mlx can pick"
    raise _cannot_pick(problem, address.repo, repo_files.main_files(offered))


def _substitute_key(address: Address) -> str:
    """What the download record says that a substitute stands in for: a file, or a tag."""
    return address.file or f":{address.tag}"


def in_folder(address: Address, files: Collection[str]) -> list[str]:
    return [name for name in files if not address.folder or name.startswith(f"{address.folder}/")]


def _unambiguous(address: Address, mains: list[str]) -> list[str]:
    if len(mains) > 1:
        raise _cannot_pick(f"{address} fits several files", address.repo, mains)
    return mains


def _cannot_pick(problem: str, repo: str, choices: list[str]) -> ModelError:
    listed = f" The choices are {', '.join(choices)}." if choices else ""
    return ModelError(f"{problem}; name a file, as in {repo}/FILE.gguf.{listed} {DEMO_HINT}")


def _opened_by(main: str, path: Path) -> Path:
    """The path by which a model is opened, given the path of its main file."""
    return path.parent if repo_files.is_folder(main) else path
