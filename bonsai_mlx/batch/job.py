"""A job's files. The output is its own journal: a whole line is a request that is done."""

import codecs
import json
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from bonsai_mlx.base.errors import BonsaiError, InputError
from bonsai_mlx.base.files import decode_text, lock
from bonsai_mlx.batch.provenance import differences
from bonsai_mlx.batch.records import Line

log = logging.getLogger(__name__)


@dataclass
class Tally:
    requests: int
    resumed: int = 0  # Those that an earlier run had done.
    errors: int = 0


def run_job(
    source: Path,
    out: Path,
    settings: dict[str, Any],
    answer: Callable[[list[Line]], Iterable[str]],
    progress: Callable[[int, int], None],
) -> Tally:
    lines = _read_lines(source)
    if str(out) == "-" or (out.exists() and (out.samefile(source) or not out.is_file())):
        raise InputError(f"The output must be an ordinary file other than the input, not {out}.")
    existed, tally = out.exists(), Tally(len(lines))
    try:
        with out.open("a+b", buffering=0) as file:
            _compare(out, _resume(file, out, lines, tally), settings)
            left = lines[tally.resumed :]
            for done, text in enumerate(answer(left) if left else (), tally.resumed + 1):
                record = json.loads(text) | {"settings": settings}
                _append(file, f"{json.dumps(record)}\n".encode())
                _count(record, tally)
                progress(done, len(lines))
            os.fsync(file.fileno())
    except BaseException as error:
        if not existed and out.exists() and not out.stat().st_size:
            out.unlink()
        if isinstance(error, OSError):
            raise BonsaiError(f"Cannot write {out}: {error.strerror}.") from None
        raise
    return tally


def _read_lines(source: Path) -> list[Line]:
    """Lines stay bytes, so that one with a bad encoding spoils only itself."""
    data = source.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = decode_text(data, source).encode()
    lines = data.removeprefix(codecs.BOM_UTF8).splitlines()
    return [Line(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def _resume(file: BinaryIO, out: Path, lines: list[Line], tally: Tally) -> list[dict[str, Any]]:
    """Return the records that are there already."""
    try:
        lock(file, wait=False)
    except BlockingIOError:
        raise BonsaiError(f"Another job is writing {out}.") from None
    file.seek(0)
    *records, torn = file.read().split(b"\n")
    done = [_parsed(record) or {} for record in records]
    last = _parsed(torn)
    # A kill leaves the start of a record. Any other ending is someone else's text.
    cut_short = b'{"id": '.startswith(torn[:7]) and (last is None or "input_hash" in last)
    answered = [record.get("input_hash") for record in done]
    if not cut_short or answered != [line.digest for line in lines[: len(done)]]:
        raise InputError(f"{out} is not an earlier run of this input. Choose another output file.")
    tally.resumed = len(done)
    for record in done:
        _count(record, tally)
    file.truncate(file.tell() - len(torn))
    return done


def _compare(out: Path, done: list[dict[str, Any]], settings: dict[str, Any]) -> None:
    # Release 0.1.0 recorded none.
    earlier = (then for record in done if isinstance(then := record.get("settings"), dict))
    if changes := differences(earlier, settings):
        log.warning(
            "%s keeps answers from other settings: %s. Delete it to answer every line anew.",
            out,
            "; ".join(changes),
        )


def _count(record: dict[str, Any], tally: Tally) -> None:
    match record:
        case {"error": {"line": line, "message": message}}:
            if not tally.errors:
                log.warning("The first error is in line %s: %s", line, message)
            tally.errors += 1


def _parsed(record: bytes) -> dict[str, Any] | None:
    try:
        return Line(0, record).request()
    except InputError:
        return None


def _append(file: BinaryIO, data: bytes) -> None:
    end = file.seek(0, os.SEEK_END)
    try:
        while data:
            data = data[file.write(data) :]
    except BaseException:
        file.truncate(end)
        raise
