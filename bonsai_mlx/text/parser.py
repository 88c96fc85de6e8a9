"""Splits a reply, as it arrives, into reasoning, text and tool calls, and finds where it stops."""

import codecs
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from bonsai_mlx.text.syntax import ToolSyntax, Unfinished
from bonsai_mlx.text.tools import Schema

THINK, THINK_END = "<think>", "</think>"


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
    in the text. A call that is malformed, or to a tool that was not offered, stays text.
    """

    def __init__(
        self,
        syntax: ToolSyntax,
        stops: Sequence[str],
        tools: Mapping[str, Schema],
        *,
        may_think: bool = True,
        thinking: bool = False,
        skip_newlines: bool = False,
    ) -> None:
        self.stop: str | None = None  # The stop string that ended the reply.
        self._syntax, self._stops, self._tools = syntax, stops, tools
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._out = "", Parsed()
        self._many_newlines, self._more_newlines = "\n" * (max(map(len, stops), default=0) + 16), 0
        # Characters to drop from the start of this part.
        self._skipped = "\n" if thinking or skip_newlines else ""
        self._state: Callable[[], None] = (
            self._reasoning if thinking else self._opening if may_think else self._text
        )

    @property
    def may_think(self) -> bool:
        return self._state == self._opening

    @property
    def thinking(self) -> bool:
        return self._state in (self._reasoning, self._call_in_reasoning)

    @property
    def interrupting(self) -> bool:
        """Whether a call's opening tag has just ended the reasoning."""
        return self._state == self._interruption

    def begin_answer(self) -> None:
        """Take what comes next as it is: it opens no reasoning, and no newline is dropped."""
        self._enter(self._text)

    def feed(
        self, data: bytes, *, last: bool = False, whole: bool = False, only_reasoning: bool = False
    ) -> Parsed:
        """`whole` says that the model ended the reply itself, and was not cut off.

        With `only_reasoning`, whatever follows the end of the reasoning in `data` is dropped.
        """
        for character in self._decoder.decode(data, last):
            if self.thinking or not only_reasoning:
                self._take(character)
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
            self._hold(character)
            self._state()

    def _hold(self, text: str) -> None:
        self._held += "\n" * self._more_newlines + text
        self._more_newlines = 0

    def _enter(self, state: Callable[[], None], skipped: str = "") -> None:
        self._state, self._skipped, self._held = state, skipped, ""

    def _reread_as_text(self) -> None:
        held = self._held
        self._enter(self._text)
        self._take(held)

    def _opening(self) -> None:
        if self._held.lstrip() == THINK:
            self._enter(self._reasoning, "\n")
        elif not THINK.startswith(self._held.lstrip()):
            self._reread_as_text()

    def _reasoning(self) -> None:
        if self._held.endswith(THINK_END):
            self._enter(self._text, "\n")
        elif self._tools and self._held.endswith(self._syntax.opening):
            ends = self._syntax.interruption
            self._state = self._interruption if ends else self._call_in_reasoning
        else:
            tags = (THINK_END, self._syntax.opening) if self._tools else (THINK_END,)
            self._out.reasoning += self._release(min(self._before(tag, "\n") for tag in tags))

    def _interruption(self) -> None:
        """If no call follows the tag, then the model was only thinking about it."""
        before, tag, after = self._held.partition(self._syntax.opening)
        if after.lstrip() == self._syntax.interruption:
            self._state = self._call
        elif not str(self._syntax.interruption).startswith(after.lstrip()):
            self._out.reasoning += before + tag
            self._enter(self._reasoning)
            self._take(after)

    def _call_in_reasoning(self) -> None:
        """It is only a thought, unless the reply ends with the reasoning still open."""
        if self._held.endswith(THINK_END):
            self._out.reasoning += self._held.removesuffix(THINK_END).rstrip("\n")
            self._enter(self._text, "\n")

    def _text(self) -> None:
        held, opening = self._held, self._syntax.opening
        if matches := [stop for stop in self._stops if held.endswith(stop)]:
            self.stop = max(matches, key=len)
            self._out.text += held.removesuffix(self.stop)
            self._held = ""
        elif self._tools and held.endswith(opening):
            self._out.text += self._release(len(held.removesuffix(opening).rstrip("\n")))
            self._state = self._call
        else:
            safe = self._before(opening, "\n") if self._tools else len(held)
            self._out.text += self._release(min([safe, *map(self._before, self._stops)]))

    def _call(self) -> None:
        if self._held.endswith(self._syntax.closing):
            with suppress(Unfinished):
                self._end_call()

    def _end_call(self) -> None:
        syntax = self._syntax
        inside = self._held.lstrip("\n").removeprefix(syntax.opening).removesuffix(syntax.closing)
        call = syntax.parse(inside)
        if call and call[0] in self._tools:
            name, arguments = call
            self._out.tool_calls.append(ToolCall(name, syntax.typed(arguments, self._tools[name])))
            self._enter(self._text, " \n")
        else:
            self._out.text += self._held
            self._enter(self._text)

    def _finish(self, whole: bool) -> None:
        self._hold("")
        if self.may_think:
            self._reread_as_text()
            self._hold("")
        if whole and self._state == self._call:  # Models forget the closing tag.
            with suppress(Unfinished):
                self._end_call()
        if whole and self._state == self._call_in_reasoning:
            alone = ReplyParser(self._syntax, (), self._tools, may_think=False)
            found = alone.feed(self._held.encode(), last=True, whole=True)
            if not found.text.strip():
                self._out.tool_calls += found.tool_calls
                self._held = ""
        if self.thinking or self.interrupting:
            self._out.reasoning += self._held.rstrip("\n")
        else:
            self._out.text += self._held
        self._held = ""

    def _before(self, tag: str, padding: str = "") -> int:
        """Return how much of the held text can be no part of `tag`, or of padding before it."""
        held = self._held
        start = next(
            at
            for at in range(max(0, len(held) - len(tag)), len(held) + 1)
            if tag.startswith(held[at:])
        )
        return len(held[:start].rstrip(padding))

    def _release(self, count: int) -> str:
        released, self._held = self._held[:count], self._held[count:]
        return released
