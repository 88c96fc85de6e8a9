"""The files of a chat in the terminal, for /save and /load."""

import hashlib
import os
from pathlib import Path

from bonsai_mlx.api.chat import Chat
from bonsai_mlx.base.checks import check_path
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import has_content, read_json


class ChatFiles:
    """Saves and loads a chat. Saving replaces only an earlier state of the same conversation."""

    def __init__(self) -> None:
        self._digests: dict[str, bytes | None] = {}  # Of the conversation's files, by real path.

    def save(self, chat: Chat, name: str) -> None:
        path = check_path("The file", name)
        if has_content(path) and (objection := self._objection(path)):
            raise InputError(
                f"{name} {objection}, so it was not replaced. "
                "Choose another name, or delete the file first."
            )
        chat.save(path)
        self._record(path)

    def load(self, chat: Chat, name: str) -> None:
        chat.load(name)
        self.forget()
        self._record(check_path("The file", name))

    def forget(self) -> None:
        """Forget which files are the conversation's, because another conversation starts."""
        self._digests.clear()

    def _objection(self, path: Path) -> str | None:
        """Return why the file must not be replaced, or None if it may be."""
        known = self._digests.get(os.path.realpath(path))
        if known is None:
            return "is not a file that this conversation loaded or saved"
        if known != _digest(path):
            return "has changed since this conversation loaded or saved it"
        stored = read_json(path)
        if isinstance(stored, dict) and stored.keys() != {"messages"}:
            return "holds other fields beside its messages"
        return None

    def _record(self, path: Path) -> None:
        self._digests[os.path.realpath(path)] = _digest(path)


def _digest(path: Path) -> bytes | None:
    try:
        return hashlib.sha256(path.read_bytes()).digest() if path.is_file() else None
    except OSError:
        return None
