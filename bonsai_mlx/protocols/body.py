"""A request's JSON, read field by field, so that a field that is never read is noticed."""

from typing import Any, TypeVar

from bonsai_mlx.base.checks import check_depth
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import parse_json

T = TypeVar("T")

MAX_BODY = 128_000_000  # Bytes. A client sends all of a conversation's images with each turn.

_TYPE_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    list: "an array",
    dict: "an object",
}


class Body:
    """A JSON object from which fields are taken. A null counts as an absent field.

    `where` names the object in errors. If `lenient`, `finish` lets unknown fields pass.
    """

    def __init__(self, values: object, where: str = "The body", *, lenient: bool = False) -> None:
        if not isinstance(values, dict):
            raise InputError(f"{where} must be a JSON object.")
        self._values = {key: value for key, value in values.items() if value is not None}
        self._where, self._lenient = where, lenient
        self._children: list[tuple[str, Body]] = []

    @classmethod
    def parse(cls, data: bytes, *, lenient: bool) -> "Body":
        values = parse_json(data, "The body")
        check_depth(values, "The body")
        return cls(values, lenient=lenient)

    def raw(self, key: str, default: Any = None) -> Any:
        """Take a value whose type the engine will check."""
        return self._values.pop(key, default)

    def peek(self, key: str) -> Any:
        """Look at a value without taking it."""
        return self._values.get(key)

    def has_object(self, key: str) -> bool:
        return isinstance(self._values.get(key), dict)

    def merge(self, key: str, **renamed: str) -> None:
        """Move the fields of the object at `key` up into this one, whose own fields win."""
        inner = Body(self.raw(key, {}), key)._values
        self._values = {renamed.get(k, k): value for k, value in inner.items()} | self._values

    def take(self, key: str, expected: type[T], default: T | None = None) -> T:
        """Take a value of the `expected` type. Without a default, the field is required."""
        value = self.raw(key, default)
        if expected is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not expected:
            raise InputError(f"{self._where} needs {key} as {_TYPE_NAMES[expected]}.")
        return value

    def child(self, key: str, *harmless: str) -> "Body":
        """Take a nested object, and ignore its `harmless` fields."""
        child = Body(self.raw(key, {}), key, lenient=self._lenient)
        child.ignore(*harmless)
        self._children.append((key, child))
        return child

    def options(self, *keys: str, **renamed: str) -> dict[str, Any]:
        """Take fields that are options of `generate`; `renamed` maps a field to its option."""
        names = {key: key for key in keys} | renamed
        return {name: self.raw(key) for key, name in names.items() if key in self._values}

    def ignore(self, *keys: str) -> None:
        """Take fields that have no bearing on the reply, and drop them."""
        self.options(*keys)

    def accept_only(self, key: str, *allowed: object) -> None:
        """Refuse a field that we do not implement, unless its value is among the `allowed`."""
        if key in self._values and self.raw(key) not in allowed:
            exception = f", except as {allowed[0]!r}" if allowed else ""
            raise InputError(f"{key} is not supported{exception}.")

    def accept_off(self, key: str, *values: object) -> None:
        """Refuse a feature that `values` do not turn off. A lenient body leaves it unread."""
        if not self._lenient or self._values.get(key) in values:
            self.accept_only(key, *values)

    def finish(self, *harmless: str) -> None:
        """Refuse any field that is left, except the `harmless` ones."""
        self.ignore(*harmless)
        if self._values and not self._lenient:
            raise InputError(
                f"{self._where} has the field {min(self._values)!r:.60}, which is not supported. "
                "A server that runs with --ignore-unknown-fields lets it pass."
            )

    def unread(self) -> list[str]:
        """The dotted names of the fields that have not been taken."""
        nested = [f"{key}.{name}" for key, child in self._children for name in child.unread()]
        return [*self._values, *nested]
