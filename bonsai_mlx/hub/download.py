"""Downloads files into huggingface_hub's cache, resumably, and checks each against its hash.

`hf_hub_download` starts again from nothing after an interruption, and keeps whatever it is sent. So
each blob is fetched and checked here, and `hf_hub_download` then only links it.
"""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.base.files import format_size, lock
from bonsai_mlx.hub import cache
from bonsai_mlx.hub.address import MAIN
from bonsai_mlx.hub.failures import DEMO_HINT, WrongAnswerError, hub_errors

log = logging.getLogger(__name__)


class RemoteFile(NamedTuple):
    """A file on the Hub, and its places in the cache."""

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
    def is_cached(self) -> bool:
        """Whether the cache has the file: as a blob, or on a disk without links in the snapshot."""
        return any(
            path.exists() and not cache.is_saved_web_page(path) for path in (self.link, self.blob)
        )

    @property
    def missing_bytes(self) -> int:
        begun = self.partial.stat().st_size if self.partial.exists() else 0
        return 0 if self.is_cached else max(0, self.size - begun)


def list_files(repo: str, revision: str = MAIN) -> list[str]:
    with hub_errors(repo):
        named = None if revision == MAIN else revision
        info = hub.model_info(repo, revision=named, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return [file.rfilename for file in info.siblings or []]


def fetch(repo: str, *files: str, revision: str = MAIN) -> cache.Snapshot:
    """Download the files in order, once all are known to be there and to fit on the disk."""
    return _fetch(repo, files, revision, name_commit=True)


def fetch_into(repo: str, commit: str, file: str) -> Path:
    """Add a file to a snapshot that the cache already has, leaving every ref as it is."""
    return _fetch(repo, [file], commit, name_commit=False)[file]


def _fetch(repo: str, files: Sequence[str], revision: str, name_commit: bool) -> cache.Snapshot:
    remotes = [_describe(repo, file, revision) for file in files]
    with hub_errors(repo):
        _check_disk_space(repo, sum(remote.missing_bytes for remote in remotes))
    links = {}
    for remote in remotes:
        with hub_errors(f"{repo}/{remote.file}"):
            links[remote.file] = _fetch_file(remote, revision)
            # A commit with no ref would pass for an earlier one of main.
            if name_commit and revision == remote.commit:
                cache.write_ref(repo, revision, remote.commit)
    return links


def _describe(repo: str, file: str, revision: str) -> RemoteFile:
    with hub_errors(f"{repo}/{file}"):
        found = hub.get_hf_file_metadata(hub.hf_hub_url(repo, file, revision=revision))
        etag, commit = found.etag or "", found.commit_hash or ""
        if not all(
            re.fullmatch(r"\w[\w.-]*", name) for name in (etag, commit)
        ):  # Both become paths.
            raise WrongAnswerError
    return RemoteFile(repo, file, found.size or 0, etag, commit)


def _check_disk_space(repo: str, needed: int) -> None:
    (cache.folder(repo) / "blobs").mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(cache.folder(repo)).free):
        raise ModelError(
            f"{repo} needs {format_size(needed)}, but {constants.HF_HUB_CACHE} has "
            f"{format_size(free)} free. Set HF_HOME to use another disk. {DEMO_HINT}"
        )
    if needed:
        log.info("Downloading %s (%s) to %s", repo, format_size(needed), constants.HF_HUB_CACHE)


def _fetch_file(remote: RemoteFile, revision: str) -> Path:
    """Download a file's blob, link it into its snapshot, and record the link as ours."""
    record, was_there = cache.DownloadRecord(remote.repo), remote.link.exists()
    record.add_partial(remote.file, remote.partial)
    _fetch_blob(remote)
    path = Path(hub.hf_hub_download(remote.repo, remote.file, revision=revision))
    if not was_there:
        record.add_link(path)
        # On a disk without links, such as exFAT, the snapshot got a copy, so the blob can go.
        if not path.is_symlink() and remote.blob not in cache.linked_blobs(remote.repo):
            remote.blob.unlink(missing_ok=True)
    return path


def _fetch_blob(remote: RemoteFile) -> None:
    with remote.partial.open("ab") as file:
        lock(file, wait=True)  # Another process may be fetching the same file.
        if remote.is_cached:
            remote.partial.unlink(missing_ok=True)
            return
        # What an earlier try left may be the bad part, so a resumed file gets a second chance.
        attempts = 2 if _length(file) else 1
        for _ in range(attempts):
            _download_rest(remote, file)
            is_whole = remote.size in (0, _length(file)) and _matches_etag(
                remote.partial, remote.etag
            )
            if is_whole and not cache.is_saved_web_page(remote.partial):
                remote.partial.replace(remote.blob)
                return
            file.truncate(0)
    raise WrongAnswerError


def _download_rest(remote: RemoteFile, file: BinaryIO) -> None:
    """Download the rest of a file, reconnecting for as long as each connection brings more."""
    if not remote.size:  # A file of unknown size cannot be resumed.
        _request_from(remote, file, start=0)
    while (start := _length(file)) < remote.size:
        try:
            _request_from(remote, file, start)
            return
        except httpx2.TransportError:
            if _length(file) <= start:
                raise


def _request_from(remote: RemoteFile, file: BinaryIO, start: int) -> None:
    """Append the file from byte `start` on, or start again if the server ignores the range."""
    # The library's top level lacks these, so our requirement caps its version. If one has gone
    # all the same, only a download fails, and `hub_errors` says why.
    from huggingface_hub.utils import build_hf_headers, http_stream_backoff, tqdm  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    url = hub.hf_hub_url(remote.repo, remote.file, revision=remote.commit)
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response:
        hub.hf_raise_for_status(response)
        if (
            response.status_code != 206
        ):  # The body is the whole file, or a proxy's page in its place.
            length = response.headers.get("Content-Length")
            if remote.size and length and int(length) != remote.size:
                raise WrongAnswerError
            start = file.truncate(0)
        style = {"unit": "B", "unit_scale": True, "disable": None}
        with tqdm(desc=remote.file, total=remote.size, initial=start, **style) as bar:  # type: ignore[no-untyped-call]
            for chunk in response.iter_bytes():
                bar.update(file.write(chunk))
    file.flush()


def _length(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def _matches_etag(path: Path, etag: str) -> bool:
    """Check a file's hash. A large file's ETag is its SHA-256, and a small file's is its Git id."""
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", etag):
        return True
    git_header = b"blob %d\0" % path.stat().st_size
    digest = hashlib.sha256() if len(etag) == 64 else hashlib.sha1(git_header)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest() == etag
