"""One file from the Hub into huggingface_hub's cache, resumably, and only if it is what it claims.

`hf_hub_download` starts again from nothing after an interruption, and keeps whatever it is sent.
So the blob is fetched and checked here, and that function then only links it.
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from bonsai_mlx.base.errors import BonsaiError, ModelError
from bonsai_mlx.base.files import format_size
from bonsai_mlx.hub import cache

log = logging.getLogger(__name__)

PATIENCE = 5  # Seconds to wait for the Hub's first answer.
DEMO_HINT = "To try without a download, use --model demo."


class NoSuchFileError(ModelError):
    """The repo is there, but the file is not."""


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
    def missing(self) -> int:
        held = [path for path in (self.blob, self.partial) if path.exists()]
        return max(0, self.size - held[0].stat().st_size) if held else self.size


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn each way in which the Hub can fail into a message of its own."""
    try:
        yield
    except BonsaiError:
        raise
    except Exception as error:
        match error:
            case errors.OfflineModeIsEnabled():
                problem = "it is not in the cache, and HF_HUB_OFFLINE is set"
            case errors.GatedRepoError():
                problem = "it is gated. Accept its terms on the Hub, then run `hf auth login`"
            case errors.RemoteEntryNotFoundError():
                raise NoSuchFileError(
                    f"Cannot get {what}: the repo has no such file. {DEMO_HINT}"
                ) from None
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                problem = "there is no such file here, and no such public repo on the Hub"
            case errors.HfHubHTTPError() if error.response.status_code == 401:
                problem = "the Hub rejected your token. Unset HF_TOKEN, or run `hf auth login`"
            case errors.HfHubHTTPError():
                problem = f"the Hub answered with status {error.response.status_code}"
            case OSError(strerror=str(reason)):
                problem = reason
            case json.JSONDecodeError():
                problem = "the answer is not the Hub's"
            case OSError() | httpx.HTTPError():
                problem = (
                    f"the Hub is unreachable, or the connection broke ({error!s:.120}). "
                    "Another try will resume"
                )
            case httpx.InvalidURL():
                problem = f"HF_ENDPOINT or a proxy's address is not valid ({error!s:.120})"
            case _:
                raise ModelError(
                    f"Cannot get {what}: {type(error).__name__} with huggingface_hub "
                    f"{hub.__version__}: {error!s:.200}"
                ) from error
        raise ModelError(f"Cannot get {what}: {problem}. {DEMO_HINT}") from None


def listing(repo: str) -> list[str]:
    with explained(repo):
        return [file.rfilename for file in hub.model_info(repo, timeout=PATIENCE).siblings or []]


def _describe(repo: str, file: str) -> Remote:
    with explained(f"{repo}/{file}"):
        found = hub.get_hf_file_metadata(hub.hf_hub_url(repo, file), timeout=PATIENCE)
    if not found.commit_hash or not re.fullmatch(r"\w[\w.-]*", found.etag or ""):
        raise ModelError(f"Cannot get {repo}/{file}: the answer is not the Hub's. {DEMO_HINT}")
    return Remote(repo, file, found.size or 0, str(found.etag), found.commit_hash)


def fetch(repo: str, *files: str) -> Path:
    """Download the files in order, and return the last one's path."""
    remotes = [_describe(repo, file) for file in files]
    needed = sum(remote.missing for remote in remotes)
    with explained(repo):
        remotes[0].blob.parent.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(cache.folder(repo)).free):
            raise ModelError(
                f"{repo} needs {format_size(needed)}, but {constants.HF_HUB_CACHE} has "
                f"{format_size(free)} free. Set HF_HOME to use another disk. {DEMO_HINT}"
            )
    if needed:
        log.info("Downloading %s (%s) to %s", repo, format_size(needed), constants.HF_HUB_CACHE)
    for remote in remotes:
        with explained(f"{repo}/{remote.file}"):
            ledger, was_there = cache.Ledger(repo), remote.link.exists()
            ledger.add_partial(remote.file, remote.partial)
            _fetch_blob(remote)
            path = Path(hub.hf_hub_download(repo, remote.file, etag_timeout=PATIENCE))
            if not was_there:
                ledger.add_link(path)
    return path


def _fetch_blob(remote: Remote) -> None:
    with remote.partial.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Waits for another process that is fetching it.
        if remote.blob.exists() and not cache.holds_a_page(remote.blob):
            remote.partial.unlink(missing_ok=True)
            return
        # What an earlier try left may be the bad part, so a resumed file gets a second chance.
        for _ in range(2 if file.seek(0, os.SEEK_END) else 1):
            if _complete(remote, file):
                remote.partial.replace(remote.blob)
                return
            file.truncate(0)
    raise ModelError(
        f"Cannot get {remote.repo}/{remote.file}: what arrived is a web page or is damaged, "
        f"and was not kept. Check your proxy, and try again. {DEMO_HINT}"
    )


def _complete(remote: Remote, file: BinaryIO) -> bool:
    """Append the rest, and tell whether the whole is sound. Raise if it is only cut short."""
    if not remote.size:
        file.truncate(0)
    try:
        http_get(
            hub.hf_hub_url(remote.repo, remote.file),
            file,
            resume_size=file.seek(0, os.SEEK_END),
            headers=hub.utils.build_hf_headers(),  # type: ignore[attr-defined]
            expected_size=remote.size or None,
            displayed_filename=remote.file,
        )
    except Exception:
        file.flush()
        if cache.holds_a_page(remote.partial) or file.tell() > remote.size > 0:
            return False
        raise
    file.flush()
    return not cache.holds_a_page(remote.partial) and _matches(remote.partial, remote.etag)


def _matches(path: Path, etag: str) -> bool:
    """A large file's ETag is its SHA-256, and a small one's its id in Git."""
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", etag):
        return True
    git_header = b"blob %d\0" % path.stat().st_size
    digest = hashlib.sha256() if len(etag) == 64 else hashlib.sha1(git_header)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest() == etag
