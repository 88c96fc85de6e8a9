"""The responses that later requests may refer to, kept in memory within a limit."""

import json
import math
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from cachetools import LRUCache

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.protocols.body import MAX_BODY

MAX_STORED = 256_000_000  # Bytes of responses, with their conversations.

_OVERHEAD = 200  # About what Python spends on a string and its places in our tables, in bytes.
_WHY = "It may have had `store` off, been deleted, made way for newer ones or predate a restart."


class NotStoredError(InputError):
    """No response or item has this id."""


class NoPreviousResponseError(InputError):
    """An unknown previous_response_id, which has a status and a code of its own at OpenAI."""


class _StoredResponse(NamedTuple):
    """A response and its items, each as JSON text."""

    response: str
    conversation: list[str]  # The input items, and then the output items.
    output: dict[str, str]  # The output items, by id.


class ResponseStore:
    """An LRU store of responses, kept as JSON text so that their size is known.

    Each response holds its whole conversation, so it outlives the responses before it. Equal items
    share one reference-counted string, so a turn costs only what it adds.
    """

    def __init__(self, capacity: int = MAX_STORED) -> None:
        self.size, self._capacity = 0, capacity
        # Entries share texts, so none has a size of its own for the cache to add up: `add` evicts.
        self._entries: LRUCache[str, _StoredResponse] = LRUCache(math.inf)
        self._owners: dict[str, str] = {}  # From an item's id to its response's.
        self._texts: dict[str, str] = {}
        self._references: Counter[str] = Counter()
        self._lock = threading.Lock()

    def conversation(self, previous: str, items: list[Any]) -> list[str]:
        """The `previous` response's input and output, if one is named, and then `items`."""
        with self._lock:
            if previous and previous not in self._entries:
                raise NoPreviousResponseError(_missing("Previous response", previous))
            texts = list(self._get(previous).conversation) if previous else []
        texts += map(self._resolve, items)
        if sum(map(len, texts)) > MAX_BODY:
            raise InputError(f"With what it refers to, the input is over {MAX_BODY:,} bytes.")
        return texts

    def add(self, response: dict[str, Any], answered: Iterable[str]) -> None:
        with self._lock:
            output = {item["id"]: self._intern(json.dumps(item)) for item in response["output"]}
            conversation = [*map(self._intern, answered), *output.values()]
            entry = _StoredResponse(json.dumps(response), conversation, output)
            self._entries[response["id"]] = entry
            self._owners |= dict.fromkeys(output, response["id"])
            self.size += _own_size(entry)
            while self.size > self._capacity:
                self._release(self._entries.popitem()[1])

    def response(self, name: str) -> str:
        with self._lock:
            return self._get(name).response

    def delete(self, name: str) -> None:
        with self._lock:
            self._release(self._get(name))
            del self._entries[name]

    def _resolve(self, item: Any) -> str:
        """An input item as JSON text. A reference gives the stored item that it names."""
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
            if name not in self._owners:
                raise NotStoredError(_missing("Item", name))
            return self._get(self._owners[name]).output[name]

    def _get(self, name: str) -> _StoredResponse:
        if name not in self._entries:
            raise NotStoredError(_missing("Response", name))
        return self._entries[name]

    def _intern(self, text: str) -> str:
        """Return the shared copy of `text`, and count a reference to it."""
        if text not in self._texts:
            self._texts[text] = text
            self.size += len(text) + _OVERHEAD
        self._references[text] += 1
        return self._texts[text]

    def _release(self, entry: _StoredResponse) -> None:
        """Give back what a response holds, as it leaves the store."""
        self.size -= _own_size(entry)
        for item in entry.output:
            del self._owners[item]
        for text in entry.conversation:
            self._references[text] -= 1
            if not self._references[text]:
                del self._references[text], self._texts[text]
                self.size -= len(text) + _OVERHEAD


def _own_size(entry: _StoredResponse) -> int:
    return len(entry.response) + 8 * len(entry.conversation) + _OVERHEAD * (2 + len(entry.output))


def _missing(what: str, name: str) -> str:
    return f"{what} with id {name!r:.80} not found. {_WHY}"
