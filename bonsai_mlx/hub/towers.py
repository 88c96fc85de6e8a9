"""Finds the mmproj file of a model from the Hub in the cache, or else downloads it."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple, Self

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats import tower_names
from bonsai_mlx.hub import cache, download, repo_files, repos
from bonsai_mlx.hub.address import Address
from bonsai_mlx.hub.failures import DEMO_HINT


class Place(NamedTuple):
    """Where a cached GGUF came from. Its tower comes from the same commit."""

    repo: str
    commit: str
    main: str

    @classmethod
    def of(cls, repo: str, path: Path) -> Self | None:
        """The place of a file in the repo's part of the cache, or None if it lies elsewhere."""
        snapshots = (cache.folder(repo) / "snapshots").absolute()
        if not path.absolute().is_relative_to(snapshots):
            return None
        commit, *parts = path.absolute().relative_to(snapshots).parts
        return cls(repo, commit, "/".join(parts))


def cached_towers(place: Place) -> list[Path]:
    """The links of a model's towers that the cache holds, the best first."""
    # Other models than GGUFs hold their towers among their weights.
    if not place.main.endswith(".gguf") or tower_names.is_tower(place.main):
        return []
    snapshot = cache.snapshot(place.repo, place.commit)
    listing = cache.DownloadRecord(place.repo).listing(place.commit)
    names = tower_names.own_towers(place.main, listing or snapshot, complete=bool(listing))
    return [snapshot[name] for name in names if name in snapshot]


def own_links(repo: str, commit: str, mains: Collection[str]) -> set[Path]:
    """The links of some models' towers, but not those that the commit's other models use too."""

    def used_by(chosen: Iterable[str]) -> set[Path]:
        return {link for main in chosen for link in cached_towers(Place(repo, commit, main))}

    others = set(repo_files.main_files(cache.snapshot(repo, commit))).difference(mains)
    return used_by(mains) - used_by(others)


def find_own(place: Place) -> Path | None:
    """A model's tower, if the cache holds it."""
    return next(iter(cached_towers(place)), None)


def fetch_own(place: Place) -> Path | None:
    """A model's tower, downloaded if necessary, or None if its repo has none."""
    if cached := find_own(place):
        return cached
    name = tower_names.pair(place.main, _listing(place), place.repo)
    try:
        return download.fetch_into(place.repo, place.commit, name) if name else None
    except ModelError as error:
        raise _unavailable(error) from None


def fetch_named(address: Address, model: str, check_settings: Callable[[Path], object]) -> Path:
    """The file or folder for an address that the user gave as the tower of `model`."""
    if address.file and not address.allow_substitute:
        return repos.fetch_model(address, check_settings)

    def choose(files: list[str]) -> str | None:
        offered = repos.in_folder(address, files)
        if address.tag:
            offered = [name for name in offered if name.lower().endswith(f"-{address.tag}.gguf")]
        return tower_names.choose(model, offered, address)

    # With only some of a repo's files in the cache, the choice would be a guess.
    record = cache.DownloadRecord(address.repo)
    for commit, snapshot in cache.snapshots(address.repo, address.revision):
        if (name := choose(record.listing(commit) or [])) and name in snapshot:
            return snapshot[name]
    if (cached := repos.find_cached(address)) and repo_files.is_folder(cached.main):
        return cached.path

    files = download.list_files(address.repo, address.revision)
    if name := choose(files):
        path = download.fetch(address.repo, name, revision=address.revision)[name]
        if place := Place.of(address.repo, path):
            record.add_listing(place.commit, files)
        return path
    if address.is_whole_repo and repo_files.is_folder(repo_files.preferred(files) or ""):
        return repos.download_model(address, check_settings)
    raise ModelError(f"{address} has no vision tower. Give --mmproj the model's mmproj file.")


def _listing(place: Place) -> list[str]:
    """The GGUFs of a commit. A commit never changes, so the Hub is asked only once."""
    record = cache.DownloadRecord(place.repo)
    if (files := record.listing(place.commit)) is None:
        try:
            files = download.list_files(place.repo, place.commit)
        except ModelError as error:
            raise _unavailable(error) from None
        record.add_listing(place.commit, files)
    return files


def _unavailable(error: ModelError) -> ModelError:
    return ModelError(
        f"Images need the model's vision tower. {str(error).removesuffix(DEMO_HINT)}"
        "Fetch the tower with `bonsai-mlx pull --vision`, or name its file with --mmproj."
    )
