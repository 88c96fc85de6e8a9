"""Files from the Hub into huggingface_hub's cache, resumably, and only if they are what they claim.

`hf_hub_download` starts again from nothing after an interruption, and keeps whatever it is sent.
So a blob is fetched and checked here, and that function then only links it.
"""

import hashlib
import logging
import os
import re
import shutil
from pathlib import Path
from typing import BinaryIO, NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    http_stream_backoff,
    httpx,
    tqdm,
)

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.base.files import format_size, lock
from bonsai_mlx.hub import cache
from bonsai_mlx.hub.address import MAIN
from bonsai_mlx.hub.failures import DEMO_HINT, WrongAnswerError, explained

log = logging.getLogger(__name__)


class Remote(NamedTuple):
    repo: str
    file: str
    size: int  # 0 if the server does not tell.
    etag: str
    commit: str

    @property
    def link(self) -> Path:
        return cache.folder(self.repo) / "snapshots" / self.commit / self.file

    @property
    def blob(self) -> Path:
        return cache.folder(self.repo) / "blobs" / self.etag

    @property
    def partial(self) -> Path:
        return self.blob.with_name(self.etag + cache.PARTIAL)

    @property
    def is_held(self) -> bool:
        """On a disk without links, the snapshot has the file itself and there is no blob."""
        return any(
            path.exists() and not cache.holds_a_page(path) for path in (self.link, self.blob)
        )

    @property
    def missing(self) -> int:
        begun = self.partial.stat().st_size if self.partial.exists() else 0
        return 0 if self.is_held else max(0, self.size - begun)


def listing(repo: str, revision: str = MAIN) -> list[str]:
    with explained(repo):
        named = None if revision == MAIN else revision
        info = hub.model_info(repo, revision=named, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return [file.rfilename for file in info.siblings or []]


def fetch(repo: str, *files: str, revision: str = MAIN) -> cache.Snapshot:
    """Download the files in order, once all are known to be there and to fit on the disk."""
    remotes = [_describe(repo, file, revision) for file in files]
    with explained(repo):
        _make_room(repo, sum(remote.missing for remote in remotes))
    links = {}
    for remote in remotes:
        with explained(f"{repo}/{remote.file}"):
            links[remote.file] = _fetch_file(remote, revision)
    return links


def _describe(repo: str, file: str, revision: str) -> Remote:
    with explained(f"{repo}/{file}"):
        found = hub.get_hf_file_metadata(hub.hf_hub_url(repo, file, revision=revision))
        etag, commit = found.etag or "", found.commit_hash or ""
        if not all(re.fullmatch(r"\w[\w.-]*", name) for name in (etag, commit)):  # They name files.
            raise WrongAnswerError
    return Remote(repo, file, found.size or 0, etag, commit)


def _make_room(repo: str, needed: int) -> None:
    (cache.folder(repo) / "blobs").mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(cache.folder(repo)).free):
        raise ModelError(
            f"{repo} needs {format_size(needed)}, but {constants.HF_HUB_CACHE} has "
            f"{format_size(free)} free. Set HF_HOME to use another disk. {DEMO_HINT}"
        )
    if needed:
        log.info("Downloading %s (%s) to %s", repo, format_size(needed), constants.HF_HUB_CACHE)


def _fetch_file(remote: Remote, revision: str) -> Path:
    ledger, was_there = cache.Ledger(remote.repo), remote.link.exists()
    ledger.add_partial(remote.file, remote.partial)
    _fetch_blob(remote)
    path = Path(hub.hf_hub_download(remote.repo, remote.file, revision=revision))
    if revision == remote.commit:  # Without a ref, it would pass for an earlier commit of main.
        cache.write_ref(remote.repo, revision, remote.commit)
    if not was_there:
        ledger.add_link(path)
        # On a disk without links, such as exFAT, it made a copy.
        if not path.is_symlink() and remote.blob not in cache.linked_blobs(remote.repo):
            remote.blob.unlink(missing_ok=True)
    return path


def _fetch_blob(remote: Remote) -> None:
    with remote.partial.open("ab") as file:
        lock(file, wait=True)  # Another process may be fetching it.
        if remote.is_held:
            remote.partial.unlink(missing_ok=True)
            return
        # What an earlier try left may be the bad part, so a resumed file gets a second chance.
        for _ in range(2 if _length(file) else 1):
            _complete(remote, file)
            is_whole = remote.size in (0, _length(file)) and _matches(remote.partial, remote.etag)
            if is_whole and not cache.holds_a_page(remote.partial):
                remote.partial.replace(remote.blob)
                return
            file.truncate(0)
    raise WrongAnswerError


def _complete(remote: Remote, file: BinaryIO) -> None:
    """A connection that breaks is made again, as long as each one brings more of the file."""
    if not remote.size:  # Then nothing tells where to go on from.
        _append(remote, file, start=0)
    while (start := _length(file)) < remote.size:
        try:
            _append(remote, file, start)
            return
        except httpx.TransportError:
            if _length(file) <= start:
                raise


def _append(remote: Remote, file: BinaryIO, start: int) -> None:
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    url = hub.hf_hub_url(remote.repo, remote.file, revision=remote.commit)
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response:
        hub.hf_raise_for_status(response)
        if response.status_code != 206:  # It is the whole file, or a proxy's page in its place.
            length = response.headers.get("Content-Length")
            if remote.size and length and int(length) != remote.size:
                raise WrongAnswerError
            start = file.truncate(0)
        bar = tqdm(  # type: ignore[no-untyped-call]
            desc=remote.file,
            total=remote.size,
            initial=start,
            unit="B",
            unit_scale=True,
            disable=None,
        )
        with bar:
            for chunk in response.iter_bytes():
                bar.update(file.write(chunk))
    file.flush()


def _length(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def _matches(path: Path, etag: str) -> bool:
    """A large file's ETag is its SHA-256, and a small one's its id in Git."""
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", etag):
        return True
    git_header = b"blob %d\0" % path.stat().st_size
    digest = hashlib.sha256() if len(etag) == 64 else hashlib.sha1(git_header)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest() == etag
