"""HTML for Jupyter. Every string is escaped, since models and users write them."""

from html import escape

_CARD = "border-left:3px solid #4a9d5b;padding:2px 10px;margin:4px 0"


def card(title: str, body: str, note: str, aside: str = "") -> str:
    """Return a box with a bold title, a faint aside, a body and a footnote. Any may be empty."""
    parts = [
        (title, "font-weight:600"),
        (aside, "opacity:.6;font-style:italic"),
        (body, ""),
        (note, "opacity:.6;font-size:85%"),
    ]
    row = '<div style="white-space:pre-wrap;{}">{}</div>'
    rows = "".join(row.format(css, escape(text)) for text, css in parts if text)
    return f'<div style="{_CARD}">{rows}</div>'
