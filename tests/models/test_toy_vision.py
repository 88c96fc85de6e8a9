"""What the trained toy sees. scripts/demo/train_vision.py made it, and never drew these images."""

import io
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageColor

import bonsai_mlx
from tests.towers import SEEING

COLOURS, SHAPES = (
    ("red", "green", "blue", "yellow", "purple", "black"),
    ("circle", "square", "triangle"),
)


def drawn(colour, shape, width=128, height=128):
    """A shape in one of CSS's colours, a little off the middle of a white image."""
    y, x = np.mgrid[:height, :width]
    radius = 0.35 * min(width, height)
    x, y = (x - 0.47 * width) / radius, (y - 0.52 * height) / radius
    inside = {
        "circle": x**2 + y**2 < 1,
        "square": np.maximum(abs(x), abs(y)) < 1,
        "triangle": (y < 1) & (2 * abs(x) < y + 1),
    }[shape]
    return Image.fromarray(np.where(inside[..., None], ImageColor.getrgb(colour), 255).astype("u1"))


@pytest.fixture(scope="module")
def toy():
    return bonsai_mlx.load(SEEING, backend="cpu", threads=1)


def answer(toy, question, *images):
    return toy.generate(question, images=images, temperature=0, think=False, max_tokens=20).text


def mistakes(toy, size):
    pairs = product(COLOURS, SHAPES)
    answers = {" ".join(pair): answer(toy, "What is this?", drawn(*pair, *size)) for pair in pairs}
    return {name: said for name, said in answers.items() if said != f"It is a {name}."}


@pytest.mark.parametrize("size", [(64, 64), (96, 128), (203, 150)])
def test_it_names_every_colour_and_shape(toy, size):
    assert mistakes(toy, size) == {}


def test_it_names_most_at_a_size_that_it_seldom_trained_on(toy):
    assert len(mistakes(toy, (256, 256))) <= 2  # Of 18. A guess would get 17 wrong.


def test_it_tells_the_first_image_from_the_second(toy):
    for pairs in product([("red", "circle"), ("blue", "square"), ("green", "triangle")], repeat=2):
        images = drawn(*pairs[0]), drawn(*pairs[1], 96, 160)
        for place, (colour, shape) in zip(("first", "second"), pairs, strict=True):
            said = answer(toy, f"What is the {place} image?", *images)
            assert said == f"The {place} is a {colour} {shape}."


def test_it_thinks_and_reads_a_jpeg(toy):
    drawn("purple", "triangle").save(file := io.BytesIO(), "JPEG")
    reply = toy.generate("What do you see?", images=[file.getvalue()], temperature=0)
    assert (reply.reasoning, reply.text) == ("I look at the image.", "It is a purple triangle.")


def test_it_describes_the_latest_image_of_a_chat(toy):
    chat = toy.chat(temperature=0, think=False)
    for colour, shape in (("yellow", "square"), ("blue", "circle")):
        reply = chat.send("What is this?", images=[drawn(colour, shape)])
        assert reply.text == f"It is a {colour} {shape}."


def test_it_sees_a_tool_s_image(toy):
    call = {"function": {"name": "Read", "arguments": {"path": "shot"}}}
    messages = [
        {"role": "user", "content": "What is in the image?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "image", "image": drawn("green", "square")}]},
    ]
    assert toy.generate(messages, temperature=0).text == "It is a green square."


def test_it_says_so_when_there_is_no_image(toy):
    assert answer(toy, "What is this?") == "I see no image."
