"""huggingface_hub's cache, which other programs share, and our record of what we put there.

A repo's folder has `blobs`, and under `snapshots` a folder of links to them for each commit.
"""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, scan_cache_dir

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.base.files import lock
from bonsai_mlx.formats.mapping import is_web_page

PARTIAL = ".bonsai.incomplete"

Snapshot = dict[str, Path]  # From a file's name in the repo to its link.


def folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "models--" + repo.replace("/", "--"))


def repos() -> list[str]:
    names = (path.name for path in Path(constants.HF_HUB_CACHE).glob("models--*--*"))
    return sorted(name.removeprefix("models--").replace("--", "/", 1) for name in names)


def snapshots(repo: str) -> Iterator[Snapshot]:
    """The sound files that the cache holds of each commit of a repo's main branch, latest first.

    Asking for any file moves `refs/main` on, and leaves the other files with an earlier commit.
    """
    top = folder(repo)
    try:
        refs = {p: p.read_text().strip() for p in top.glob("refs/**/*") if p.is_file()}
        main = refs.get(top / "refs/main")
        earlier = [p for p in top.glob("snapshots/*") if p.name not in refs.values()]
        earlier.sort(key=lambda path: path.stat().st_mtime, reverse=True)
    except (OSError, ValueError):
        return
    for snapshot in [top / "snapshots" / main, *earlier] if main else []:
        files = (path for path in snapshot.rglob("*") if path.is_file() and not holds_a_page(path))
        yield {path.relative_to(snapshot).as_posix(): path for path in files}


def holds_a_page(path: Path) -> bool:
    with path.open("rb") as file:
        return is_web_page(file.read(200))


class Ledger:
    """What we did in one repo's folder, a line for each fact. Lines are only ever added."""

    def __init__(self, repo: str) -> None:
        self._path = folder(repo) / "bonsai-mlx.jsonl"
        self._lines = set(self._path.read_bytes().splitlines() if self._path.is_file() else ())

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add_link(self, link: Path) -> None:
        self._add(self._link(link))

    def has_link(self, link: Path) -> bool:
        return self._link(link) in self._lines

    def add_partial(self, file: str, partial: Path) -> None:
        self._add(_line("partial", file, partial.name))

    def has_partial(self, file: str, partial: Path) -> bool:
        return _line("partial", file, partial.name) in self._lines

    def add_substitute(self, gone: str, other: str) -> None:
        self._add(_line("substitute", gone, other))

    def has_substitute(self, gone: str, other: str) -> bool:
        return _line("substitute", gone, other) in self._lines

    def _link(self, link: Path) -> bytes:
        # With the time, a link that another program has made anew is no longer ours.
        return _line("link", str(link.relative_to(self._path.parent)), link.lstat().st_mtime_ns)

    def _add(self, line: bytes) -> None:
        if line not in self._lines:
            with self._path.open("ab") as file:
                file.write(line + b"\n")


def _line(*words: object) -> bytes:
    return json.dumps(words).encode()


def partials(repo: str) -> list[Path]:
    return sorted(folder(repo).glob(f"blobs/*{PARTIAL}"))


def delete_links(repo: str, links: Collection[Path]) -> int:
    """Delete them, and the blobs to which nothing else links. Return the bytes freed."""
    if not links:
        return 0
    scan, top = scan_cache_dir(constants.HF_HUB_CACHE), folder(repo)
    if not any(each.repo_path.samefile(top) for each in scan.repos):
        reasons = (str(warning) for warning in scan.warnings if top.name in str(warning))
        raise ModelError(f"Cannot delete from {top}, which is damaged. {' '.join(reasons)}")
    chosen = {_place(link) for link in links}
    files = (file for each in scan.repos for commit in each.revisions for file in commit.files)
    plan = scan.delete_files(*(file for file in files if _place(file.file_path) in chosen))
    plan.execute()
    return plan.expected_freed_size


def _place(link: Path) -> Path:
    return link.parent.resolve() / link.name


def delete_partials(repo: str, name: str | None) -> int:
    """Delete what is left of interrupted downloads, of one file or all. One under way stays."""
    ledger, freed = Ledger(repo), 0
    for path in [path for path in partials(repo) if not name or ledger.has_partial(name, path)]:
        with suppress(BlockingIOError, FileNotFoundError), path.open("rb+") as file:
            lock(file, wait=False)
            freed += path.stat().st_size
            path.unlink()
    return freed


def delete_if_empty(repo: str) -> None:
    top = folder(repo)
    held = (path for part in ("blobs", "snapshots") for path in top.glob(f"{part}/**/*"))
    if top.is_dir() and not top.is_symlink() and all(path.is_dir() for path in held):
        shutil.rmtree(top)
