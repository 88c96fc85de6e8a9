"""LaTeX in a reply: where a formula begins and ends, and its MathML, which browsers draw."""

import html
import re
from xml.etree.ElementTree import tostring

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

MAX_FORMULA = 2000  # Characters.

# A formula cannot hold its own delimiters, so an opening that is never closed is soon given up.
_DISPLAY = r"\$\$(?P<dollars>(?:\\.|[^$\\])+)\$\$|\\\[(?P<brackets>(?:\\[^][]|[^\\])+)\\\]"
_INLINE = (
    r"\\\((?P<parentheses>(?:\\[^()]|[^\\])+)\\\)"
    # Prices and shell variables differ from $x$ and $ x $ in their spaces and in what follows.
    r"|\$(?P<dollar>[^\s$`](?:[^$`\n]*[^\s$`])?| [^$`\n]+ )\$(?![A-Za-z0-9{(])"
)
_FORMULA = re.compile(f"{_DISPLAY}|{_INLINE}", re.DOTALL)
# Definitions of macros, whose expansion could take without end.
_MACRO = re.compile(r"\\(?:def|let|(?:re)?new(?:command|environment)|Declare)")
_LAYOUT = {
    "accent", "accentunder", "columnalign", "depth", "display", "displaystyle", "fence", "form",
    "linethickness", "lspace", "mathvariant", "maxsize", "minsize", "movablelimits", "notation",
    "rspace", "scriptlevel", "separator", "stretchy", "width",
}  # fmt: skip


def formulas(parser: MarkdownIt) -> None:
    """A markdown-it plugin that renders LaTeX formulas as MathML."""
    parser.block.ruler.before("fence", "formula", _block, {"alt": ["paragraph"]})
    parser.inline.ruler.before("escape", "formula", _inline)


def _block(state: StateBlock, line: int, last: int, silent: bool) -> bool:
    """Parse a display formula, before its lines are mistaken for a list or a heading's rule."""
    start = state.bMarks[line] + state.tShift[line]
    found = _FORMULA.match(state.src, start, start + MAX_FORMULA)
    if not found or not _is_display(found) or "\n\n" in found[0]:
        return False
    end = line + found[0].count("\n") + 1
    if end > last or state.src[found.end() : state.eMarks[end - 1]].strip():
        return False
    if not silent:
        # Read again by lines, which leaves out the marks of a quotation around it.
        source = state.getLines(line, end, state.blkIndent, False).strip()
        token = state.push("html_block", "", 0)
        token.content, token.map = f"<p>{_mathml(source, source[2:-2], 'block')}</p>", [line, end]
        state.line = end
    return True


def _inline(state: StateInline, silent: bool) -> bool:
    found = _FORMULA.match(state.src, state.pos, min(state.posMax, state.pos + MAX_FORMULA))
    if not found:
        return False
    if not silent:
        latex, display = found[found.lastindex or 0], "block" if _is_display(found) else "inline"
        state.push("html_inline", "", 0).content = _mathml(found[0], latex, display)
    state.pos = found.end()
    return True


def _is_display(found: re.Match[str]) -> bool:
    return found.lastgroup in ("dollars", "brackets")


def _mathml(source: str, latex: str, display: str) -> str:
    """Convert LaTeX to MathML, or return the escaped `source` if it cannot be drawn."""
    if _MACRO.search(latex):
        return html.escape(source)
    try:
        formula = convert_to_element(latex, display=display)
    except Exception:  # The converter's errors have no common class.
        return html.escape(source)
    # The library's own writer would let \text{<b>} through as markup, and \href as a link.
    for element in formula.iter():
        element.text = html.unescape(element.text or "")
        element.attrib = {name: value for name, value in element.items() if name in _LAYOUT}
        if element.tag == "mi" and len(element.text) > 1:
            element.set("class", "function")  # Browsers would set "n log n" with no spaces.
        elif element.get("notation") == "box":  # Only some browsers would draw it.
            element.tag, element.attrib = "mrow", {"class": "boxed"}
    return tostring(formula, encoding="unicode", short_empty_elements=False)
