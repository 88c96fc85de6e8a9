"""The reply parser, which splits a stream into reasoning, text and tool calls, and applies stops.

It is a state machine that takes one character at a time, so the way in which the stream was cut
into tokens cannot matter. Text that may yet become a tag or a stop string is held back.

    start       before the first word, where <think> may open the reasoning
    reasoning   until </think>
    text        the answer; only here do stop strings count
    header      after an opening tag, until the text shows a real call or a mere mention
    call        until the call's end
    after_call  where a stray </think> is dropped
    trial_call  a JSON call in the reasoning, which counts only if the reply ends with it

An XML call may interrupt the reasoning. Prose after such a call is an *afterthought*: reasoning if
a </think> follows, and otherwise the answer. A call that cannot be parsed stays text.
"""

import codecs
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bonsai_mlx.text.held_text import HeldText
from bonsai_mlx.text.thinking import THINK, THINK_END
from bonsai_mlx.text.tools.definitions import Schema
from bonsai_mlx.text.tools.syntax import ToolSyntax

_LOOKBACK = 320  # Characters in the longest stop string, or in the longest header of a call.
_OPENS_A_QUOTE = re.compile(r"[\s(\[*]`")  # Any other backtick closes inline code.


@dataclass(frozen=True)
class ToolCall:
    """A function that the model wants called."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{os.urandom(12).hex()}", compare=False)


@dataclass
class Parsed:
    """What some bytes of a reply added to each of its parts."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """The parser of one reply."""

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
        allows_call: Callable[[str], bool] | None = None,
    ) -> None:
        """`allows_call`, given under a grammar, says whether that grammar allows a call's text.

        Leading characters that are in `skipped` are dropped. So is the first character if it is
        `repeated`: the space that was cut from a continued message, for the model to write again.
        """
        self.stop: str | None = None  # The stop string that ended the reply.
        self._syntax, self._stops, self._tools = syntax, stops, tools
        self._allows_call = allows_call
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._out, self._repeated = HeldText(_LOOKBACK), Parsed(), repeated
        self._in_reasoning = thinking  # True until </think>, even during a call.
        self._skipped = skipped
        first_state = self._start if may_think else self._text
        self._state: Callable[[], None] = self._reasoning if thinking else first_state
        self._last_emitted = "\n"  # The last two characters that were passed on.
        self._backticks, self._fenced = 0, False  # For Markdown's code fences.
        self._before_call = ""  # Prose that was still held when a call's opening tag came.
        self._call_parts: list[str] = []  # The call's text, cut after each closing tag.
        self._calls_in_reasoning: list[ToolCall] = []
        self._afterthought: list[str] | None = None

    @property
    def may_think(self) -> bool:
        """Whether the reply could still open its reasoning."""
        return self._state == self._start

    @property
    def thinking(self) -> bool:
        return self._state in (self._reasoning, self._trial_call) and self._afterthought is None

    @property
    def trying_a_call(self) -> bool:
        """Whether the reasoning ends with calls, which will count if the reply ends there."""
        return self._state == self._trial_call

    @property
    def interrupting(self) -> bool:
        """Whether a call's opening tag has just interrupted the reasoning."""
        return self._state == self._header and self._in_reasoning

    def begin_answer(self) -> None:
        """Take what comes next as the answer, with nothing skipped."""
        self._in_reasoning = False
        self._resume()

    def feed(
        self, data: bytes, *, last: bool = False, whole: bool = False, only_reasoning: bool = False
    ) -> Parsed:
        """Parse the next bytes. `whole` says that the model ended the reply, and was not cut off.

        With `only_reasoning`, whatever follows the end of the reasoning in `data` is dropped.
        """
        for character in self._decoder.decode(data, last):
            if character != self._repeated and (self.thinking or not only_reasoning):
                self._read(character)
            self._repeated = ""
        if last:
            self._finish(whole)
        out, self._out = self._out, Parsed()
        return out

    def _read(self, text: str) -> None:
        for character in text:
            if self.stop is None and character not in self._skipped:
                self._skipped = ""
                self._held.add(character)
                self._state()

    def _resume(self, skipped: str = "") -> None:
        """Go back to prose, which is reasoning or text."""
        self._state = self._reasoning if self._in_reasoning else self._text
        self._skipped = skipped

    def _reread_as_prose(self) -> None:
        self._resume()
        self._read(self._held.take_all())

    def _emit(self, prose: str) -> None:
        self._last_emitted = self._last_two(prose)
        if not self._in_reasoning:
            self._out.text += prose
        elif self._afterthought is None:
            self._out.reasoning += prose
        else:
            self._afterthought.append(prose)

    def _last_two(self, prose: str) -> str:
        """What `_last_emitted` will be once this prose has been passed on."""
        return (self._last_emitted + prose[-2:])[-2:]

    # The states. Each is called when a character has joined the held text.

    def _start(self) -> None:
        if self._held.tail.lstrip() == THINK:
            self._held.take_all()
            self._in_reasoning = True
            self._resume("\n")
        elif not THINK.startswith(self._held.tail.lstrip()):
            self._reread_as_prose()

    def _reasoning(self) -> None:
        openings = [self._syntax.opening] if self._tools else []
        if self._held.tail.endswith(THINK_END):
            self._end_reasoning(self._held.take_all().removesuffix(THINK_END))
        elif not self._begin_call(openings):
            self._emit(self._held.take_safe([THINK_END, *openings]))

    def _text(self) -> None:
        self._backticks = self._backticks + 1 if self._held.tail.endswith("`") else 0
        if self._backticks == 3:
            self._fenced = not self._fenced
        openings = self._syntax.openings if self._tools else []
        if matches := [stop for stop in self._stops if self._held.tail.endswith(stop)]:
            self.stop = max(matches, key=len)
            self._emit(self._held.take_all().removesuffix(self.stop))
        elif not self._begin_call(openings):
            self._emit(self._held.take_safe(openings, self._stops))

    def _header(self) -> None:
        if self._syntax.header.whole.match(self._held.tail):
            self._state = self._call
        elif not self._syntax.header.begun.match(self._held.tail):  # The tag was only mentioned.
            mention = self._held.take_all()
            self._emit(self._before_call + mention[0])
            self._resume()
            self._read(mention[1:])

    def _call(self) -> None:
        exact = self._allows_call is not None
        if self._held.tail.endswith(self._syntax.closing):
            self._call_parts.append(self._held.take_all())
            if self._syntax.closes(self._call_parts, exact=exact):
                self._emit(self._parse_calls(whole=False))
        elif self._in_reasoning and not exact and self._held.tail.endswith(f"\n{THINK_END}"):
            self._call_parts.append(self._held.take_all().removesuffix(THINK_END))
            unparsed = self._parse_calls(whole=True)
            self._end_reasoning(self._held.take_all() + unparsed)

    def _after_call(self) -> None:
        if self._held.tail == THINK_END:
            self._held.take_all()
            self._resume("\n")
        elif not THINK_END.startswith(self._held.tail):
            self._reread_as_prose()

    def _trial_call(self) -> None:
        self._trial._read(self._held.tail[-1])
        if self._held.tail.endswith(THINK_END) or self._trial._out.text.strip():
            self._emit(self._before_call)  # The calls were only part of the reasoning.
            self._resume()
            self._state()

    # The transitions between them.

    def _end_reasoning(self, last_thought: str) -> None:
        self._emit(last_thought.rstrip("\n"))
        self._move_afterthought_to_reasoning()
        self._in_reasoning, self._last_emitted = False, "\n"
        self._resume("\n")

    def _move_afterthought_to_reasoning(self) -> None:
        if thought := "".join(self._afterthought or ()):
            self._out.reasoning += f"\n{thought}"
        self._afterthought = None

    def _begin_call(self, openings: Sequence[str]) -> bool:
        """Leave the prose if the held text ends with a tag that may begin a call."""
        tag = next((tag for tag in openings if self._held.tail.endswith(tag)), None)
        if not tag or self._is_quoted(tag, self._held.tail.removesuffix(tag)):
            return False
        self._before_call, self._state = self._held.take_all().removesuffix(tag), self._header
        self._held.add(tag)
        if self._in_reasoning and not self._syntax.ends_reasoning:
            self._trial = ReplyParser(self._syntax, (), self._tools, may_think=False)
            self._trial._read(tag)
            self._state = self._trial_call
        return True

    def _is_quoted(self, call: str, before: str) -> bool:
        """Whether a call is in inline code or, if it has no opening tag, mid-line or fenced."""
        previous = self._last_two(before)
        if call.startswith(self._syntax.opening):
            return self._allows_call is None and bool(_OPENS_A_QUOTE.match(previous))
        return self._fenced or not previous.endswith("\n")

    def _parse_calls(self, whole: bool) -> str:
        """Pass on the calls that were held, and the prose between them. Return what is left."""
        text = "".join(self._call_parts) + self._held.take_all()
        at, before, self._call_parts = 0, self._before_call, []
        exact = self._allows_call is not None
        self._resume()
        while call := self._syntax.parse(text, at, self._tools, whole=whole, exact=exact):
            if self._is_real_call(call.name, text[at : call.end], before):
                self._emit(before.rstrip("\n"))
                self._emit_call(ToolCall(call.name, call.arguments))
            else:
                self._emit(before + text[at : call.end])
            following = self._syntax.header.whole.search(text, call.end)
            at = following.start() if following else len(text)
            self._read(text[call.end : at])
            if not following or self.stop is not None:
                return ""
            before = self._take_unemitted()
            self._resume()
        return before + text[at:]

    def _take_unemitted(self) -> str:
        """All that has not been passed on, in any state but `_call`."""
        in_a_call = self._state in (self._header, self._trial_call)
        return (self._before_call if in_a_call else "") + self._held.take_all()

    def _is_real_call(self, name: str, call: str, before: str) -> bool:
        """Whether a call is more than an example.

        A call to a tool that was not offered can count too, so that the client can refuse it.
        """
        if self._is_quoted(call, before) or (self._allows_call and not self._allows_call(call)):
            return False
        opening = self._syntax.opening
        begins_a_line = self._last_two(before).endswith("\n") and call.startswith(opening)
        is_set_apart = begins_a_line or call.startswith(f"{opening}\n")
        return name in self._tools or (is_set_apart and not self._fenced)

    def _emit_call(self, call: ToolCall) -> None:
        self._last_emitted = "\n"
        self._resume(" \n")
        if self._in_reasoning:
            self._calls_in_reasoning.append(call)
            self._afterthought = self._afterthought or []
        else:
            self._state = self._after_call
            if call in self._calls_in_reasoning:  # The answer only repeats it.
                self._calls_in_reasoning.remove(call)
                return
        self._out.tool_calls.append(call)

    def _finish(self, whole: bool) -> None:
        if self.may_think:
            self._reread_as_prose()
        if self._state == self._call and (unparsed := self._parse_calls(whole)):
            self._out.text += unparsed.lstrip("\n") if self._in_reasoning else unparsed
        if self.trying_a_call and whole:
            trial = self._trial.feed(b"", last=True, whole=True)
            if trial.tool_calls and not trial.text.strip():
                self._out.tool_calls += trial.tool_calls
                return
        rest = self._take_unemitted()
        self._emit(rest.rstrip("\n") if self._in_reasoning else rest)
        if whole and self._afterthought:  # No </think> came, so it is the answer.
            self._held.add("".join(self._afterthought))
            self._afterthought, self._tools, self._in_reasoning = None, {}, False
            self._reread_as_prose()
            self._emit(self._held.take_all())
        self._move_afterthought_to_reasoning()
