"""A model from a Hub repo. The cache is asked first, and the network last."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bonsai_mlx.base.errors import BonsaiError, ModelError
from bonsai_mlx.hub import cache, contents, download
from bonsai_mlx.hub.address import Address
from bonsai_mlx.hub.failures import DEMO_HINT, NoSuchFileError

log = logging.getLogger(__name__)


class Held(NamedTuple):
    """A model of which the cache has every file."""

    main: str
    files: cache.Snapshot

    @property
    def path(self) -> Path:
        return _opened_by(self.main, self.files[self.main])


def fetch_model(address: Address, vet: Callable[[Path], object]) -> Path:
    """Return the path of a model's file, or of its folder."""
    return found.path if (found := held(address)) else download_model(address, vet)


def held(address: Address) -> Held | None:
    for snapshot in cache.snapshots(address.repo):
        for main in named(address, snapshot):
            names = files_of(main, snapshot)
            if all(name in snapshot for name in names):
                return Held(main, {name: snapshot[name] for name in names})
    return None


def named(address: Address, snapshot: cache.Snapshot) -> list[str]:
    """The snapshot's main files that the address may mean, the likeliest first."""
    if not address.file:
        return [main] if (main := contents.best(snapshot)) else []
    ledger, others = cache.Ledger(address.repo), snapshot if address.or_other else ()
    substitutes = [name for name in others if ledger.has_substitute(address.file, name)]
    return [name for name in (address.file, *substitutes) if name in snapshot]


def files_of(main: str, snapshot: cache.Snapshot) -> list[str]:
    """Every file that the model needs, and the optional ones that the snapshot has."""
    settings, optional, needed = contents.companions(main, snapshot)
    names = [main, *settings, *optional, *needed]
    with suppress(BonsaiError):  # Opening it reports a damaged index, and `rm` must get past one.
        names += contents.parts(main, snapshot[main])
    return names


def download_model(address: Address, vet: Callable[[Path], object]) -> Path:
    repo, main = address.repo, address.file
    if main and main.endswith(".gguf"):
        try:
            return download.fetch(repo, main)
        except NoSuchFileError:
            if not address.or_other:
                raise
        return _download_substitute(repo, main)

    files = download.listing(repo)
    if not (main := main or contents.best(files)):
        raise _cannot_pick(f"{repo} has no model that bonsai-mlx can pick", repo)
    settings, optional, needed = contents.companions(main, files)
    if settings:
        vet(download.fetch(repo, *settings).parent)
    # The optional files come first, so that in the cache the others vouch for them.
    path = download.fetch(repo, *optional, *needed, main)
    if parts := contents.parts(main, path):
        download.fetch(repo, *parts)
    return _opened_by(main, path)


def _download_substitute(repo: str, gone: str) -> Path:
    if not (other := contents.substitute(gone, download.listing(repo))):
        raise _cannot_pick(f"{gone} has left {repo}, which has no other like it", repo)
    log.warning("%s has left %s, so %s takes its place.", gone, repo, other)
    path = download.fetch(repo, other)
    cache.Ledger(repo).add_substitute(gone, other)
    return path


def _cannot_pick(problem: str, repo: str) -> ModelError:
    return ModelError(f"{problem}; name a file, as in {repo}/FILE.gguf. {DEMO_HINT}")


def _opened_by(main: str, path: Path) -> Path:
    return path.parent if contents.is_folder(main) else path
