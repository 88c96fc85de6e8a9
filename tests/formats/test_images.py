"""Images as phones, screenshot tools and browsers save them give the right pixels."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL import ImageFile as PillowFile

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.formats import images
from bonsai_mlx.formats.images import ImageFile
from tests.image_files import exif, noise, saved

# Flat blocks of 16 x 16, which JPEG keeps to within a few levels.
BLOCKS = noise(3, 2).repeat(16, axis=0).repeat(16, axis=1)
NOISE = noise(48, 32)
# For each EXIF orientation, how a camera stores an upright scene.
AS_STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}
FINE = {"quality": 100, "subsampling": 0}


def pixels(data):
    file = data if isinstance(data, ImageFile) else ImageFile(data)
    return file.pixels(file.width, file.height)


def assert_near(actual, expected, levels):
    assert actual.shape == expected.shape and actual.dtype == np.uint8
    assert np.abs(actual.astype(int) - expected).max() <= levels


def png_claiming(width, height):
    data = saved(NOISE)
    header = b"IHDR" + struct.pack(">2I", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def jpeg_claiming(width, height):
    data = saved(NOISE, "JPEG")
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">2H", height, width) + data[at + 4 :]


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(PillowFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))


@pytest.mark.parametrize("orientation", AS_STORED)
@pytest.mark.parametrize(
    ("kind", "settings", "levels"),
    [("JPEG", FINE, 3), ("PNG", {}, 0), ("WEBP", {"lossless": True}, 0)],
)
def test_a_photo_is_turned_upright(orientation, kind, settings, levels):
    data = saved(AS_STORED[orientation](BLOCKS), kind, exif=exif(orientation), **settings)
    assert_near(pixels(data), BLOCKS, levels)
    assert_near(pixels(ImageFile.from_pillow(Image.open(io.BytesIO(data)))), BLOCKS, levels)


@pytest.mark.parametrize("tags", [exif(0), exif(9), b"Exif\0\0not a TIFF header"])
def test_a_senseless_orientation_is_ignored(tags):
    assert_near(pixels(saved(BLOCKS, "JPEG", exif=tags, **FINE)), BLOCKS, 3)


def test_each_kind_of_jpeg_gives_its_colours():
    cmyk = np.dstack([255 - BLOCKS, np.zeros(BLOCKS.shape[:2], np.uint8)])
    depth_map = {"save_all": True, "append_images": [Image.fromarray(NOISE)]}
    for data in (
        saved(BLOCKS, "JPEG", progressive=True, **FINE),
        saved(Image.frombytes("CMYK", (48, 32), cmyk.tobytes()), "JPEG", **FINE),
        saved(np.rot90(BLOCKS), "MPO", exif=exif(6), **depth_map, **FINE),
        saved(BLOCKS, "JPEG", **FINE) + b"\0\0\0\x18ftypmp42 the video of a motion photo",
    ):
        assert_near(pixels(data), BLOCKS, 3)


def test_a_colour_profile_is_ignored():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    assert_near(pixels(saved(NOISE, icc_profile=profile)), NOISE, 0)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(kind):
    frames = {"save_all": True, "append_images": [Image.fromarray(255 - BLOCKS)]}
    assert_near(pixels(saved(BLOCKS, kind, lossless=True, **frames)), BLOCKS, 0)


def test_grey_of_any_depth_keeps_its_shades():
    grey = NOISE[..., 0]
    expected = np.dstack([grey] * 3)
    for data in (saved(grey), saved(grey, "BMP"), saved(grey.astype(np.uint16) * 257)):
        assert_near(pixels(data), expected, 0)
    assert_near(pixels(saved(grey > 127)), np.where(expected > 127, 255, 0), 0)


@pytest.mark.parametrize("strip", [48 * 5, 48 * 32])
def test_transparency_lies_over_white(monkeypatch, strip):
    monkeypatch.setattr(images, "_STRIP_PIXELS", strip)
    alpha, grey = noise(48, 32, seed=1)[..., :1], NOISE[..., :1]

    def on_white(colours, alpha):
        return np.broadcast_to(np.round(255 + (colours - 255.0) * alpha / 255), NOISE.shape)

    rgba = np.dstack([NOISE, alpha])
    assert_near(pixels(saved(rgba)), on_white(NOISE, alpha), 0)
    assert_near(pixels(saved(rgba, "WEBP", lossless=True)), on_white(NOISE, alpha), 0)
    assert_near(pixels(saved(np.dstack([grey, alpha]))), on_white(grey, alpha), 0)

    indexes, palette, alphas = grey[..., 0], noise(256, 1, seed=2)[0], alpha.ravel()[:256]
    indexed = Image.fromarray(indexes)
    indexed.putpalette(palette.tobytes())
    found = pixels(saved(indexed, transparency=alphas.tobytes()))
    assert_near(found, on_white(palette[indexes], alphas[grey]), 0)

    key = int(indexes[0, 0])  # One value that stands for "transparent".
    opaque = 255 * (grey != key)
    assert_near(
        pixels(saved(indexed, "GIF", transparency=key)), on_white(palette[indexes], opaque), 0
    )
    assert_near(pixels(saved(indexes, transparency=key)), on_white(grey, opaque), 0)
    deep = saved(indexes.astype(np.uint16) * 257, transparency=key * 257)
    assert_near(pixels(deep), on_white(grey, opaque), 0)
    keyed = saved(np.dstack([grey] * 3), transparency=(key,) * 3)
    assert_near(pixels(keyed), on_white(grey, opaque), 0)


def test_every_shade_and_opacity_blends_as_in_pillow_s_compositing():
    image = Image.fromarray(np.dstack(np.indices((256, 256), np.uint8))).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert_near(pixels(saved(image)), np.asarray(expected), 0)


def test_a_transparent_image_is_never_whole_in_rgba(monkeypatch):
    data, heights, convert = saved(NOISE[..., 0] > 127, transparency=0), [], Image.Image.convert
    monkeypatch.setattr(images, "_STRIP_PIXELS", 48 * 5)
    monkeypatch.setattr(
        Image.Image, "convert", lambda *a: heights.append(a[0].height) or convert(*a)
    )
    pixels(data)
    assert max(heights) == 5


@pytest.mark.slow
def test_pixels_are_those_of_transformers():
    from transformers.image_utils import load_image

    data = saved(NOISE, "JPEG", exif=exif(8))
    expected = load_image(Image.open(io.BytesIO(data))).resize((96, 64), Image.Resampling.BICUBIC)
    assert_near(ImageFile(data).pixels(96, 64), np.asarray(expected), 0)


def test_base64_is_read_as_clients_write_it():
    data = saved(NOISE, "WEBP", lossless=True) + b"\0"
    plain = base64.b64encode(data).decode()
    for text in (
        plain,
        f"data:image/jpeg;base64,{plain}",  # The wrong type.
        f"data:application/octet-stream;name=a.webp;base64,{plain.rstrip('=')}",
        base64.encodebytes(data).decode(),
        base64.urlsafe_b64encode(data).decode(),
    ):
        assert ImageFile.from_base64(text).data == data
    assert ImageFile(data).data_url() == f"data:image/webp;base64,{plain}"


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC format. Convert it"),
        (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1miaf", "AVIF format. Convert it"),
        (b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>', "SVG format"),
        (saved(NOISE, "PDF"), "PDF format"),
        (saved(NOISE, "TIFF"), "TIFF format"),
        (b"BMW makes cars, and this is a text.", "not a PNG, JPEG, WebP, GIF or BMP"),
        (b"", "not a PNG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_gets_a_plain_reason(data, reason):
    with pytest.raises(InputError, match=reason):
        ImageFile(data)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_cut_file_gets_a_plain_reason(kind):
    data = saved(NOISE, kind)
    for length in (20, len(data) * 3 // 4):
        with pytest.raises(InputError, match="damaged or cut short"):
            pixels(data[:length])


def test_limits_are_checked_before_decoding(no_decoding, monkeypatch):
    for data, reason in (
        (png_claiming(100_000, 100_000), "100,000 x 100,000 pixels, and the limit is 80,000,000"),
        (png_claiming(9000, 9000), "the limit is 80,000,000"),
        (jpeg_claiming(65_000, 65_000), "the limit is 250,000,000"),
        (png_claiming(2, 401), "over 200 times the other"),
    ):
        with pytest.raises(InputError, match=reason):
            ImageFile(data)
    assert ImageFile(png_claiming(2, 400)).height == 400
    assert ImageFile(jpeg_claiming(16_320, 12_240)).width == 16_320  # A 200-megapixel phone's.
    monkeypatch.setattr(images, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="limit of 100 bytes"):
        ImageFile(saved(NOISE))


def test_a_jpeg_over_the_limit_is_decoded_at_half_its_size(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    file = ImageFile(saved(BLOCKS, "JPEG", **FINE))
    assert_near(file.pixels(24, 16), BLOCKS[::2, ::2], 3)  # Resizing would blur the edges.
