"""Image files, as prompts bring them: checked by their headers, and decoded by Pillow on demand.

Colour profiles are ignored, as in transformers and llama.cpp: values are taken as sRGB. Converting
them would make the pixels depend on the version of a colour library.
"""

import base64
import copy
import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bonsai_mlx.base.arrays import Bytes
from bonsai_mlx.base.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 64_000_000
MAX_PIXELS = 80_000_000  # The most that are decoded. Pillow holds each in four bytes.
MAX_JPEG_PIXELS = 250_000_000  # A JPEG can be decoded at half its size. Phones reach 200 million.
MAX_RATIO = 200  # Of the long side to the short one.
_STRIP_PIXELS = 1 << 18  # Converted at a time, so that only the result is held at its full size.

# How a file begins. The formats that we read are spelled as in the names of Pillow's plugins.
_READABLE = {
    "Png": rb"\x89PNG\r\n\x1a\n",
    "Jpeg": rb"\xff\xd8\xff",
    "WebP": rb"RIFF....WEBP",
    "Gif": rb"GIF8[79]a",
    "Bmp": rb"BM.{13}\0\0\0",
}
_UNREADABLE = {
    "AVIF": rb"....ftyp.{0,24}avi[fs]",
    "HEIC": rb"....ftyp(hei|hev|m[is]f1)",
    "JPEG XL": rb"\xff\x0a|....JXL ",
    "PDF": rb"%PDF",
    "SVG": rb".{0,1000}<svg",
    "TIFF": rb"II\*\0|MM\0\*",
}
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_ORIENTATION = 0x0112  # The EXIF tag. Its values from 5 to 8 swap the sides.


class ImageFile:
    """An image whose header has been checked, and whose pixels are not yet decoded."""

    width: int  # Once the image is upright.
    height: int
    source_pixels: int  # In the file, however far the image is scaled down.
    digest: bytes  # Of the file.

    def __init__(self, data: bytes, name: str = "The image") -> None:
        """`name` stands for the file in errors. Raises InputError."""
        if len(data) > MAX_BYTES:
            raise InputError(f"{name} is over the limit of {MAX_BYTES:,} bytes. Scale it down.")
        self.data, self._name, self._format = data, name, _format_of(data, name)
        with self._opened() as image:
            limit = MAX_JPEG_PIXELS if self._format == "Jpeg" else MAX_PIXELS
            _check_size(image.width, image.height, limit, name)
            self._orientation = _orientation(image)
            self.width, self.height = image.size[::-1] if self._orientation > 4 else image.size
        self.source_pixels = self.width * self.height
        self.digest = hashlib.sha256(data).digest()

    @classmethod
    def from_path(cls, path: Path) -> "ImageFile":
        try:
            with path.open("rb") as file:
                return cls(file.read(MAX_BYTES + 1), str(path))
        except OSError as cause:
            raise InputError(f"Cannot read {path}: {cause.strerror}.") from None

    @classmethod
    def from_base64(cls, text: str) -> "ImageFile":
        """Read a data URL or bare base64. The media type is ignored, since clients guess it."""
        if header := re.match(r"data:[^,]{0,200};base64,", text, re.IGNORECASE):
            text = text[header.end() :]
        try:
            unwrapped = text.encode("ascii").translate(_FROM_URL_SAFE, b" \r\n").rstrip(b"=")
            data = base64.b64decode(unwrapped + b"=" * (-len(unwrapped) % 4), validate=True)
        except ValueError:
            raise InputError(
                "The image is not base64. No URL is fetched and no path is opened, so send the "
                "file itself, as in data:image/png;base64,..."
            ) from None
        return cls(data)

    @classmethod
    def from_pillow(cls, image: "Image") -> "ImageFile":
        _check_size(image.width, image.height, MAX_PIXELS, "The image")
        file = io.BytesIO()
        with _as_damage("The image"):
            _upright_rgb(image, _orientation(image)).save(file, "PNG", compress_level=1)
        return cls(file.getvalue())

    def data_url(self) -> str:
        return f"data:image/{self._format.lower()};base64,{base64.b64encode(self.data).decode()}"

    def within(self, side: int) -> "ImageFile":
        """The same image, but with a width and a height that are scaled down to at most `side`."""
        scale = side / max(self.width, self.height)
        if scale >= 1:
            return self
        small = copy.copy(self)
        small.width, small.height = round(self.width * scale), round(self.height * scale)
        small.digest = hashlib.sha256(self.digest + str(side).encode()).digest()
        return small

    def pixels(self, width: int, height: int) -> Bytes:
        """Decode the image, and stretch it to RGB [height, width, 3]. Raises InputError."""
        from PIL.Image import Resampling

        with self._opened() as image:
            if image.width * image.height > MAX_PIXELS:
                image.draft(None, (image.width // 2, image.height // 2))
            upright = _upright_rgb(image, self._orientation)
            return np.asarray(upright.resize((width, height), Resampling.BICUBIC))

    @contextmanager
    def _opened(self) -> Iterator["Image"]:
        """Open the first frame. `Image.open` would apply a limit on pixels that is not ours."""
        plugin = import_module(f"PIL.{self._format}ImagePlugin")
        reader = getattr(plugin, f"{self._format}ImageFile")
        with _as_damage(self._name), reader(io.BytesIO(self.data)) as image:
            yield image


def _format_of(data: bytes, name: str) -> str:
    formats = _READABLE | _UNREADABLE
    found = next((key for key, start in formats.items() if re.match(start, data, re.DOTALL)), None)
    if found in _READABLE:
        return found
    if found:
        raise InputError(f"{name} is in the {found} format. Convert it to PNG or JPEG.")
    raise InputError(f"{name} is not a PNG, JPEG, WebP, GIF or BMP file.")


def _check_size(width: int, height: int, limit: int, name: str) -> None:
    size = f"{name} has {width:,} x {height:,} pixels"
    if not width or not height:
        raise InputError(f"{size}, so it is empty.")
    if width * height > limit:
        raise InputError(f"{size}, and the limit is {limit:,} in all. Scale it down.")
    if max(width, height) > MAX_RATIO * min(width, height):
        raise InputError(f"{size}, but no side may be over {MAX_RATIO} times the other. Crop it.")


@contextmanager
def _as_damage(name: str) -> Iterator[None]:
    """Report a failure of Pillow's, whose parsers raise errors of many kinds, as a damaged file."""
    from PIL.Image import DecompressionBombError

    try:
        yield
    except (InputError, MemoryError):
        raise
    except DecompressionBombError:
        raise InputError(f"{name} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Exception:
        raise InputError(f"{name} is damaged or cut short. Save or copy it again.") from None


def _orientation(image: "Image") -> int:
    """The header's EXIF orientation, from 1 to 8. As in viewers, damaged metadata is ignored."""
    from PIL.Image import Image

    with suppress(Exception):
        # A PNG's own method would decode the pixels, to look for metadata after them.
        if (value := Image.getexif(image).get(_ORIENTATION, 1)) in range(1, 9):
            return int(value)
    return 1


def _upright_rgb(image: "Image", orientation: int) -> "Image":
    """A copy in 8-bit RGB, with any transparency laid over white."""
    from PIL import Image, ImageOps

    image.load()
    rgb, rows = Image.new("RGB", image.size, "white"), max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        if strip.mode.startswith("I"):
            strip = _with_8_bits(strip)
        if strip.has_transparency_data:
            strip = strip.convert("RGBA")
            rgb.paste(strip, (0, top), mask=strip)
        else:
            rgb.paste(strip.convert("RGB"), (0, top))
    rgb.getexif()[_ORIENTATION] = orientation
    ImageOps.exif_transpose(rgb, in_place=True)
    return rgb


def _with_8_bits(image: "Image") -> "Image":
    """Scale 16-bit grey, which Pillow's `convert` would clip."""
    from PIL import Image

    values = np.asarray(image)
    grey = (values.clip(0, 0xFFFF) >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
