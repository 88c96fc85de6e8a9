"""Puts a chat's images into its messages as data URLs, so that its history cannot change later."""

from collections.abc import Mapping, Sequence
from typing import Any

from bonsai_mlx.base.checks import check_depth
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.text.image_parts import image_file
from bonsai_mlx.text.messages import Message, new_question, note, with_parts_first

_NEXT_QUESTION = ({"role": "user"},)


def with_image_data(
    messages: Sequence[Mapping[str, Any]], following: Sequence[object] = _NEXT_QUESTION
) -> list[Message]:
    """Copy messages, with a data URL for each path, buffer and Pillow image in them.

    As in any prompt, an image that cannot be read is an error in a new question, and leaves a note
    elsewhere. The messages `following` decide which question is new.
    """
    asked, copies = new_question([*messages, *following]), []
    for n, message in enumerate(messages):
        copy = _with_images_as_parts(message)
        if isinstance(parts := copy.get("content"), list | tuple):
            what = f"Message {n + 1}"
            copy["content"] = [_copied_part(part, what, is_asked=n in asked) for part in parts]
        copies.append(copy)
    return copies


def _with_images_as_parts(message: Mapping[str, Any]) -> Message:
    """Copy a message. Unless Ollama's `images` are all text, they become parts, as notes can."""
    copy, images = dict(message), message.get("images")
    if not isinstance(images, list | tuple):
        return copy
    if all(isinstance(image, str) for image in images):
        return copy | {"images": list(images)}
    parts = [{"type": "image", "image": image} for image in copy.pop("images")]
    return with_parts_first(copy, parts)


def _copied_part(part: object, what: str, *, is_asked: bool) -> object:
    if not isinstance(part, Mapping):
        return part
    if "image" not in str(part.get("type")):
        return dict(part)
    check_depth(part, what)
    try:
        return _as_json(part)
    except InputError as error:
        if is_asked:
            raise InputError(f"{what} has an image that cannot be used. {error}") from None
        return {"type": "text", "text": note("An image", str(error))}


def _as_json(value: object) -> object:
    """Copy an image part, or a value in one. Whatever JSON cannot hold is the image."""
    match value:
        case Mapping():
            return {key: _as_json(item) for key, item in value.items()}
        case list() | tuple():
            return [_as_json(item) for item in value]
        case str() | int() | float() | None:
            return value
    return image_file(value).data_url()
