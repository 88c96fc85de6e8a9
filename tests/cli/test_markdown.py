"""A streamed reply ends as rich would draw it whole, without being drawn whole each time."""

import io
import random

import pyte
import pytest
from rich.console import Console
from rich.markdown import Markdown

from bonsai_mlx.cli.terminal import markdown
from bonsai_mlx.engine.reply import Piece

WIDTH = 60
BLOCKS = {
    "paragraphs": lambda n: "".join(f"Tree {i} is *small*. " * 9 + "\n\n" for i in range(n)),
    "bullets": lambda n: "".join(f"- Leaf {i}\n  - **of** a tree\n" for i in range(n)),
    "numbers": lambda n: "".join(f"{i + 100}. Water it\n\n" for i in range(n)),
    "fence": lambda n: "```python\n" + "".join(f"x = {i}  # y\n\n" for i in range(n)) + "```\n",
    "docstring": lambda n: '```python\n"""\n' + "if not code\n" * n + '"""\nif x: pass\n```\n',
    "ones": lambda n: "1. Again\n" * min(n, 8),
    "table": lambda n: "| a | b |\n|-|-|\n" + "".join(f"| {i % 9} | x |\n" for i in range(n)),
    "others": lambda n: "# Title\n\n> Quoted\n> words\n\n---\n\nUnderlined\n---\n\n    indented\n",
}


class Tty(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def stream(monkeypatch):
    """Return a function that draws a text piece by piece, and returns what the terminal got."""
    for name, value in {"TERM": "xterm", "COLUMNS": str(WIDTH), "LINES": "40"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(markdown, "_REDRAW", -1)
    monkeypatch.setattr(markdown, "_REST", 0, raising=False)

    def draw(text, size):
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdout", out := Tty())
            view = markdown.ReplyView()
            for at in range(0, len(text), size):
                view.add(Piece(text=text[at : at + size]))
            view.close()
        return out.getvalue()

    return draw


def screen(output):
    shown = pyte.Screen(WIDTH, 1000)
    pyte.Stream(shown).feed(output.replace("\n", "\r\n"))
    cells = ((y, x, cell) for y, line in shown.buffer.items() for x, cell in line.items())
    return {(y, x): cell for y, x, cell in cells if cell.data != " "}


@pytest.mark.parametrize("seed", range(4))
def test_the_screen_ends_as_if_the_reply_was_drawn_whole(stream, seed):
    rng = random.Random(seed)
    sizes = {name: 5 if name == "paragraphs" else rng.choice([3, 90]) for name in BLOCKS}
    text = "\nThen:\n\n".join(BLOCKS[name](sizes[name]) for name in rng.sample(list(BLOCKS), 8))
    whole = Markdown(text, code_theme="ansi_dark", hyperlinks=False)
    Console(file=(out := Tty())).print(whole)
    assert screen(stream(text, rng.randrange(90, 200))) == screen(out.getvalue())


@pytest.mark.parametrize("name", ["paragraphs", "bullets", "numbers", "fence"])
def test_only_the_unfinished_block_is_drawn_again(stream, monkeypatch, name):
    sizes = []

    def counted(text, **style):
        sizes.append(len(text))
        return Markdown(text, **style)

    monkeypatch.setattr(markdown, "Markdown", counted)
    text = BLOCKS[name](450)[:80_000]
    stream(text, 500)
    assert len(text) > 5000 and max(sizes) < 2000
