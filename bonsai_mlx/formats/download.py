"""One file from the Hub into huggingface_hub's cache, resumably, and only if it is what it claims.

`hf_hub_download` starts again from nothing after an interruption, and keeps whatever it is sent.
So the blob is fetched and checked here, and that function then only links it.
"""

import fcntl
import hashlib
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get, repo_folder_name

from bonsai_mlx.errors import BonsaiError, ModelError
from bonsai_mlx.files import format_size

log = logging.getLogger(__name__)

PATIENCE = 5  # Seconds to wait for the Hub's first answer.
DEMO_HINT = "To try without a download, use --model demo."


class Remote(NamedTuple):
    repo: str
    file: str
    size: int
    etag: str

    @property
    def partial(self) -> Path:
        return _folder(self.repo) / "blobs" / f"{self.etag}.bonsai.incomplete"

    @property
    def missing(self) -> int:
        held = [path for path in (self.partial.with_name(self.etag), self.partial) if path.exists()]
        return max(0, self.size - held[0].stat().st_size) if held else self.size


def _folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))


def cached_files(repo: str) -> dict[str, Path]:
    """The sound files that the cache holds of a repo's main branch."""
    try:
        snapshot = _folder(repo) / "snapshots" / (_folder(repo) / "refs/main").read_text().strip()
    except (OSError, errors.HFValidationError):
        return {}
    files = (path for path in snapshot.rglob("*") if path.is_file() and not _is_web_page(path))
    return {path.relative_to(snapshot).as_posix(): path for path in files}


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
                problem = "the repo has no such file"
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                problem = "there is no such file here, and no such public repo on the Hub"
            case errors.HfHubHTTPError():
                problem = f"the Hub answered with status {error.response.status_code}"
            case OSError(strerror=str(reason)):
                problem = reason
            case _:
                problem = (
                    f"the Hub is unreachable, or the connection broke ({error!s:.120}). "
                    "Another try will resume"
                )
        raise ModelError(f"Cannot get {what}: {problem}. {DEMO_HINT}") from None


def describe(repo: str, file: str) -> Remote:
    with explained(f"{repo}/{file}"):
        found = hub.get_hf_file_metadata(hub.hf_hub_url(repo, file), timeout=PATIENCE)
    if (
        found.size is None
        or not found.commit_hash
        or not re.fullmatch(r"[\w.-]+", found.etag or "")
    ):
        raise ModelError(f"Cannot get {repo}/{file}: the answer is not the Hub's. {DEMO_HINT}")
    return Remote(repo, file, found.size, str(found.etag))


def fetch(remotes: list[Remote]) -> Path:
    """Download the files in order, and return the last one's path."""
    repo, needed = remotes[0].repo, sum(remote.missing for remote in remotes)
    with explained(repo):
        remotes[0].partial.parent.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(_folder(repo)).free):
            raise ModelError(
                f"{repo} needs {format_size(needed)}, but {constants.HF_HUB_CACHE} has "
                f"{format_size(free)} free. Set HF_HOME to use another disk. {DEMO_HINT}"
            )
    if needed:
        log.info("Downloading %s (%s) to %s", repo, format_size(needed), constants.HF_HUB_CACHE)
    for remote in remotes:
        with explained(f"{repo}/{remote.file}"):
            _fetch_blob(remote)
            path = Path(hub.hf_hub_download(repo, remote.file, etag_timeout=PATIENCE))
    return path


def _fetch_blob(remote: Remote) -> None:
    partial, blob = remote.partial, remote.partial.with_name(remote.etag)
    with partial.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Waits for another process that is fetching it.
        if blob.exists() and not _is_web_page(blob):
            partial.unlink(missing_ok=True)
            return
        try:
            http_get(
                hub.hf_hub_url(remote.repo, remote.file),
                file,
                resume_size=file.seek(0, 2),
                headers=hub.utils.build_hf_headers(),  # type: ignore[attr-defined]
                expected_size=remote.size,
                displayed_filename=remote.file,
            )
        finally:
            file.flush()
            spoiled = file.tell() > remote.size or _is_web_page(partial)
            if spoiled or (file.tell() == remote.size and not _matches(partial, remote.etag)):
                partial.unlink()
                raise ModelError(
                    f"Cannot get {remote.repo}/{remote.file}: what arrived is a web page or is "
                    f"damaged, and was not kept. Check your proxy, and try again. {DEMO_HINT}"
                )
        partial.replace(blob)


def _is_web_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(200).lstrip().lower().startswith((b"<!doctype html", b"<html"))


def _matches(path: Path, etag: str) -> bool:
    """A large file's ETag is its SHA-256."""
    with path.open("rb") as file:
        return len(etag) != 64 or hashlib.file_digest(file, "sha256").hexdigest() == etag
