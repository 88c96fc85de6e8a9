"""Reading files as people save them, and writing files whole or not at all."""

import errno
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from webencodings import IncrementalDecoder

from bonsai_mlx.base.errors import BonsaiError, InputError


def format_size(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} bytes"


class TextDecoder:
    """Decodes a file or a pipe in pieces: UTF-8, or UTF-16 with a byte order mark."""

    def __init__(self, source: object, error: type[BonsaiError] = InputError) -> None:
        self._source, self._error = source, error
        self._decoder = IncrementalDecoder("utf-8", "strict")

    def decode(self, data: bytes, *, final: bool) -> str:
        """Return the text so far. Without `final`, an unfinished character waits for more data."""
        try:
            return self._decoder.decode(data, final)
        except UnicodeDecodeError as cause:
            # Start afresh, or the bytes that the decoder was holding would fail again.
            self._decoder = IncrementalDecoder(self._decoder.encoding or "utf-8", "strict")
            raise self._error(
                f"{self._source} is not UTF-8 text: byte {cause.start:,} is invalid. "
                "Save it as UTF-8."
            ) from None


def decode_text(data: bytes, source: object, error: type[BonsaiError] = InputError) -> str:
    """Decode a whole text, and turn CRLF into LF. `source` names the text in an error."""
    return TextDecoder(source, error).decode(data, final=True).replace("\r\n", "\n")


def read_text(path: Path, error: type[BonsaiError] = InputError) -> str:
    try:
        return decode_text(path.read_bytes(), path, error)
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.") from None


def parse_json(text: str | bytes, source: object, error: type[BonsaiError] = InputError) -> Any:
    try:
        return json.loads(text)
    except ValueError as cause:
        raise error(f"{source} is not valid JSON: {cause}.") from None
    except RecursionError:
        raise error(f"{source} is nested too deeply.") from None


def read_json(path: Path, error: type[BonsaiError] = InputError) -> Any:
    return parse_json(read_text(path, error), path, error)


def has_content(path: Path) -> bool:
    """Whether the path leads to an ordinary file that is not empty."""
    return os.path.isfile(path) and os.path.getsize(path) > 0


@contextmanager
def atomic_write(path: Path, *, wait: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` only if the block completes.

    A link stays a link, and an existing file keeps its permissions. If another process is writing
    the same path, wait for it, or without `wait` raise an error.
    """
    target = Path(os.path.realpath(path))
    checksum = zlib.crc32(os.fsencode(target.name))  # Tells apart names that are cut short below.
    partial = target.with_name(f".{target.name[:50]}-{checksum:08x}.partial")
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: it is not an ordinary file.")
        old = target.stat() if target.exists() else None
        with _claim(partial, 0o600 if old else 0o666, wait) as file:
            try:
                yield file
                file.flush()
                if old:
                    _copy_permissions(old, file)
                os.fsync(file.fileno())
                if not _is_at(file, partial):  # On a disk without locks, a later writer took over.
                    raise BlockingIOError
                partial.replace(target)
            finally:
                if _is_at(file, partial):
                    partial.unlink()
    except BlockingIOError:
        raise BonsaiError(f"Cannot write {path}: another process is writing it.") from None
    except OSError as cause:
        raise BonsaiError(f"Cannot write {path}: {cause.strerror}.") from None


def _claim(partial: Path, mode: int, wait: bool) -> BinaryIO:
    """Create and lock the temporary file, first deleting any that a killed writer left.

    A lock dies with its process, so an existing file that we can lock is stale.
    """
    while True:
        fresh = not os.path.lexists(partial)
        flags = os.O_CREAT | (os.O_EXCL if fresh else os.O_NOFOLLOW)
        with suppress(FileExistsError), ExitStack() as opened:
            file = opened.enter_context(open(os.open(partial, os.O_RDWR | flags, mode), "wb"))
            lock(file, wait=wait)
            if _is_at(file, partial):  # Whoever had the lock may have renamed or removed it.
                if fresh:
                    opened.pop_all()
                    return file
                partial.unlink()


def lock(file: BinaryIO, *, wait: bool) -> None:
    """Lock a file until it is closed. Without `wait`, raise BlockingIOError if it is locked."""
    from filelock import lock_descriptor  # Slow to import, and most commands write nothing.

    try:
        if not lock_descriptor(file.fileno(), blocking=wait):
            raise BlockingIOError
    except OSError as cause:  # Some network disks have no locks.
        if cause.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise


def _is_at(file: BinaryIO, path: Path) -> bool:
    """Whether `path` still names this open file."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.lstat())
    except FileNotFoundError:
        return False


def _copy_permissions(old: os.stat_result, file: BinaryIO) -> None:
    with suppress(OSError):  # Only root may give a file away.
        os.fchown(file.fileno(), old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
    with suppress(PermissionError):  # FAT has no modes.
        os.fchmod(file.fileno(), old.st_mode & 0o777)
