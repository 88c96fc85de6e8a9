"""The text of --template: a prompt with {column} where each row's value goes."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from bonsai_mlx.base.errors import InputError

# Not str.format, which would look up attributes and items, and could not name a column "a.b".
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


class Template:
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

    def fill(self, row: Mapping[str, Any]) -> str:
        self.check_columns(row)
        texts = {name: _text(row[name]) for name in self._columns}
        if not any(text.strip() for text in texts.values()):
            raise InputError(f"The row has nothing for --template in {' or '.join(texts)}.")
        return _FIELD.sub(
            lambda field: field[0][0] if field[1] is None else texts[field[1]], self._text
        )


def _text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
