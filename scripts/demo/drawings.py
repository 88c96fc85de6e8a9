"""Seeded images for the toy that sees: one coloured shape on a pale ground."""

import random
from typing import NamedTuple

from PIL import Image, ImageDraw

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 60, 220),
    "yellow": (240, 210, 30),
    "purple": (140, 40, 170),
    "black": (25, 25, 25),
}
SHAPES = ("circle", "square", "triangle")


class Drawing(NamedTuple):
    """An image, and what it shows."""

    image: Image.Image
    colour: str
    shape: str


def draw(rng: random.Random, shortest: int, longest: int) -> Drawing:
    """Draw an image whose sides lie between two numbers of pixels."""
    colour, shape = rng.choice(list(COLOURS)), rng.choice(SHAPES)
    width, height = rng.randint(shortest, longest), rng.randint(shortest, longest)
    side = rng.uniform(0.45, 0.9) * min(width, height)
    left, top = rng.uniform(0.1, 0.9) * (width - side), rng.uniform(0.1, 0.9) * (height - side)
    right, bottom = left + side, top + side

    ground = rng.choice([255, rng.randint(225, 255)])
    image = Image.new("RGB", (width, height), (ground, ground, ground))
    pen = ImageDraw.Draw(image)
    fill = tuple(min(255, max(0, level + rng.randint(-40, 40))) for level in COLOURS[colour])
    if shape == "circle":
        pen.ellipse((left, top, right, bottom), fill)
    elif shape == "square":
        pen.rectangle((left, top, right, bottom), fill)
    else:
        pen.polygon([(left, bottom), (right, bottom), (left + side / 2, top)], fill)
    return Drawing(image, colour, shape)
