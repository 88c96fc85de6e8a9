"""Turns the rows of a job's input into requests, by their columns or through --template."""

import hashlib
import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bonsai_mlx.base.checks import SURROGATE, check_path
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.batch.columns import NAMES, OPTIONS, PROMPTS, cell_value, header_name, near_miss
from bonsai_mlx.batch.tables import Row, read_rows
from bonsai_mlx.protocols.request import Json
from bonsai_mlx.text.image_parts import image_file

_OPENAI_FIELDS = ("custom_id", "method", "url", "body")
_URLS = ("data:", "http://", "https://")
# Not str.format, which would look up attributes and items, and could not name a column "a.b".
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


@dataclass(frozen=True)
class BatchRequest:
    """What a row asks of the model, or the `error` that makes the row unusable."""

    row: Row
    own_id: Any  # None if the row has no id.
    fields: Json  # The prompt and its options, or OpenAI's url and body.
    carried: Json  # The other columns, which the record has under "input".
    error: str | None = None
    is_openai: bool = False
    line_hash: str | None = None  # Of the row's JSON text: the input_hash of earlier releases.
    images: tuple[
        object, ...
    ] = ()  # Where they are. Among the fields, their hashes stand for them.

    @property
    def id(self) -> Any:
        return self.row.number if self.own_id is None else self.own_id

    @property
    def options(self) -> Json:
        """The options that the row sets for itself, under our names or under its API's."""
        body = self.fields.get("body") if self.is_openai else self.fields
        if not isinstance(body, dict):
            return {}
        nested = body.get("options")  # Ollama's clients put sampling there.
        return _filled(nested if isinstance(nested, dict) else {}) | _filled(body)

    @property
    def input_hash(self) -> str:
        """A hash of what the row asks, which is the same in any file format and column order."""
        # pandas writes 2 as 2.0 in a column that has empty cells.
        fields = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in sorted(self.fields.items())
        }
        return _hash(json.dumps([fields, self.error] if self.error else fields))

    def portable(self) -> "BatchRequest":
        """The request with its images' bytes, for a machine that may not have the files."""
        try:
            return replace(self, images=tuple(image_file(image).data for image in self.images))
        except InputError as error:
            return replace(self, error=str(error))


class PromptTemplate:
    """The text of --template: a prompt with {column} where each row's value goes."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._columns = [field[1] for field in _FIELD.finditer(text) if field[1] is not None]
        if not self._columns:
            raise InputError("--template needs a column's name in braces, such as {text}.")

    def check_columns(self, columns: Collection[str]) -> None:
        if missing := [name for name in self._columns if name not in columns]:
            raise InputError(
                f"--template names the column {missing[0]!r:.40}, which is not among "
                f"{list(columns)!s:.300}. For a brace that is only text, write {{{{ or }}}}."
            )

    def fill(self, row: Json) -> str:
        self.check_columns(row)
        texts = {name: _cell_text(row[name]) for name in self._columns}
        if not any(text.strip() for text in texts.values()):
            raise InputError(f"The row has nothing for --template in {' or '.join(texts)}.")
        values = {"{" + name + "}": text for name, text in texts.items()} | {"{{": "{", "}}": "}"}
        return _FIELD.sub(lambda field: values[field[0]], self._text)


def _cell_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_requests(source: Path, template_text: str | None) -> list[BatchRequest]:
    if template_text is None:
        rows = read_rows(source, _check_for_prompt)
        return [_with_images(_request(row), source.parent) for row in rows]
    template = PromptTemplate(template_text)
    rows = read_rows(source, template.check_columns)
    columns = dict.fromkeys(name for row in rows for name in row.values)
    if columns:
        template.check_columns(columns)
    return [_templated(row, template) for row in rows]


def strict_json(value: Any) -> Any:
    """The value without what Python's json allows and others refuse: NaN, infinity, surrogates."""
    if isinstance(value, dict):
        return {strict_json(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else strict_json(item) for item in value]
    if isinstance(value, str):
        return SURROGATE.sub("\ufffd", value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _check_for_prompt(headings: list[str]) -> None:
    if not any(header_name(heading) in PROMPTS for heading in headings):
        raise InputError(
            f"The table has no column named prompt or messages, only {headings!s:.300}. Rename "
            'one, or build the prompt from them, as in --template "Summarize: {column}".'
        )


def _templated(row: Row, template: PromptTemplate) -> BatchRequest:
    carried = strict_json(row.values)
    in_table = row.json_text is None
    key = next((name for name in carried if in_table and header_name(name) == "id"), "id")
    own_id = cell_value("id", carried.get(key, "")) if in_table else carried.get(key)
    request = BatchRequest(row, own_id, {}, _without(carried, key), row.error)
    try:
        return request if row.error else replace(request, fields={"prompt": template.fill(carried)})
    except InputError as error:
        return replace(request, error=str(error))


def _request(row: Row) -> BatchRequest:
    values = _typed(row.values) if row.json_text is None else row.values
    line_hash = _hash(row.json_text.strip()) if row.json_text else None
    is_openai = "custom_id" in values and (
        isinstance(values.get("body"), dict) or values.keys().isdisjoint(PROMPTS)
    )
    ours = (*PROMPTS, *OPTIONS)
    id_key, taken = ("custom_id", ("url", "body")) if is_openai else ("id", ours)
    filled = _filled(values)
    fields = {name: filled[name] for name in taken if name in filled}
    carried = _without(values, *ours, *(_OPENAI_FIELDS if is_openai else ("id",)))
    error = row.error or (_misplaced(filled) if is_openai else _misspelt(filled))
    own_id = strict_json(filled.get(id_key))
    return BatchRequest(row, own_id, fields, strict_json(carried), error, is_openai, line_hash)


def _with_images(request: BatchRequest, folder: Path) -> BatchRequest:
    """Find a row's images, from the input's folder, and hash them so that a rerun sees a change."""
    if request.error or "images" not in request.fields:
        return request
    given = request.fields["images"]
    try:
        images = tuple(
            name if str(name).startswith(_URLS) else folder / check_path("An image", name)
            for name in (given if isinstance(given, list) else [given])
        )
        hashes = [image_file(image).digest.hex() for image in images]
    except InputError as error:
        return replace(request, error=str(error))
    return replace(request, fields=request.fields | {"images": hashes}, images=images)


def _typed(cells: dict[str, str]) -> Json:
    """A table's row as the JSON object that it stands for."""
    values: Json = {}
    for heading, cell in cells.items():
        name = header_name(heading)
        if name in values:
            raise InputError(f"The table has two columns that mean {name}. Rename {heading!r}.")
        values[name] = cell_value(name, cell) if name in NAMES else cell
    return values


def _misspelt(filled: Json) -> str | None:
    """The error for a row with a misspelt option, or without exactly one prompt."""
    prompts = [name for name in PROMPTS if name in filled]
    for name, value in filled.items():
        meant = near_miss(name, value)
        if meant not in (None, name) and value != "" and not (prompts and meant in PROMPTS):
            return (
                f"There is no option {name!r:.40}. Did you mean {meant!r}? "
                "If the column is your own data, rename it or use --template."
            )
    if len(prompts) != 1:
        return "A row needs either a prompt or messages, or the job needs --template."
    return None


def _misplaced(filled: Json) -> str | None:
    """The error for a row in OpenAI's format that has an option outside its body."""
    for name, value in filled.items():
        if near_miss(name, value) in OPTIONS:
            return f"In OpenAI's format an option goes inside body, but {name!r:.40} is beside it."
    return None


def _filled(values: Json) -> Json:
    """Drop the empty cells, which pandas writes as null or NaN."""
    return {
        name: value
        for name, value in values.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def _without(values: Json, *names: str) -> Json:
    return {name: value for name, value in values.items() if name not in names}


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
