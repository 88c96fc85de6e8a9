"""A conversation that remembers its turns."""

import json
import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Unpack

from bonsai_mlx.api.chat_images import with_image_data
from bonsai_mlx.base import display
from bonsai_mlx.base.checks import check_names, check_path
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import atomic_write, read_json
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.option_declarations import GENERATE_OPTIONS, GenerateOptions
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.reply import Piece, Reply, final_reply
from bonsai_mlx.engine.truncation import Truncator
from bonsai_mlx.text.messages import (
    Message,
    Parts,
    assistant_message,
    broken_off,
    normalize,
    with_images,
)

# A user's text, or whole messages such as a tool's results.
Turn = str | Sequence[Mapping[str, Any]]


class Chat:
    """A conversation, made by `Model.chat`.

    `messages` is a plain OpenAI-style list, and `options` a plain dict. When the context fills,
    the model stops seeing the oldest turns, but `messages` keeps them all.
    """

    def __init__(
        self, engine: Engine, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]
    ) -> None:
        self._engine, self._truncator = engine, Truncator(engine)
        check_names(options, GENERATE_OPTIONS)
        self.options = {name: value for name, value in options.items() if value is not None}
        if "images" in self.options:
            raise InputError("images go with one turn, as in chat.send(text, images=[...]).")
        if messages:
            normalize(messages)
        self.messages: list[Message] = with_image_data(messages)
        if "system" in self.options:
            self.messages.insert(0, {"role": "system", "content": self.options.pop("system")})

    def __repr__(self) -> str:
        return f"<Chat of {len(self.messages)} messages>"

    def _repr_html_(self) -> str:
        shown = normalize(self.messages) if self.messages else []
        return "".join(display.card(m["role"], _as_text(m["content"]), "") for m in shown)

    def send(self, turn: Turn, **options: Unpack[GenerateOptions]) -> Reply:
        """Add a turn to the conversation, and return the whole reply."""
        return final_reply(self.stream(turn, **options))

    def stream(
        self, turn: Turn, **options: Unpack[GenerateOptions]
    ) -> Generator[Piece, None, None]:
        """Add a turn, and yield the reply's pieces. A reply that is cut short is kept too.

        With `continue_final_message`, the reply extends the assistant's message that ends the turn.
        `images` become parts of the user's message. Every image is kept as a data URL.
        """
        new = [{"role": "user", "content": turn}] if isinstance(turn, str) else turn
        normalize(new)
        parsed = Options.parse(options).with_defaults(Options.parse(self.options))
        if parsed.images:
            urls = [{"url": file.data_url()} for file in parsed.images]
            new = with_images(new, [{"type": "image_url", "image_url": url} for url in urls])
            parsed = replace(parsed, images=None)
        messages = with_image_data([*self.messages, *new], following=())
        generation = self._truncator.generation(messages, parsed)
        history, added = messages[: len(self.messages)], messages[len(self.messages) :]
        self._keep(history)
        begun: Message = {}
        if parsed.continue_final_message:
            begun, _ = broken_off(normalize([added.pop()])[0])
        start = Piece(text=begun.get("content", ""), reasoning=begun.get("reasoning_content", ""))
        return self._recorded(added, start, generation)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the messages to a JSON file, which holds their images too."""
        messages = with_image_data(self.messages)
        try:
            text = json.dumps(messages, indent=2, ensure_ascii=False)
        except (TypeError, ValueError) as cause:
            raise InputError(f"The messages are not JSON: {cause}.") from None
        self._keep(messages)
        with atomic_write(check_path("The file", path)) as file:
            # A loaded field that we do not read may hold a lone surrogate, which JSON can escape.
            file.write(f"{text}\n".encode(errors="backslashreplace"))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the messages with those in a JSON file: a list, or an object with `messages`."""
        stored = read_json(check_path("The file", path))
        messages = stored.get("messages") if isinstance(stored, dict) else stored
        if not isinstance(messages, list):
            raise InputError(f"{path} does not hold a list of messages.")
        if messages:
            normalize(messages)
        self.messages = messages

    def _keep(self, copies: Sequence[Message]) -> None:
        """Keep the image data of what a program has put into `messages` itself."""
        for n, copy in enumerate(copies):
            if copy != self.messages[n]:
                self.messages[n] = copy

    def _recorded(
        self, new: list[Message], start: Piece, generation: Generation
    ) -> Generator[Piece, None, None]:
        """Stream a reply, and keep `messages` up to date from its first piece on.

        `start` holds the text of a message that the reply continues.
        """
        pieces: list[Piece] = []
        try:
            with closing(self._engine.stream(generation)) as stream:
                for piece in stream:
                    if not pieces:
                        self.messages += [*new, {}]
                        index = len(self.messages) - 1
                    pieces.append(piece)
                    if piece.reply or len(pieces) == 1:
                        self.messages[index] = _message([start, *pieces])
                    yield piece
        finally:
            if pieces and not pieces[-1].reply and index < len(self.messages):
                self.messages[index] = _message([start, *pieces])


def _as_text(content: str | Parts) -> str:
    if isinstance(content, str):
        return content
    return content.joined({}, dict.fromkeys(content.images, "[image]"))


def _message(pieces: list[Piece]) -> Message:
    text, reasoning = "".join(p.text for p in pieces), "".join(p.reasoning for p in pieces)
    return assistant_message(text, reasoning, [call for p in pieces for call in p.tool_calls])
