"""The part of a streamed reply that cannot be passed on yet."""

from collections.abc import Sequence


class HeldText:
    """A buffer that grows by single characters at constant cost.

    Only its `tail` is looked at, so whatever is further back than `reach` is set aside.
    """

    def __init__(self, reach: int) -> None:
        self.tail, self._reach = "", reach
        self._older: list[str] = []

    def add(self, text: str) -> None:
        self.tail += text
        if len(self.tail) > 2 * self._reach:
            self._older.append(self.tail[: -self._reach])
            self.tail = self.tail[-self._reach :]

    def take_all(self) -> str:
        return self._take(len(self.tail))

    def take_safe(self, tags: Sequence[str], stops: Sequence[str] = ()) -> str:
        """Take all that can be no part of a stop string, a tag, or the newlines before a tag."""
        tail = self.tail
        ends = [len(tail[: _start_of(tag, tail)].rstrip("\n")) for tag in tags]
        ends += [_start_of(stop, tail) for stop in stops]
        safe = min(ends, default=len(tail))
        return self._take(safe) if safe else ""

    def _take(self, count: int) -> str:
        taken = "".join([*self._older, self.tail[:count]])
        self._older, self.tail = [], self.tail[count:]
        return taken


def _start_of(tag: str, text: str) -> int:
    """Where the longest end of the text starts that could grow into the tag."""
    first = max(0, len(text) - len(tag))
    return next(at for at in range(first, len(text) + 1) if tag.startswith(text[at:]))
