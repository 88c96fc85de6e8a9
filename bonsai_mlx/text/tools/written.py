"""A tool call as a model wrote it, and the pattern by which a stream shows that one begins."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

OPENING, CLOSING = "<tool_call>", "</tool_call>"
GAP = r"\s{0,15}"  # Between the tags that begin a call. It is bounded, since prose waits on it.


class WrittenCall(NamedTuple):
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
