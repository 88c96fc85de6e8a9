"""A request's JSON, read field by field, so that a field that nobody reads is noticed."""

from typing import Any, TypeVar

from bonsai_mlx.base.checks import check_depth
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import parse_json

T = TypeVar("T")

MAX_BODY = 32_000_000  # Bytes, as at Anthropic. An agent resends all its screenshots.

_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    list: "an array",
    dict: "an object",
}


class Body:
    def __init__(self, values: object, where: str = "The body", *, lenient: bool = False) -> None:
        """If `lenient`, a field that we do not know is left unread rather than refused."""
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

    def has(self, key: str, kind: type) -> bool:
        return isinstance(self._values.get(key), kind)

    def lift(self, key: str, **renamed: str) -> None:
        """Take an object's fields for our own, where we lack them."""
        inner = Body(self.raw(key, {}), key)._values
        self._values = {renamed.get(k, k): value for k, value in inner.items()} | self._values

    def take(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Take a value, which must be there unless it has a default."""
        value = self.raw(key, default)
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not kind:
            raise InputError(f"{self._where} needs {key} as {_NAMES[kind]}.")
        return value

    def child(self, key: str, *harmless: str) -> "Body":
        """Take an object. Its `harmless` fields have no bearing on the reply."""
        child = Body(self.raw(key, {}), key, lenient=self._lenient)
        child.options(*harmless)
        self._children.append((key, child))
        return child

    def options(self, *keys: str, **renamed: str) -> dict[str, Any]:
        """Take fields that are options of `generate`; `renamed` maps a field to its option."""
        names = {key: key for key in keys} | renamed
        return {name: self.raw(key) for key, name in names.items() if key in self._values}

    def only(self, key: str, *allowed: object) -> None:
        """Accept a field that we do not implement, as long as it asks for nothing."""
        if key in self._values and self.raw(key) not in allowed:
            exception = f", except as {allowed[0]!r}" if allowed else ""
            raise InputError(f"{key} is not supported{exception}.")

    def off(self, key: str, *values: object) -> None:
        """As `only`, for what a lenient server may go without."""
        if not self._lenient or self._values.get(key) in values:
            self.only(key, *values)

    def finish(self, *harmless: str) -> None:
        """Refuse what is left, but for the `harmless` fields."""
        self.options(*harmless)
        if self._values and not self._lenient:
            raise InputError(
                f"{self._where} has the field {min(self._values)!r:.60}, which is not supported. "
                "A server that runs with --ignore-unknown-fields lets it pass."
            )

    def unread(self) -> list[str]:
        """The dotted names of the fields that nobody has taken."""
        nested = [f"{key}.{name}" for key, child in self._children for name in child.unread()]
        return [*self._values, *nested]
