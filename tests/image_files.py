"""Small image files, and the parts in which each API sends one."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def saved(image, kind="PNG", **settings):
    """The bytes of a file that holds an array or a Pillow image."""
    file = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file, kind, **settings)
    return file.getvalue()


def red_circle():
    """A PNG that tests/toy_vision.gguf recognises."""
    image = Image.new("RGB", (128, 128), "white")
    ImageDraw.Draw(image).ellipse((19, 19, 109, 109), "red")
    return saved(image)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def in_base64(data):
    return base64.b64encode(data).decode()


def chat_part(data, **fields):
    url = f"data:image/png;base64,{in_base64(data)}"
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def responses_part(data, **fields):
    return {"type": "input_image", "image_url": chat_part(data)["image_url"]["url"], **fields}


def anthropic_part(data):
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(data)}
    return {"type": "image", "source": source}
