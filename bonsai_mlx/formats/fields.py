"""Typed access to metadata that came from a file and so may hold anything."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.base.files import read_json

T = TypeVar("T")

_KINDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


class Fields:
    """A GGUF header's keys or a JSON object. A null value counts as absent."""

    def __init__(self, values: object, source: Path) -> None:
        if not isinstance(values, dict):
            raise ModelError(f"{source} holds {reprlib.repr(values)} where an object belongs.")
        self.values: Mapping[str, Any] = values
        self.source = source

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Fields":
        return cls({} if optional and not path.exists() else read_json(path, ModelError), path)

    def find(self, key: str, kind: type[T]) -> T | None:
        value: Any = self.values.get(key)
        if kind is float and type(value) is int and abs(value) < 2**64:
            value = float(value)
        if value is not None and type(value) is not kind:
            expected = _KINDS.get(kind, f"a {kind.__name__}")
            raise ModelError(f"{self.source}: {key} must be {expected}, not {reprlib.repr(value)}.")
        return value

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return a value, which must be there unless it has a default."""
        for value in (self.find(key, kind), default):
            if value is not None:
                return value
        raise ModelError(f"{self.source} lacks {key}.")

    def items(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values = self.get(key, list, default)
        if not set(map(type, values)) <= {kind}:
            raise ModelError(f"{self.source}: {key} must be a list of {kind.__name__}.")
        return values

    def section(self, key: str) -> "Fields":
        return Fields(self.get(key, dict, {}), self.source)

    def require(self, fixed: Mapping[str, object]) -> None:
        """Refuse any value of these keys but the one given. They may be absent."""
        for key, supported in fixed.items():
            if self.values.get(key) not in (None, supported):
                raise ModelError(
                    f"{self.source} sets {key} to {self.values[key]!r}, which is not supported."
                )
