"""The HTML that a reply becomes, as another parser reads it."""

import random
from html.parser import HTMLParser

import pytest

from bonsai_mlx.server.page.markdown import MAX_COLOURED, MAX_MARKDOWN, blocks
from tests.server.hostile import HOSTILE

ATTRIBUTES = {
    "a": {"href", "title", "target", "rel"},
    "ol": {"start"},
    **dict.fromkeys(["code", "span", "p", "th", "td"], frozenset({"class"})),
    **dict.fromkeys(["ul", "li", "em", "strong", "s", "pre", "blockquote", "br", "hr"], ()),
    **dict.fromkeys(["h1", "h2", "h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr"], ()),
}


class Read(HTMLParser):
    def __init__(self, markdown):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed("".join(block["html"] for block in blocks(markdown)))
        self.tags, self.text = [tag for tag, _ in self.elements], self.text.strip()

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_no_mixture_of_hostile_text_becomes_markup_of_its_own():
    rng, glue = random.Random(0), ["", "\n", "\n\n", "\n> ", "\n- ", "|", "`", "$", "*", "\ud800"]
    mixtures = [
        "".join(part[rng.randrange(3) :] + rng.choice(glue) for part in rng.sample(HOSTILE, 3))
        for _ in range(300)
    ]
    seen = set()
    for text in HOSTILE + mixtures:
        for tag, attributes in Read(text).elements:
            seen.add(tag)
            if tag.startswith("m"):
                assert tag not in ("meta", "map", "marquee")
                assert not any(name.startswith(("on", "href", "style")) for name in attributes)
                assert attributes.get("class") in (None, "function", "boxed")
            else:
                assert set(attributes) <= set(ATTRIBUTES[tag]), text
            if address := attributes.get("href"):
                assert address.startswith(("http://", "mailto:")), text
    assert seen >= {"a", "code", "span", "mtext"}


def test_a_picture_is_a_link_and_a_bare_address_is_one_but_a_file_s_name_is_not():
    read = Read("![An oak](https://trees.invalid/oak.png) https://trees.invalid/elm, main.py")
    links = [attributes["href"] for tag, attributes in read.elements if tag == "a"]
    assert links == ["https://trees.invalid/oak.png", "https://trees.invalid/elm"]
    assert read.text == "Image: An oak https://trees.invalid/elm, main.py"


def test_each_block_names_its_first_line():
    text = "# Oak\n\n- a\n\n- b\n\n```\n\n```\n$$\nx\n$$\nend"
    assert [block["line"] for block in blocks(text)] == [0, 2, 6, 9, 12]


@pytest.mark.parametrize(
    ("text", "display"),
    [
        ("so $x^2$.", "inline"),
        ("so $ x^2 $.", "inline"),
        (r"so \(x^2\).", "inline"),
        ("so $$x^2$$.", "block"),
        ("so\n$$\nx^2\n=\n- y\n$$", "block"),
        ("> \\[\n> x^2\n> \\]", "block"),
        ("- so\n  $$\n  x^2\n  $$", "block"),
    ],
)
def test_a_formula_is_found_however_the_model_marks_it(text, display):
    read = Read(text)
    assert ("math", {"display": display}) in read.elements
    assert "msup" in read.tags and not set(read.text) & set("$\\>")


@pytest.mark.parametrize(
    "text",
    [
        "It costs $5 or $10, and $5-$8 in all.",
        "Set $HOME and $PATH, or $HOME/$USER.",
        r"$x^$ and $\newcommand{\a}{\a\a}\a$",
    ],
)
def test_prices_variables_and_formulas_that_cannot_be_drawn_stay_as_written(text):
    assert Read(text).text == text


def test_code_keeps_its_text_whether_or_not_it_is_coloured():
    short = "\nif a < b:\n\tprint('$x$ & y')\n"
    long = short * (MAX_COLOURED // len(short) + 1)
    for language, code in (("py", short), ("nonesuch", short), ("py", long)):
        read = Read(f"a\n```{language}\n{code}```\nb")
        assert read.text == f"a\n{code}\nb"
        assert ("span" in read.tags) == (language == "py" and code is short)


def test_a_text_over_the_limit_is_shown_whole_and_plain():
    text = "*<b>*" * (MAX_MARKDOWN // 5 + 1)
    read = Read(text)
    assert (read.tags, read.text) == (["p"], text)
