"""The responses that later requests may refer to. They are kept in memory, within a limit."""

import json
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.protocols.body import MAX_BODY

MAX_STORED = 256_000_000  # Bytes of responses, with their conversations.

_OVERHEAD = 200  # About what Python spends on a string and its places in our tables, in bytes.
_WHY = "It may have had `store` off, been deleted, made way for newer ones or predate a restart."


class NotStoredError(InputError):
    """No response or item has this id."""


class NoPreviousResponseError(InputError):
    """OpenAI gives this case a status and a code of its own, which clients look for."""


class _Entry(NamedTuple):
    response: str
    conversation: list[str]  # Each item that it answered, and then each of its own.
    output: dict[str, str]  # Its own, by their ids.


class ResponseStore:
    """Everything is kept as JSON text, whose size is known. The least recently used goes first.

    A response has its whole conversation, so it outlives those before it. Equal texts are one
    object, so a turn costs only what it adds.
    """

    def __init__(self, capacity: int = MAX_STORED) -> None:
        self.size, self._capacity = 0, capacity
        self._entries: dict[str, _Entry] = {}
        self._makers: dict[str, str] = {}  # From an item's id to its response's.
        self._texts: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        self._lock = threading.Lock()

    def conversation(self, previous: str, items: list[Any]) -> list[str]:
        """What the `previous` response knew and said, if one is named, and then the items."""
        with self._lock:
            if previous and previous not in self._entries:
                raise NoPreviousResponseError(_missing("Previous response", previous))
            texts = list(self._use(previous).conversation) if previous else []
        texts += map(self._text, items)
        if sum(map(len, texts)) > MAX_BODY:
            raise InputError(f"With what it refers to, the input is over {MAX_BODY:,} bytes.")
        return texts

    def add(self, response: dict[str, Any], answered: Iterable[str]) -> None:
        with self._lock:
            output = {item["id"]: self._hold(json.dumps(item)) for item in response["output"]}
            conversation = [*map(self._hold, answered), *output.values()]
            entry = _Entry(json.dumps(response), conversation, output)
            self._entries[response["id"]] = entry
            self._makers |= dict.fromkeys(output, response["id"])
            self.size += _own_size(entry)
            while self.size > self._capacity:
                self._drop(next(iter(self._entries)))

    def response(self, name: str) -> str:
        with self._lock:
            return self._use(name).response

    def delete(self, name: str) -> None:
        with self._lock:
            self._use(name)
            self._drop(name)

    def _text(self, item: Any) -> str:
        match item:
            case {"id": str(name), **rest} if rest in ({}, {"type": None}):
                pass
            case {"type": "item_reference", "id": str(name)}:
                pass
            case {"type": "item_reference"}:
                raise InputError("An item_reference needs id as a string.")
            case _:
                return json.dumps(item)
        with self._lock:
            if name not in self._makers:
                raise NotStoredError(_missing("Item", name))
            return self._use(self._makers[name]).output[name]

    def _use(self, name: str) -> _Entry:
        if name not in self._entries:
            raise NotStoredError(_missing("Response", name))
        self._entries[name] = entry = self._entries.pop(name)
        return entry

    def _hold(self, text: str) -> str:
        if text not in self._texts:
            self._texts[text] = text
            self.size += len(text) + _OVERHEAD
        self._uses[text] += 1
        return self._texts[text]

    def _drop(self, name: str) -> None:
        entry = self._entries.pop(name)
        self.size -= _own_size(entry)
        for item in entry.output:
            del self._makers[item]
        for text in entry.conversation:
            self._uses[text] -= 1
            if not self._uses[text]:
                del self._uses[text], self._texts[text]
                self.size -= len(text) + _OVERHEAD


def _own_size(entry: _Entry) -> int:
    return len(entry.response) + 8 * len(entry.conversation) + _OVERHEAD * (2 + len(entry.output))


def _missing(what: str, name: str) -> str:
    return f"{what} with id {name!r:.80} not found. {_WHY}"
