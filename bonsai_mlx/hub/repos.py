"""A model from a Hub repo. The cache is asked first, and the network last."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bonsai_mlx.base.errors import BonsaiError, ModelError
from bonsai_mlx.formats import adapters
from bonsai_mlx.hub import cache, contents, download
from bonsai_mlx.hub.address import Address
from bonsai_mlx.hub.failures import DEMO_HINT, NoSuchFileError

log = logging.getLogger(__name__)


class Held(NamedTuple):
    """A model of which the cache has every file."""

    main: str
    commit: str
    snapshot: cache.Snapshot
    files: cache.Snapshot  # Those of the snapshot that are the model's.
    blobs: dict[str, Path]  # What each of those linked to when it was found.

    @property
    def path(self) -> Path:
        return _opened_by(self.main, self.files[self.main])


def fetch_model(address: Address, vet: Callable[[Path], object]) -> Path:
    """Return the path of a model's file, or of its folder."""
    return found.path if (found := held(address)) else download_model(address, vet)


def held(address: Address) -> Held | None:
    return next(versions(address), None)


def versions(address: Address) -> Iterator[Held]:
    """Each whole copy in the cache of a model that the address may mean, the one in use first."""
    for commit, snapshot in cache.snapshots(address.repo, address.revision):
        for main in named(address, snapshot):
            names = files_of(main, snapshot)
            if all(name in snapshot for name in names):
                files = {name: snapshot[name] for name in names}
                blobs = {name: link.resolve() for name, link in files.items()}
                yield Held(main, commit, snapshot, files, blobs)


def named(address: Address, files: Collection[str]) -> list[str]:
    """The main files among some cached files that the address may mean, the likeliest first."""
    files = _in_folder(address, files)
    if address.file:
        exact = [address.file] if address.file in {*files, *contents.main_files(files)} else []
    elif address.tag:
        exact = _unambiguous(address, contents.tagged(files, address.tag))
    else:
        return [main] if (main := contents.best(files)) else []
    ledger, others = cache.Ledger(address.repo), files if address.or_other or address.tag else ()
    return exact + [name for name in others if ledger.has_substitute(_asked(address), name)]


def files_of(main: str, snapshot: cache.Snapshot) -> list[str]:
    """Every file that the model needs, and the optional ones that the snapshot has."""
    settings, optional, needed = contents.companions(main, snapshot)
    names = [main, *settings, *optional, *needed]
    if main in snapshot:
        with suppress(BonsaiError):  # Opening reports a damaged index, and `rm` must get past one.
            names += contents.parts(main, snapshot[main])
    return names


def own_links(snapshot: cache.Snapshot, mains: Collection[str]) -> Iterator[Path]:
    """The links of some models in a snapshot, but not those that its other models use too."""

    def used_by(chosen: Iterable[str]) -> set[str]:
        return {name for main in chosen for name in files_of(main, snapshot)}

    others = set(contents.main_files(snapshot)).difference(mains)
    return (snapshot[name] for name in used_by(mains) - used_by(others) if name in snapshot)


def download_model(address: Address, vet: Callable[[Path], object]) -> Path:
    if address.file and address.file.endswith(".gguf"):  # It needs no listing.
        try:
            return _download(address, address.file, (), vet)
        except NoSuchFileError:
            if not address.or_other:
                raise

    files = download.listing(address.repo, address.revision)
    main = _choose(address, files)
    if address.is_whole_repo or contents.is_folder(main):
        adapters.refuse_files(address.repo, files)
    path = _download(address, main, files, vet)
    if address.or_other or (address.tag and not contents.tagged([main], address.tag)):
        cache.Ledger(address.repo).add_substitute(_asked(address), main)
    return path


def _download(
    address: Address, main: str, files: Collection[str], vet: Callable[[Path], object]
) -> Path:
    fetch = partial(download.fetch, address.repo, revision=address.revision)
    settings, optional, needed = contents.companions(main, files)
    if settings:
        vet(fetch(*settings)[settings[-1]].parent)
    # The optional files come first, so that in the cache the others vouch for them.
    path = fetch(*optional, *needed, main)[main]
    if parts := contents.parts(main, path):
        fetch(*parts)
    return _opened_by(main, path)


def _choose(address: Address, files: Collection[str]) -> str:
    """The main file to download, from the repo's listing."""
    if address.file:
        return _substitute(address.repo, address.file, files) if address.or_other else address.file
    offered = _in_folder(address, files)
    if tag := address.tag:
        mains = contents.tagged(offered, tag) or contents.tagged(offered, tag, anywhere=True)
        if _unambiguous(address, mains):
            return mains[0]
        problem = f"{address._replace(tag=None)} has no GGUF with the tag {tag.upper()}"
    elif main := contents.best(offered):
        return main
    else:
        adapters.refuse_files(address.repo, files)
        problem = f"{address} has no model that bonsai-mlx can pick"
    raise _cannot_pick(problem, address.repo, contents.main_files(offered))


def _substitute(repo: str, gone: str, files: Collection[str]) -> str:
    if not (other := contents.substitute(gone, files)):
        problem = f"{gone} has left {repo}, which has no other like it"
        raise _cannot_pick(problem, repo, contents.main_files(files))
    log.warning("%s has left %s, so %s takes its place.", gone, repo, other)
    return other


def _asked(address: Address) -> str:
    """What the ledger says that a substitute stands in for: a file, or a tag."""
    return address.file or f":{address.tag}"


def _in_folder(address: Address, files: Collection[str]) -> list[str]:
    return [name for name in files if not address.folder or name.startswith(f"{address.folder}/")]


def _unambiguous(address: Address, mains: list[str]) -> list[str]:
    if len(mains) > 1:
        raise _cannot_pick(f"{address} fits several files", address.repo, mains)
    return mains


def _cannot_pick(problem: str, repo: str, choices: list[str]) -> ModelError:
    listed = f" The choices are {', '.join(choices)}." if choices else ""
    return ModelError(f"{problem}; name a file, as in {repo}/FILE.gguf.{listed} {DEMO_HINT}")


def _opened_by(main: str, path: Path) -> Path:
    return path.parent if contents.is_folder(main) else path
