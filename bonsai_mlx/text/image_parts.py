"""The images of messages, in each form that an API or a Python program gives them.

Text in a message never names a file or a URL to be opened, since the server's clients write it.
"""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from bonsai_mlx.base.checks import check_path
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.formats.images import ImageFile

LOW_DETAIL_SIDE = 512  # Pixels, as at OpenAI.


class ImagePart:
    """An image in a message. Nothing is read or checked until `file` is asked for."""

    def __init__(self, source: object, detail: object = None) -> None:
        self._source, self._detail = source, detail

    @classmethod
    def parse(cls, part: Mapping[str, Any]) -> "ImagePart":
        """Read a part in the form of OpenAI's two APIs, of Anthropic's, or of transformers."""
        match part:
            case {"image_url": {"url": source, **beside}}:
                return cls(source, beside.get("detail"))
            case (
                {"source": {"data": source} | {"url": source}}
                | {"image_url": source}
                | {"image": source}
                | {"url": source}
            ):
                return cls(source, part.get("detail"))
        return cls(None)

    @cached_property
    def file(self) -> ImageFile:
        """Raises InputError if the image cannot be used."""
        if self._source is None:
            raise InputError("The part has no image data. Send the file itself, in base64.")
        source = self._source
        file = ImageFile.from_base64(source) if isinstance(source, str) else image_file(source)
        return file.within(LOW_DETAIL_SIDE) if self._detail == "low" else file


def image_file(source: object) -> ImageFile:
    """Read an image that a program gives: a path, a data URL, a file's bytes or a Pillow image."""
    from PIL.Image import Image

    match source:
        case ImageFile():
            return source
        case bytes() | bytearray() | memoryview():
            return ImageFile(bytes(source))
        case Image():
            return ImageFile.from_pillow(source)
        case str() if source.startswith("data:"):
            return ImageFile.from_base64(source)
        case str() if source.startswith(("http://", "https://")):
            raise InputError("An image's URL is not fetched. Download the file, and give its path.")
        case str() | os.PathLike():
            return ImageFile.from_path(check_path("An image", source))
    kind = type(source).__name__
    raise InputError(f"An image must be a path, bytes or a Pillow image, not {kind}.")
