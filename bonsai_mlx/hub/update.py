"""Replacing a downloaded model with the Hub's latest version of the same model."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from bonsai_mlx.base.errors import BonsaiError, ModelError
from bonsai_mlx.hub import cache, download, repo_files, repos, towers
from bonsai_mlx.hub.address import Address

Check = Callable[[Path], object]
Trial = Callable[[Path, Path | None], object]  # Gets a model, and its mmproj if it has one.


def update_model(address: Address, check_settings: Check, trial: Trial) -> tuple[Path, bool]:
    """Fetch what has changed on the Hub. Return the model's path, and whether anything had.

    Earlier versions are deleted only once the new one has passed `trial`, which raises if a model
    does not run. After any failure or interruption, the earlier version stays in use. A vision
    tower is fetched only if the earlier version had its tower downloaded.
    """
    if not (old := repos.find_cached(address)):
        return repos.download_model(address, check_settings), True
    successor = address._replace(file=_successor(address, old), allow_substitute=False)
    earlier = list(repos.cached_versions(address))
    known = {version.commit for version in repos.cached_versions(successor)}
    point_at = partial(cache.write_ref, address.repo, address.revision)
    commit = cache.refs(address.repo).get(address.revision, old.commit)
    old_tower = towers.find_own(towers.Place(address.repo, old.commit, old.main))
    old_blobs = old.blobs, old_tower and old_tower.resolve()
    outcome = "The earlier version stays in use."
    try:
        try:
            repos.download_model(successor, check_settings)
            new = next(repos.cached_versions(successor))
        finally:
            point_at(commit)  # Keep the old version in use, in case the trial is killed.
        tower = old_tower and towers.fetch_own(towers.Place(address.repo, new.commit, new.main))
        changed = old_blobs != (new.blobs, tower and tower.resolve())
        others = [version for version in earlier if version.blobs != new.blobs]
        if others and not changed:
            outcome = f"This version was in the cache. The one before it is {others[0].path}"
        if others or changed:
            trial(new.path, tower)
    except BaseException as error:
        _delete_ours(
            address.repo, (v for v in repos.cached_versions(successor) if v.commit not in known)
        )
        if isinstance(error, BonsaiError):
            raise type(error)(f"{error} {outcome}") from None
        raise

    point_at(new.commit)
    kept = cache.refs(address.repo).values()
    replaced = (version for version in earlier if repo_files.same_model(version.main, new.main))
    _delete_ours(address.repo, (version for version in replaced if version.commit not in kept))
    return new.path, changed


def _successor(address: Address, old: repos.CachedModel) -> str:
    """The repo's main file for the same model, or a short name's own file that has come back."""
    files = download.list_files(address.repo, address.revision)
    if address.file in files:
        return address.file
    if same := [
        main for main in repo_files.main_files(files) if repo_files.same_model(main, old.main)
    ]:
        return same[0]
    raise ModelError(
        f"{old.main} has left {address.repo}, so there is no later version. Your copy stays in "
        f"use. To get another file, name it, as in {address.repo}/FILE.gguf."
    )


def _delete_ours(repo: str, versions: Iterable[repos.CachedModel]) -> None:
    """Delete those files of these versions that bonsai-mlx downloaded."""
    record = cache.DownloadRecord(repo)
    links = set[Path]()
    for version in versions:
        links.update(repos.own_links(version.snapshot, [version.main]))
        links.update(towers.own_links(repo, version.commit, [version.main]))
    cache.delete_links(repo, [link for link in links if record.has_link(link)])
