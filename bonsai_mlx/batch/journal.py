"""A job's output: a record for each request, with its answer or error, in a JSON Lines file."""

import codecs
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from bonsai_mlx.base.errors import BonsaiError, InputError
from bonsai_mlx.base.files import atomic_write, lock, parse_json
from bonsai_mlx.batch.answers import Outcome
from bonsai_mlx.batch.requests import BatchRequest, strict_json
from bonsai_mlx.protocols.request import Json, new_id

_RECORD_START = b'{"id": '


class Usage(NamedTuple):
    """The tokens that an answer took."""

    prompt_tokens: int
    generated_tokens: int
    truncated: bool  # Whether a token limit cut the reply.


def new_record(request: BatchRequest, outcome: Outcome, settings: Json) -> Json:
    """The line of output for a request, with the settings that answered it."""
    record: Json = {"id": request.id, "input_hash": request.input_hash}
    if request.is_openai:
        ids = {"id": new_id("batch_req_"), "custom_id": request.id}
        record |= ids | {"response": None, "error": None}
    if isinstance(outcome, InputError):
        error = {"code": "invalid_request", "message": str(outcome), "line": request.row.line}
        outcome = {"error": error}
    return labelled(record | outcome, request) | {"settings": settings}


def labelled(record: Json, request: BatchRequest) -> Json:
    """The record with this request's id and other columns, which may change without its answer."""
    record = record | {_id_key(record): request.id, "input": request.carried}
    if not request.carried:
        del record["input"]
    return record


def id_of(record: Json) -> Any:
    return record.get(_id_key(record))


def _id_key(record: Json) -> str:
    return "custom_id" if "custom_id" in record else "id"


def usage_of(record: Json) -> Usage:
    """Read a record's usage, in our shape or in that of any API."""
    match record.get("response") or record:
        case {"prompt_tokens": int(prompt), "generated_tokens": int(generated)}:
            return Usage(prompt, generated, record.get("finish_reason") == "length")
        case {"body": {"usage": dict(usage), "choices": list(choices)}}:
            cut = any(choice["finish_reason"] == "length" for choice in choices)
            return Usage(usage["prompt_tokens"], usage["completion_tokens"], cut)
        case {"body": {"usage": dict(usage), "status": status}}:
            return Usage(usage["input_tokens"], usage["output_tokens"], status == "incomplete")
        case {"body": {"usage": dict(usage), "stop_reason": reason}}:
            prompt = usage["input_tokens"] + usage["cache_read_input_tokens"]
            cut = reason in ("max_tokens", "model_context_window_exceeded")
            return Usage(prompt, usage["output_tokens"], cut)
    return Usage(0, 0, truncated=False)


class Journal:
    """The output file, which a kill at any moment leaves readable, with no whole record lost.

    The file is locked while it is open. A new file that gets no record is removed again.
    """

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
