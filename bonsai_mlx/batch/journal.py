"""A file of records that a kill at any moment leaves readable, with no whole record lost."""

import codecs
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Self

from bonsai_mlx.base.errors import BonsaiError, InputError
from bonsai_mlx.base.files import atomic_write, lock, parse_json
from bonsai_mlx.batch.requests import strict_json
from bonsai_mlx.protocols.request import Json

_RECORD_START = b'{"id": '


class Journal:
    """A job's output file, locked while it is open. A new file that gets no record is removed."""

    def __init__(self, path: Path, mode: int = 0o666) -> None:
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise InputError(f"The output must be an ordinary file, not {path}.")
        self.path, self._mode, self._created = path, mode, not path.exists()
        with self._naming_errors():
            self._file = self._open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._naming_errors(), self._file:
            os.fsync(self._file.fileno())
            if self._created and not os.fstat(self._file.fileno()).st_size:
                self.path.unlink(missing_ok=True)

    def read(self) -> list[Json]:
        """Return the complete records. A file that holds anything else is refused."""
        lines = self._contents().removeprefix(codecs.BOM_UTF8).rstrip(b"\0").split(b"\n")
        records = []
        for number, line in enumerate(lines, 1):
            try:
                record = parse_json(line, self.path)
            except InputError:
                # A kill leaves the start of a record, and a power cut may leave zeros.
                starts_a_record = _RECORD_START.startswith(line[: len(_RECORD_START)])
                if not line.strip() or (number == len(lines) and starts_a_record):
                    continue
                record = None
            if not isinstance(record, dict) or not isinstance(record.get("input_hash"), str):
                raise InputError(
                    f"{self.path} is not an earlier run's output: line {number:,} is no record. "
                    "Repair that line, or choose another output file."
                )
            records.append(strict_json(record))
        return records

    def append(self, record: Json) -> None:
        data, end = _line(record), self._file.seek(0, os.SEEK_END)
        with self._naming_errors():
            try:
                while data:
                    data = data[self._file.write(data) :]
            except BaseException:
                self._file.truncate(end)
                raise

    def rewrite(self, records: Iterable[Json]) -> None:
        """Replace the file's contents with these records, in one atomic step."""
        data = b"".join(map(_line, records))
        if data != self._contents():
            with atomic_write(self.path) as file:
                file.write(data)
            with self._naming_errors():
                replaced, self._file = self._file, self._open()
                replaced.close()

    def _contents(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    def _open(self) -> BinaryIO:
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, self._mode)
        file = os.fdopen(descriptor, "a+b", buffering=0)
        try:
            lock(file, wait=False)
            if not os.path.samestat(os.fstat(descriptor), self.path.stat()):
                raise BlockingIOError  # The job that had the lock has just rewritten the file.
        except BaseException:
            file.close()
            raise
        return file

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise BonsaiError(f"Another job is writing {self.path}.") from None
        except OSError as error:
            raise BonsaiError(f"Cannot write {self.path}: {error.strerror}.") from None


def _line(record: Json) -> bytes:
    return f"{json.dumps(strict_json(record))}\n".encode()
