"""What the parsers of calls share: the outer tags, and the pattern of a call's beginning."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

OPENING, CLOSING = "<tool_call>", "</tool_call>"
GAP = r"\s{0,15}"  # Between the tags that begin a call. Prose is held back meanwhile.


class ParsedCall(NamedTuple):
    """A call that was found in a reply's text."""

    name: str
    arguments: dict[str, Any]
    end: int  # Where it ends in the text that was read.


class CallHeader:
    """The text that tells a call from a mention of its tags, in any of several forms.

    A form is a list of regexes, each for one character or for one run of characters.
    """

    def __init__(self, *forms: Sequence[str]) -> None:
        self.whole = re.compile("|".join(map("".join, forms)))
        # Matches as long as more text could still complete it.
        self.begun = re.compile(
            "|".join("".join(rf"(?:{part}|\Z)" for part in form) for form in forms)
        )


def letters(text: str) -> list[str]:
    """Literal text as part of a `CallHeader`'s form."""
    return list(map(re.escape, text))
