"""A model's Markdown as HTML for the chat page. Every tag is ours: the model's own stay text."""

import html
import re
from collections.abc import Iterator, Sequence
from functools import cache

import pygments
from linkify_it import LinkifyIt  # type: ignore[import-untyped]
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name

from bonsai_mlx.server.page.formulas import formulas

MAX_MARKDOWN = 200_000  # Characters. A longer text is shown plain.
MAX_COLOURED, MAX_COLOURED_LINE = 20_000, 500  # Some lexers cost the square of their input.

_LANGUAGES = (
    "bash", "c", "console", "cpp", "csharp", "css", "diff", "docker", "go", "haskell", "html",
    "ini", "java", "javascript", "json", "jsx", "kotlin", "lua", "make", "php", "powershell",
    "python", "r", "ruby", "rust", "sql", "swift", "toml", "tsx", "typescript", "xml", "yaml",
)  # fmt: skip


def blocks(text: str) -> Iterator[dict[str, object]]:
    """Render Markdown, and yield the `html` and first `line` of each top-level block.

    With the line, the page can have a growing reply rendered again from its last block on.
    """
    if len(text) > MAX_MARKDOWN:
        yield {"line": 0, "html": f'<p class="plain">{html.escape(text)}</p>'}
        return
    parser, block = _parser(), list[Token]()
    for token in parser.parse(text):
        block.append(token)
        if token.level == 0 and token.nesting <= 0:
            rendered = parser.renderer.render(block, parser.options, {})
            yield {"line": block[0].map[0] if block[0].map else 0, "html": rendered}
            block = []


class _MarkdownParser(MarkdownIt):
    """A parser that makes links only of web and mail addresses."""

    def validateLink(self, url: str) -> bool:  # noqa: N802
        return bool(re.match(r"(?i)https?://|mailto:", url))


class _Renderer(RendererHTML):
    """A renderer whose links, images and table cells suit the page's content policy."""

    def link_open(
        self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType
    ) -> str:
        return _link(tokens[idx].attrs["href"])

    def image(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """Render an image as a link: fetching it would leak what a reply had put in the URL."""
        label = f"Image: {html.escape(tokens[idx].content)}".removesuffix(": ")
        return f"{_link(tokens[idx].attrs['src'])}{label}</a>"

    def td_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """Align a cell by class, since the content policy allows no style attribute."""
        side = str(tokens[idx].attrs.get("style", "left")).removeprefix("text-align:")
        return f'<{tokens[idx].tag} class="{side}">'

    th_open = td_open


def _link(url: object) -> str:
    address = html.escape(str(url))
    return f'<a href="{address}" title="{address}" target="_blank" rel="noreferrer">'


def _highlight(code: str, language: str, _attributes: str) -> str:
    """Highlight code as HTML, or return "" to have the parser escape it instead."""
    lexer = _lexers().get(language.lower())
    if not lexer or len(code) > MAX_COLOURED or max(map(len, code.split("\n"))) > MAX_COLOURED_LINE:
        return ""
    return pygments.highlight(code, lexer, HtmlFormatter(nowrap=True))


@cache
def _lexers() -> dict[str, Lexer]:
    lexers = [get_lexer_by_name(name, stripnl=False, startinline=True) for name in _LANGUAGES]
    return {alias: lexer for lexer in lexers for alias in lexer.aliases}


@cache
def _parser() -> MarkdownIt:
    options = {"html": False, "breaks": True, "linkify": True, "maxNesting": 40}
    parser = _MarkdownParser(
        "js-default", options | {"highlight": _highlight}, renderer_cls=_Renderer
    )
    parser.linkify = LinkifyIt(options={"fuzzy_link": False})  # Or main.py would be an address.
    return parser.use(formulas)
