"""Splits a reply, as it arrives, into reasoning, text and tool calls, and finds where it stops."""

import codecs
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bonsai_mlx.text.tools.definitions import Schema
from bonsai_mlx.text.tools.syntax import ToolSyntax
from bonsai_mlx.text.tools.written import WrittenCall

THINK, THINK_END = "<think>", "</think>"

_TAIL = 32  # More characters than any tag has.
_OPENS_A_QUOTE = re.compile(r"[\s(\[*]`")  # Any other backtick ends some code.


@dataclass(frozen=True)
class ToolCall:
    """A function that the model wants called."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{os.urandom(12).hex()}", compare=False)


@dataclass
class Parsed:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Takes one character at a time, so the way that the bytes were cut cannot matter.

    Whatever might yet turn out to be a tag or a stop string is held back. Stop strings count only
    in the text. A call that cannot be read stays text. One to a tool that was not offered is still
    a call, so that the client can tell the model, unless it looks like an example.
    """

    def __init__(
        self,
        syntax: ToolSyntax,
        stops: Sequence[str],
        tools: Mapping[str, Schema],
        *,
        may_think: bool = True,
        thinking: bool = False,
        skipped: str = "",
        repeated: str = "",
        fits: Callable[[str], bool] | None = None,
    ) -> None:
        """`skipped` are the characters to drop from the start, and `repeated` one to drop once.

        Under a grammar, `fits` says whether the grammar allows the text of a call.
        """
        self.stop: str | None = None  # The stop string that ended the reply.
        self._syntax, self._stops, self._tools, self._fits = syntax, stops, tools, fits
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._out, self._skipped, self._repeated = "", Parsed(), skipped, repeated
        self._many_newlines, self._more_newlines = "\n" * (max(map(len, stops), default=0) + 16), 0
        self._state: Callable[[], None] = (
            self._reasoning if thinking else self._opening if may_think else self._text
        )
        self._in_reasoning = thinking  # Until its closing tag, which a call may come before.
        self._previous = "\n"  # Up to two characters before those that are held.
        self._backticks, self._fenced = 0, False
        self._call_start = 0  # Where the part of the held text starts that may be a call.
        self._lead = ""  # What was held before a call.
        self._call_parts: list[str] = []  # Up to each closing tag so far.
        self._spilled: list[str] = []  # What comes between those, or the reasoning, and `_held`.
        self._calls_in_reasoning: list[ToolCall] = []
        self._afterthought: list[str] | None = None  # Text after one of those. It may be either.

    @property
    def may_think(self) -> bool:
        return self._state == self._opening

    @property
    def thinking(self) -> bool:
        reads_thoughts = self._state in (self._reasoning, self._trial_call)
        return reads_thoughts and self._afterthought is None

    @property
    def trying_a_call(self) -> bool:
        """Whether the reasoning ends with calls, which will count if the reply ends there."""
        return self._state == self._trial_call

    @property
    def interrupting(self) -> bool:
        """Whether a call's opening tag has just ended the reasoning."""
        return self._state == self._header and self._in_reasoning

    def begin_answer(self) -> None:
        """Take what comes next as it is: it opens no reasoning, and nothing is skipped."""
        self._in_reasoning = False
        self._resume()

    def feed(
        self, data: bytes, *, last: bool = False, whole: bool = False, only_reasoning: bool = False
    ) -> Parsed:
        """`whole` says that the model ended the reply itself, and was not cut off.

        With `only_reasoning`, whatever follows the end of the reasoning in `data` is dropped.
        """
        for character in self._decoder.decode(data, last):
            if character != self._repeated and (self.thinking or not only_reasoning):
                self._take(character)
            self._repeated = ""
        if last:
            self._finish(whole)
        out, self._out = self._out, Parsed()
        return out

    def _take(self, text: str) -> None:
        for character in text:
            if self.stop is not None or character in self._skipped:
                continue
            if character == "\n" and self._held.endswith(self._many_newlines):
                self._more_newlines += 1  # One more can complete no tag or stop, so only count it.
                continue
            self._skipped = ""
            self._held += "\n" * self._more_newlines + character
            self._more_newlines = 0
            self._state()

    def _all_held(self) -> str:
        """Give up all that is held back."""
        text = "".join([*self._call_parts, *self._spilled, self._held, "\n" * self._more_newlines])
        self._call_parts, self._spilled, self._held, self._more_newlines = [], [], "", 0
        return text

    def _resume(self, skipped: str = "") -> None:
        """Go on with prose, which is reasoning or text."""
        self._state = self._reasoning if self._in_reasoning else self._text
        self._skipped = skipped

    def _say(self, prose: str) -> None:
        self._previous = self._end_of(prose)
        if not self._in_reasoning:
            self._out.text += prose
        elif self._afterthought is None:
            self._out.reasoning += prose
        else:
            self._afterthought.append(prose)

    def _end_of(self, prose: str) -> str:
        """The last two characters, once this has been said too."""
        return (self._previous + prose[-2:])[-2:]

    def _release(self, tags: Sequence[str], stops: Sequence[str] = ()) -> None:
        """Say all that can be no part of a stop string, a tag, or the newlines before a tag."""
        held = self._held
        ends = [len(held[: _start_of(tag, held)].rstrip("\n")) for tag in tags]
        safe = min([len(held), *ends, *(_start_of(stop, held) for stop in stops)])
        self._held = held[safe:]
        self._say(held[:safe])

    def _spill(self) -> None:
        """Keep the held text short, since it is copied for each character."""
        if len(self._held) > 8 * _TAIL:
            self._spilled.append(self._held[:-_TAIL])
            self._held = self._held[-_TAIL:]

    # The states. Each is called when a character has joined the held text.

    def _opening(self) -> None:
        if self._held.lstrip() == THINK:
            self._held, self._in_reasoning = "", True
            self._resume("\n")
        elif not THINK.startswith(self._held.lstrip()):
            self._resume()
            self._take(self._all_held())

    def _reasoning(self) -> None:
        openings = [self._syntax.opening] if self._tools else []
        if self._held.endswith(THINK_END):
            self._end_reasoning()
        elif not self._begin_call(openings):
            self._release([THINK_END, *openings])

    def _text(self) -> None:
        self._backticks = self._backticks + 1 if self._held.endswith("`") else 0
        self._fenced ^= self._backticks == 3
        syntax = self._syntax
        openings = [tag for tag in (syntax.opening, syntax.bare_opening) if tag and self._tools]
        if matches := [stop for stop in self._stops if self._held.endswith(stop)]:
            self.stop = max(matches, key=len)
            self._say(self._all_held().removesuffix(self.stop))
        elif not self._begin_call(openings):
            self._release(openings, self._stops)

    def _after_call(self) -> None:
        """A model may close its reasoning once more after a call."""
        if self._held == THINK_END:
            self._held = ""
            self._resume("\n")
        elif not THINK_END.startswith(self._held):
            self._resume()
            self._take(self._all_held())

    def _header(self) -> None:
        """An opening tag has come. If no call follows, the model only spoke of the tag."""
        header, start = self._syntax.header, self._call_start
        if header.whole.match(self._held, start):
            self._lead, self._held = self._held[:start], self._held[start:]
            self._state = self._call
        elif not header.begun.match(self._held, start):
            self._give_up_header()

    def _call(self) -> None:
        exact = bool(self._fits)
        if self._held.endswith(self._syntax.closing):
            self._call_parts.append("".join([*self._spilled, self._held]))
            self._spilled, self._held = [], ""
            if self._syntax.closes(self._call_parts, exact=exact):
                self._say(self._read_calls(self._all_held(), whole=False))
        elif self._in_reasoning and not exact and self._held.endswith(f"\n{THINK_END}"):
            rest = self._read_calls(self._all_held().removesuffix(THINK_END), whole=True)
            self._held += rest
            self._end_reasoning()
        else:
            self._spill()

    def _trial_call(self) -> None:
        """Calls in the reasoning are only thoughts, unless the reply ends with them."""
        self._trial._take(self._held[self._call_start :])
        if self._held.endswith(THINK_END) or self._trial._out.text.strip():
            self._held = self._all_held()
            self._resume()
            self._state()
        else:
            self._spill()
            self._call_start = len(self._held)

    # What the states do.

    def _end_reasoning(self) -> None:
        self._say(self._all_held().removesuffix(THINK_END).rstrip("\n"))
        self._keep_afterthought()
        self._in_reasoning, self._previous = False, "\n"
        self._resume("\n")

    def _keep_afterthought(self) -> None:
        if thought := "".join(self._afterthought or ()):
            self._out.reasoning += f"\n{thought}"
        self._afterthought = None

    def _begin_call(self, openings: Sequence[str]) -> bool:
        """Return whether the held text ends with a tag that may begin a call there."""
        tag = next((tag for tag in openings if self._held.endswith(tag)), None)
        if not tag or not self._may_open(tag, self._held.removesuffix(tag)):
            return False
        self._call_start, self._state = len(self._held) - len(tag), self._header
        if self._in_reasoning and not self._syntax.ends_reasoning:
            self._trial = ReplyParser(self._syntax, (), self._tools, may_think=False)
            self._state = self._trial_call
        return True

    def _may_open(self, call: str, before: str) -> bool:
        """Whether a call's place is one in which it is more than quoted."""
        previous = self._end_of(before)
        if call.startswith(self._syntax.opening):
            return not _OPENS_A_QUOTE.match(previous) or bool(self._fits)
        return previous.endswith("\n") and not self._fenced

    def _give_up_header(self) -> None:
        held, past = self._all_held(), self._call_start + 1
        self._say(held[:past])
        self._resume()
        self._take(held[past:])

    def _read_calls(self, text: str, whole: bool) -> str:
        """Deliver the calls that the text begins with, and the prose between. Return the rest."""
        at, lead, exact = 0, self._lead, bool(self._fits)
        self._resume()
        while call := self._syntax.read(text, at, self._tools, whole=whole, exact=exact):
            if self._is_meant(call, text[at : call.end], lead):
                self._say(lead.rstrip("\n"))
                self._deliver(ToolCall(call.name, call.arguments))
            else:
                self._say(lead + text[at : call.end])
            following = self._syntax.header.whole.search(text, call.end)
            at = following.start() if following else len(text)
            self._take(text[call.end : at])
            if not following or self.stop is not None:
                return ""
            lead = self._all_held()
            self._resume()
        return lead + text[at:]

    def _is_meant(self, call: WrittenCall, text: str, lead: str) -> bool:
        """Whether a call that can be read is more than an example."""
        if not self._may_open(text, lead) or (self._fits and not self._fits(text)):
            return False
        opening = self._syntax.opening
        begins_a_line = self._end_of(lead).endswith("\n") and text.startswith(opening)
        set_apart = begins_a_line or text.startswith(f"{opening}\n")
        return call.name in self._tools or (set_apart and not self._fenced)

    def _deliver(self, call: ToolCall) -> None:
        if self._in_reasoning:
            self._calls_in_reasoning.append(call)
            self._afterthought = self._afterthought or []
        if not self._in_reasoning and call in self._calls_in_reasoning:
            self._calls_in_reasoning.remove(call)  # The answer only repeats it.
        else:
            self._out.tool_calls.append(call)
        self._previous = "\n"
        self._resume(" \n")
        if not self._in_reasoning:
            self._state = self._after_call

    def _finish(self, whole: bool) -> None:
        if self.may_think:
            self._resume()
            self._take(self._all_held())
        if self._state == self._call and (rest := self._read_calls(self._all_held(), whole)):
            self._out.text += rest.lstrip("\n") if self._in_reasoning else rest
        rest = self._all_held()
        if self.trying_a_call and whole:
            found = self._trial.feed(b"", last=True, whole=True)
            if found.tool_calls and not found.text.strip():
                self._out.tool_calls += found.tool_calls
                return
        self._say(rest.rstrip("\n") if self._in_reasoning else rest)
        if whole and self._afterthought:  # No closing tag came, so the call ended the reasoning.
            answer, self._afterthought = "".join(self._afterthought), None
            self._tools = {}  # Its calls have been found.
            self.begin_answer()
            self._take(answer)
            self._say(self._all_held())
        self._keep_afterthought()


def _start_of(tag: str, text: str) -> int:
    """Where the longest end of the text starts that could grow into the tag."""
    first = max(0, len(text) - len(tag))
    return next(at for at in range(first, len(text) + 1) if tag.startswith(text[at:]))
