"""The rows of a job's input: JSON Lines, a JSON array, or a table as spreadsheets save it."""

import csv
import io
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bonsai_mlx.base.checks import check_depth
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import parse_json, read_text

log = logging.getLogger(__name__)

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_ONE_COLUMN = "\x1f"  # A separator that text does not hold, so that its commas stay text.
_SEPARATORS = (_ONE_COLUMN, ",", ";", "\t", "|")
_HEADER_WITHIN = 20  # Rows, since a title may come first.
_LINE_END = re.compile("[\r\n]")
_VALUE_START = re.compile(r"[^\s,]")


@dataclass(frozen=True)
class Row:
    """A row of the input, with its values by column name."""

    number: int  # The line in JSON Lines, and otherwise the position among the rows.
    line: int  # Where the row starts in the file.
    values: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # Why the row could not be read.
    json_text: str | None = None  # None for a table's row, whose values are all text.


def read_rows(source: Path, check_header: Callable[[list[str]], None]) -> list[Row]:
    """Read every row. `check_header` raises InputError for cells that cannot be the header."""
    suffix = source.suffix.lower()
    if suffix in _WORKBOOK_SUFFIXES:
        raise InputError(f"{source} is a workbook. Save it as CSV UTF-8.")
    text = read_text(source)
    like_json = suffix not in _TABLE_SUFFIXES and re.match(r"\s*[\[{]", text)
    if not re.search(r'[^\s",;|]', text):  # Not even a header.
        rows = []
    elif suffix in _JSON_SUFFIXES or like_json:
        rows = list(_json_rows(text, source))
    else:
        rows = list(_table_rows(text, source, check_header))
    if not rows:
        raise InputError(f"{source} has no rows to answer.")
    return rows


def _json_rows(text: str, source: Path) -> Iterator[Row]:
    lines = [(n, line) for n, line in enumerate(_LINE_END.split(text), 1) if line.strip()]
    first = lines[0][1].strip()
    # JSON Lines may start with a bad row that is a whole array.
    if first.startswith("[") and not (lines[1:] and is_json(first)):
        parse_json(text, source)
        yield from _multiline_rows(text, text.index("[") + 1, text.rindex("]"), source)
    elif first == "{":  # Indented objects, one after another, as jq prints them.
        yield from _multiline_rows(text, 0, len(text), source)
    else:
        yield from (_json_row(n, n, line) for n, line in lines)


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _multiline_rows(text: str, position: int, end: int, source: Path) -> Iterator[Row]:
    """The JSON values between two positions, each of which may take several lines."""
    decoder, number, line, counted_to = json.JSONDecoder(), 0, 1, 0
    while start := _VALUE_START.search(text, position, end):
        try:
            _, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as cause:
            raise InputError(f"{source} is not valid JSON: {cause}.") from None
        number += 1
        line += text.count("\n", counted_to, start.start())
        counted_to = start.start()
        yield _json_row(number, line, text[counted_to:position])


def _json_row(number: int, line: int, text: str) -> Row:
    try:
        values = parse_json(text.encode(), "The row")
        if not isinstance(values, dict):
            raise InputError("The row is not a JSON object.")
        for name, value in values.items():
            check_depth(value, f"{name!r:.40}")
    except InputError as error:
        return Row(number, line, error=str(error), json_text=text)
    return Row(number, line, values, json_text=text)


def _table_rows(
    text: str, source: Path, check_header: Callable[[list[str]], None]
) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    separator, header_line, header = _find_header(text, source, check_header)
    names = [cell.strip() or f"column {n}" for n, cell in enumerate(header, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{source} has two columns named {repeated[0]!r}. Rename one of them.")
    unnamed = {name for name, cell in zip(names, header, strict=True) if not cell.strip()}
    # Spaces at the start of a cell are its own, unless the header has one after each separator.
    header_text = _LINE_END.split(text, header_line)[header_line - 1]
    spaced = header_text.count(separator) == header_text.count(f"{separator} ") > 0
    if header_line > 1:
        log.info("The header of %s is in line %d, so the rows start below it.", source, header_line)
    found = _cells(text, source, delimiter=separator, skipinitialspace=spaced, strict=True)
    for number, (line, cells) in enumerate((row for row in found if row[0] > header_line), 1):
        pairs = zip(names, itertools.chain(cells, itertools.repeat("")), strict=False)
        values = {name: cell for name, cell in pairs if cell or name not in unnamed}
        error = None
        if any(cell.strip() for cell in cells[len(names) :]):
            error = (
                f"The row has {len(cells)} cells, but the header has {len(names)}. "
                f"Put a cell that holds {separator!r} in double quotes."
            )
        yield Row(number, line, values, error)


def _find_header(
    text: str, source: Path, check_header: Callable[[list[str]], None]
) -> tuple[str, int, list[str]]:
    """The separator, line and cells of the first row that names the columns that the job needs."""
    candidates = []
    for separator in _SEPARATORS:
        rows, widest = _cells(text, source, delimiter=separator, skipinitialspace=True), 0
        for line, cells in itertools.islice(rows, _HEADER_WITHIN):
            # A header is wider than the title above it. A row of data that says "prompt" is not.
            if (width := sum(bool(cell.strip()) for cell in cells)) > widest:
                candidates.append((separator, line, cells))
                widest = width
    candidates.sort(key=lambda candidate: (candidate[1], -len(candidate[2])))
    faults = []
    for separator, line, cells in candidates:
        try:
            check_header([cell.strip() for cell in cells])
        except InputError as fault:
            faults.append(fault)
        else:
            return separator, line, cells
    raise faults[0]


def _cells(text: str, source: Path, **csv_options: Any) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line where it starts."""
    reader, line = csv.reader(io.StringIO(text, newline=""), **csv_options), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"Line {line:,} of {source} has a cell that starts with a quote and does not end with "
            "one. Put the whole cell in double quotes, and double each quote inside it."
        ) from None
