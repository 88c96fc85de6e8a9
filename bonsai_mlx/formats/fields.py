"""Typed access to metadata that came from a file and so may hold anything."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.base.files import read_json

T = TypeVar("T")

_TYPE_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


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

    def find(self, key: str, value_type: type[T]) -> T | None:
        """Return a value of this type, or None if the key is absent."""
        value: Any = self.values.get(key)
        if value_type is float and type(value) is int and abs(value) < 2**64:
            value = float(value)
        if value is not None and type(value) is not value_type:
            expected = _TYPE_NAMES.get(value_type, f"a {value_type.__name__}")
            raise ModelError(f"{self.source}: {key} must be {expected}, not {reprlib.repr(value)}.")
        return value

    def get(self, key: str, value_type: type[T], default: T | None = None) -> T:
        """Return a value of this type. The key must be there unless it has a default."""
        if (value := self.find(key, value_type)) is not None:
            return value
        if default is not None:
            return default
        raise ModelError(f"{self.source} lacks {key}.")

    def items(self, key: str, value_type: type[T], default: list[T] | None = None) -> list[T]:
        """Return a list whose items all have this type."""
        values = self.get(key, list, default)
        if not set(map(type, values)) <= {value_type}:
            raise ModelError(f"{self.source}: {key} must be a list of {value_type.__name__}.")
        return values

    def token_ids(self, key: str, count: int) -> list[int]:
        """Return the ids below `count` under a key that holds one id, or a list of them."""
        value = self.values.get(key)
        listed = value if isinstance(value, list) else [value]
        return [index for index in listed if type(index) is int and 0 <= index < count]

    def section(self, key: str) -> "Fields":
        """Return a nested object, which is empty if the key is absent."""
        return Fields(self.get(key, dict, {}), self.source)

    def require(self, fixed: Mapping[str, object]) -> None:
        """Refuse any of these keys that is present with another value than the one given."""
        for key, supported in fixed.items():
            if self.values.get(key) not in (None, supported):
                raise ModelError(
                    f"{self.source} sets {key} to {self.values[key]!r}, which is not supported."
                )
