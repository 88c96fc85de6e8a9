"""huggingface_hub's cache, which other programs share, and our record of what we put there.

A repo's folder has `blobs`, and under `snapshots` a folder of links to them for each commit.
Under `refs`, a file for each branch or tag names its commit.
"""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import DeleteCacheStrategy, constants

from bonsai_mlx.base.files import atomic_write, lock
from bonsai_mlx.formats.model_file import is_web_page
from bonsai_mlx.formats.names import is_litter
from bonsai_mlx.hub.address import MAIN

PARTIAL = ".bonsai.incomplete"

_RECORD = "bonsai-mlx.jsonl"
_BOOKKEEPING = (_RECORD, "refs", "trees", ".no_exist")
_COMMIT = re.compile("[0-9a-f]{40}")

Snapshot = dict[str, Path]  # From a file's name in the repo to its link.


def folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "models--" + repo.replace("/", "--"))


def repos() -> list[str]:
    names = (path.name for path in Path(constants.HF_HUB_CACHE).glob("models--*--*"))
    return sorted(name.removeprefix("models--").replace("--", "/", 1) for name in names)


def refs(repo: str) -> dict[str, str]:
    """The commit of each revision that the cache knows."""
    top = folder(repo) / "refs"
    found = {}
    for path in _files(top):
        with suppress(OSError, ValueError):
            found[path.relative_to(top).as_posix()] = path.read_text().strip()
    return found


def write_ref(repo: str, revision: str, commit: str) -> None:
    if refs(repo).get(revision) != commit:
        path = folder(repo) / "refs" / revision
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(commit.encode())


def snapshots(repo: str, revision: str = MAIN) -> Iterator[tuple[str, Snapshot]]:
    """Each commit that the cache holds of a revision, with its sound files, latest first.

    Downloading any file moves `refs/main` on, and leaves the other files with an earlier commit. So
    a commit that no ref names counts as an earlier one of the main branch.
    """
    top, named = folder(repo) / "snapshots", refs(repo)
    latest = revision if _COMMIT.fullmatch(revision) else named.get(revision)
    commits = [latest] if latest else []
    if latest and revision == MAIN:
        earlier = [path for path in top.glob("*") if path.name not in named.values()]
        commits += [path.name for path in sorted(earlier, key=_last_download, reverse=True)]
    for commit in commits:
        yield commit, snapshot(repo, commit)


def snapshot(repo: str, commit: str) -> Snapshot:
    """The sound files that the cache holds of one commit."""
    top = folder(repo) / "snapshots" / commit
    files = (path for path in _files(top) if path.is_file() and not is_saved_web_page(path))
    return {path.relative_to(top).as_posix(): path for path in files}


def _last_download(top: Path) -> int:
    """When a snapshot last got a file. Its folder's own time changes if a file manager looks in."""
    return max((path.lstat().st_mtime_ns for path in _files(top)), default=0)


def _files(top: Path) -> list[Path]:
    """The files and links anywhere under a folder, without what file managers leave there."""
    paths = (Path(place, name) for place, _, names in os.walk(top) for name in names)
    return sorted(path for path in paths if not is_litter(path.name))


def is_saved_web_page(path: Path) -> bool:
    """Whether a download holds a proxy's or a login's web page in place of the real file."""
    with path.open("rb") as file:
        return is_web_page(file.read(200))


class DownloadRecord:
    """What bonsai-mlx downloaded into one repo's folder, so that `rm` spares other programs' files.

    The record is an append-only file with a JSON line for each fact: a link that we made, a partial
    file that we began, a substitute that we took for a file that had left the repo, or the GGUFs
    that a commit has.
    """

    def __init__(self, repo: str) -> None:
        self._path = folder(repo) / _RECORD
        self._lines = set(self._path.read_bytes().splitlines() if self._path.is_file() else ())

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add_link(self, link: Path) -> None:
        self._add(self._link(link))

    def has_link(self, link: Path) -> bool:
        return self._link(link) in self._lines

    def add_partial(self, file: str, partial: Path) -> None:
        self._add(_line("partial", file, partial.name))

    def files_begun_in(self, partial: Path) -> Iterator[str]:
        """The repo's files whose download went to this partial file."""
        return (file for file, name in self._facts("partial") if name == partial.name)

    def add_listing(self, commit: str, files: Iterable[str]) -> None:
        with suppress(OSError):  # A cache that is only read from still works.
            self._add(_line("listing", commit, sorted(n for n in files if n.endswith(".gguf"))))

    def listing(self, commit: str) -> list[str] | None:
        """The GGUFs that the Hub has at a commit, or None if we never asked."""
        return next((files for listed, files in self._facts("listing") if listed == commit), None)

    def add_substitute(self, gone: str, other: str) -> None:
        self._add(_line("substitute", gone, other))

    def has_substitute(self, gone: str, other: str) -> bool:
        return _line("substitute", gone, other) in self._lines

    def _facts(self, kind: str) -> Iterator[tuple[Any, Any]]:
        for line in self._lines:
            with suppress(ValueError):  # A full disk may have cut the line short.
                fact, subject, detail = json.loads(line)
                if fact == kind:
                    yield subject, detail

    def _link(self, link: Path) -> bytes:
        # The line holds the link's time, so a link that another program remade is no longer ours.
        return _line("link", str(link.relative_to(self._path.parent)), link.lstat().st_mtime_ns)

    def _add(self, line: bytes) -> None:
        if line not in self._lines:
            with self._path.open("ab") as file:
                file.write(line + b"\n")


def _line(*words: object) -> bytes:
    return json.dumps(words).encode()


def partials(repo: str) -> list[Path]:
    return [path for path in _files(folder(repo) / "blobs") if path.name.endswith(PARTIAL)]


def linked_blobs(repo: str, *, ignoring: Collection[Path] = ()) -> set[Path]:
    """The blobs that the repo's snapshots link to."""
    return _blobs_of(repo, set(_files(folder(repo) / "snapshots")).difference(ignoring))


def _blobs_of(repo: str, links: Collection[Path]) -> set[Path]:
    """The blobs behind these links. A link that a user has pointed elsewhere has no blob."""
    blobs = folder(repo) / "blobs"
    targets = (link.parent / link.readlink() for link in links if link.is_symlink())
    return {blobs / target.name for target in targets if target.parent.resolve() == blobs.resolve()}


def delete_links(repo: str, links: Collection[Path]) -> int:
    """Delete links, and the blobs to which nothing else links. Return the bytes freed.

    huggingface_hub's `scan_cache_dir` could plan this, but fails on a `._` file in any repo.
    """
    blobs = _blobs_of(repo, links) - linked_blobs(repo, ignoring=links)
    sizes = {link.resolve(): link.stat().st_size for link in links}
    DeleteCacheStrategy(
        expected_freed_size=sum(sizes.values()),
        files=frozenset(links),
        blobs=frozenset(blobs),
        refs=frozenset(),
        repos=frozenset(),
        snapshots=frozenset(),
        cache_dir=Path(constants.HF_HUB_CACHE),
    ).execute()
    return sum(size for path, size in sizes.items() if not path.exists())


def delete_partials(paths: Iterable[Path]) -> int:
    """Delete what interrupted downloads left, but none under way. Return the bytes freed."""
    freed = 0
    for path in paths:
        with suppress(BlockingIOError, FileNotFoundError), path.open("rb+") as file:
            lock(file, wait=False)
            freed += path.stat().st_size
            path.unlink()
    return freed


def delete_if_empty(repo: str) -> None:
    """Delete a repo's folder if it holds nothing but bookkeeping."""
    top = folder(repo)
    parts = (path.relative_to(top).parts[0] for path in _files(top))
    if top.is_dir() and not top.is_symlink() and all(part in _BOOKKEEPING for part in parts):
        shutil.rmtree(top)
