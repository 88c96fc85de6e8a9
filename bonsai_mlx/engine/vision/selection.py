"""Decides which of a conversation's images the model sees, and leaves notes for the others."""

import logging
import math
import re
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from cachetools import LRUCache

from bonsai_mlx.base.errors import ContextLengthError, InputError
from bonsai_mlx.engine.vision.placement import PromptImage
from bonsai_mlx.formats.images import ImageFile
from bonsai_mlx.models.loading.vision import IMAGE_PAD
from bonsai_mlx.text.chat_template import ChatTemplate
from bonsai_mlx.text.image_parts import ImagePart
from bonsai_mlx.text.messages import IMAGE, ONLY_TEXT, Message, Parts, new_question, note

log = logging.getLogger(__name__)

MAX_IMAGES = 64  # In one prompt.
# Leaving out an old image changes the cached prefix, so this many are left out at a time.
_LEFT_OUT_TOGETHER = MAX_IMAGES // 2
MAX_SOURCE_PIXELS = 2_000_000_000  # In the files of one prompt, which bounds the time to decode.
_TOO_OLD = f"It is too old: a prompt holds at most {MAX_IMAGES} images, and fewer huge ones."
_REMEMBERED = 4096  # Files whose count of tokens is kept.


class _BlindError(InputError):
    """The model can see no image at all."""


class ShownImage(NamedTuple):
    """An image that has been found usable."""

    file: ImageFile
    tokens: int


class ImageSelection(NamedTuple):
    """A conversation, and what has been decided for each of its images."""

    conversation: Sequence[Message]
    shown: Mapping[ImagePart, ShownImage]
    notes: Mapping[ImagePart, str]

    def messages(self) -> list[Message]:
        """The messages for the template, with IMAGE in the text for each image that is shown."""
        return self._spelled(dict.fromkeys(self.shown, IMAGE))

    def in_order(self, render: Callable[[list[Message]], str]) -> list[ShownImage]:
        """The images in the template's order, found by rendering marks in their places."""
        images, mark = list(self.shown.values()), secrets.randbelow(10**12)
        if len(images) < 2:
            return images
        text = render(self._spelled({part: f"({mark}-{n})" for n, part in enumerate(self.shown)}))
        return [images[int(n)] for n in re.findall(rf"\({mark}-(\d+)\)", text)]

    def _spelled(self, images: Mapping[ImagePart, str]) -> list[Message]:
        return [
            m | {"content": m["content"].joined(images, self.notes)} if _images_in(m) else m
            for m in self.conversation
        ]


class ImageSelector:
    """Selects the images of one model's prompts."""

    def __init__(self, template: ChatTemplate, read: Callable[[ImageFile], PromptImage]) -> None:
        self._template, self._read = template, read
        # By a file's digest: its tokens, or what is wrong with it. Neither needs a second decoding.
        self._known = LRUCache[bytes, int | str](_REMEMBERED)
        self._lock = threading.Lock()
        self._warned = False

    @cached_property
    def template_shows_images(self) -> bool:
        return self._template.shows_image_as(IMAGE_PAD)

    def select(self, conversation: Sequence[Message], context: float) -> ImageSelection:
        """Go through the images from the newest, and stop as soon as they overflow the context.

        An image that cannot be used is an error in a new question, and leaves a note elsewhere.
        """
        found = [(n, part) for n, m in enumerate(conversation) for part in _images_in(m)]
        new = new_question(conversation)
        too_old = _too_old([part for _, part in found], asked=sum(n in new for n, _ in found))
        selection = ImageSelection(conversation, shown := {}, notes := {})
        total = 0
        for age, (n, part) in reversed(list(enumerate(found))):
            try:
                self._check_template()
                if age < too_old:
                    raise InputError(_TOO_OLD)
                shown[part] = ShownImage(part.file, self.tokens(part.file))
            except _BlindError as error:
                self._report_blindness(error, [n for n, _ in found if n in new])
                only_text = {part: note("An image", ONLY_TEXT) for _, part in found}
                return ImageSelection(conversation, {}, only_text)
            except InputError as error:
                if n in new:
                    message = f"Message {n + 1} has an image that cannot be used. {error}"
                    raise InputError(message) from None
                notes[part] = note("An image", str(error))
                continue
            if (total := total + shown[part].tokens) > context:
                raise ContextLengthError(
                    f"The prompt's images have more tokens than the context holds ({context:,}). "
                    "Send fewer, or lower --image-max-tokens.",
                    options=["context", "image_max_tokens"],
                )
        return selection

    def tokens(self, file: ImageFile) -> int:
        """Count an image's tokens. Raises InputError if the model cannot use the image."""
        self._check_template()
        with self._lock:
            known = self._known.get(file.digest)
        if known is None:
            try:
                known = self._read(file).grid.tokens
            except InputError as error:
                if "mmproj" in error.options:
                    raise _BlindError(str(error)) from None
                known = str(error)
            with self._lock:
                self._known[file.digest] = known
        if isinstance(known, str):
            raise InputError(known)
        return known

    def _check_template(self) -> None:
        if not self.template_shows_images:
            raise _BlindError("The model's chat template has no place for images.")

    def _report_blindness(self, reason: _BlindError, asking: Sequence[int]) -> None:
        """Refuse the new question's messages that have images, or else warn, once."""
        if asking:
            raise InputError(
                f"Message {asking[0] + 1} has an image, but this model reads only text. {reason}",
                options=["mmproj"],
            ) from None
        if not self._warned:
            self._warned = True
            log.warning("Images are left out, since this model reads only text. %s", reason)


def _images_in(message: Message) -> list[ImagePart]:
    return message["content"].images if isinstance(message["content"], Parts) else []


def _too_old(images: Sequence[ImagePart], asked: int) -> int:
    """How many of the images to leave out. The last `asked` belong to the new question."""
    too_many = _beyond_count(len(images), asked)
    return too_many + _beyond_pixels([_source_pixels(part) for part in images[too_many:]], asked)


def _beyond_count(count: int, asked: int) -> int:
    if asked > MAX_IMAGES:
        raise InputError(f"The question has {asked:,} images, and the limit is {MAX_IMAGES}.")
    groups = math.ceil(max(count - MAX_IMAGES, 0) / _LEFT_OUT_TOGETHER)
    return min(groups * _LEFT_OUT_TOGETHER, count - asked)


def _beyond_pixels(sizes: Sequence[int], asked: int) -> int:
    """Leave out half of the limit at a time, from the oldest on, so that the cut seldom moves."""
    earlier = len(sizes) - asked
    if (pixels := sum(sizes[earlier:])) > MAX_SOURCE_PIXELS:
        raise InputError(
            f"The question's images have {pixels:,} pixels, and the limit is "
            f"{MAX_SOURCE_PIXELS:,} in all. Send fewer, or scale them down."
        )
    start = cut = 0
    while cut < earlier and sum(sizes[start:]) > MAX_SOURCE_PIXELS:
        cut += 1
        if sum(sizes[start:cut]) >= MAX_SOURCE_PIXELS // 2:
            start = cut
    return cut


def _source_pixels(part: ImagePart) -> int:
    """The pixels that an image's header claims. An image with a bad header is never decoded."""
    try:
        return part.file.source_pixels
    except InputError:
        return 0
