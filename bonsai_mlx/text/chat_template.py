"""Turns messages into a prompt, with the model's own chat template."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from bonsai_mlx.base.checks import check_depth, check_text
from bonsai_mlx.base.errors import BonsaiError, ContextLengthError, InputError
from bonsai_mlx.text import sandbox
from bonsai_mlx.text.messages import Message, broken_off
from bonsai_mlx.text.parser import THINK
from bonsai_mlx.text.restating import (
    ASIDE,
    in_plain_turns,
    with_one_system_message,
    with_reminders_as_asides,
)
from bonsai_mlx.text.thinking import EFFORTS, nearest_effort
from bonsai_mlx.text.tokenizer import Tokenizer
from bonsai_mlx.text.tools.syntax import syntax_of

# Far beyond any context, and far within the sandbox's limits, which are for a template's faults.
MAX_MESSAGES, MAX_CHARACTERS = 10_000, 8_000_000

# Qwen's templates take a user's message in these tags for no new question. They are put around an
# aside, and taken out of the prompt again. No valid text holds a lone surrogate.
_DISGUISE = ("<tool_response>\ud801", "\ud801</tool_response>")


class Continuation(NamedTuple):
    """A prompt that ends within the assistant's last message."""

    text: str
    in_reasoning: bool
    repeated: str  # The end of the message, which the prompt lacks and the reply may repeat.


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.source = tokenizer.vocabulary.chat_template
        self.tool_syntax = syntax_of(self.source)

    @cached_property
    def can_think(self) -> bool:
        """By a switch, or always. Bonsai's template closes the block, and SmolLM2's has none."""
        if "enable_thinking" in (self.source or ""):
            return True
        return self._greeting().rstrip().endswith(THINK)

    def effort(self, wanted: str) -> dict[str, str]:
        """The variable that asks for the nearest level that this template takes, if it has any."""
        return {"reasoning_effort": nearest_effort(wanted, self._efforts)} if self._efforts else {}

    @cached_property
    def _efforts(self) -> list[str]:
        if "reasoning_effort" not in (self.source or ""):
            return []
        return [e for e in EFFORTS[1:] if self._greeting(reasoning_effort=e, enable_thinking=True)]

    def _greeting(self, **own: object) -> str:
        """A trial of the template, which gives nothing if it fails."""
        with suppress(BonsaiError):
            return self.render([{"role": "user", "content": "Hi"}], own=own)
        return ""

    def continued(
        self, messages: Sequence[Message], tools: Sequence[Message], own: Mapping[str, Any]
    ) -> Continuation:
        """Render up to where the last message breaks off, in its text or else in its reasoning."""
        if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
            raise InputError("To be continued, the last message must be the assistant's text.")
        last, in_reasoning = broken_off(messages[-1])
        tag = f"{secrets.token_hex(8)}END"
        for key in ["reasoning_content"] * in_reasoning + ["content"]:
            marked = [*messages[:-1], last | {key: f"{last[key]}{tag} "}]
            before, found, after = self.render(marked, tools, own, new_turn=False).rpartition(tag)
            if found:
                # A token begins with its space. So where a template trims, as it will have done in
                # training, a last space is left for the model to write again.
                repeated = " " if before.endswith(" ") and not after.startswith(" ") else ""
                return Continuation(before.removesuffix(repeated), key != "content", repeated)
        raise InputError("This model's chat template drops the message to be continued.")

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] = (),
        own: Mapping[str, Any] | None = None,
        *,
        new_turn: bool = True,
    ) -> str:
        """Return a prompt whose only unshielded markers are the template's own.

        `own` holds the template's own variables, such as `enable_thinking`.
        """
        if self.source is None:
            raise InputError("This model has no chat template. Use --raw to continue plain text.")
        if "tools" not in self.source and (tools or any("tool_calls" in m for m in messages)):
            raise InputError("This model's chat template has no place for tools.")
        check_depth([*messages, *tools, own], "A message or tool")
        shown = with_reminders_as_asides(list(map(self._with_calls_shown, messages)))
        write = partial(self._rendered, tools=tools, own=own or {}, new_turn=new_turn)
        return _with_every_message(shown, write)

    def _with_calls_shown(self, message: Message) -> Message:
        def shown(call: Message) -> Message:
            arguments = self.tool_syntax.for_template(call["function"]["arguments"])
            return call | {"function": call["function"] | {"arguments": arguments}}

        calls = message.get("tool_calls")
        return message | {"tool_calls": list(map(shown, calls))} if calls else message

    def _rendered(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message],
        own: Mapping[str, Any],
        new_turn: bool,
    ) -> str:
        vocabulary = self._tokenizer.vocabulary
        variables = {
            **self._shielded(own),
            "messages": list(map(_disguised, self._shielded(messages))),
            "tools": self._shielded(tools) or None,
            "add_generation_prompt": new_turn,
            "bos_token": "" if vocabulary.bos_id is None else vocabulary.tokens[vocabulary.bos_id],
            "eos_token": "".join(vocabulary.tokens[index] for index in vocabulary.end_ids[:1]),
        }
        if len(messages) > MAX_MESSAGES or len(repr(variables)) > MAX_CHARACTERS:
            raise ContextLengthError(
                f"A prompt may have {MAX_MESSAGES:,} messages and {MAX_CHARACTERS:,} characters."
            )
        return re.sub("|".join(_DISGUISE), "", sandbox.render(self.source or "", variables))

    def _shielded(self, value: object) -> Any:
        match value:
            case str():
                return self._tokenizer.shield(check_text(value, "A message or tool"))
            case Mapping():
                return {self._shielded(str(k)): self._shielded(v) for k, v in value.items()}
            case list() | tuple():
                return [self._shielded(item) for item in value]
            case int() | float() | None:
                return value
        raise InputError(f"A message or tool holds a {type(value).__name__}, which is not JSON.")


def _with_every_message(messages: list[Message], write: Callable[[list[Message]], str]) -> str:
    """Render the messages as they are, or else in the first plainer form that loses none."""
    refusals: list[InputError] = []
    lost: list[int] = []

    def forms() -> Iterator[list[Message]]:
        yield messages
        yield (plainer := with_one_system_message(messages))
        yield in_plain_turns(plainer, lost)

    for form in forms():
        try:
            text = write(form)
            if not (lost := _lost(form, write)):
                return text
        except ContextLengthError:
            raise
        except InputError as refusal:
            refusals.append(refusal)
            lost = []
    if not lost:
        raise refusals[-1]
    role, content = form[lost[0]]["role"], form[lost[0]]["content"]
    raise InputError(f"This model's chat template leaves out the {role}'s message {content!r:.60}.")


def _lost(messages: list[Message], write: Callable[[list[Message]], str]) -> list[int]:
    """The places of the messages whose text a template skips. A trial with marks on them shows."""
    if len(messages) == 1 and messages[0]["role"] == "user":
        return []
    tag = f"{secrets.randbelow(10**12):012}"
    marked = [
        message | {"content": f"{message['content']}({tag}-{n})"} if message["content"] else message
        for n, message in enumerate(messages)
    ]
    found = set(re.findall(rf"\({tag}-(\d+)\)", write(marked)))
    return [n for n, message in enumerate(messages) if message["content"] and str(n) not in found]


def _disguised(message: Message) -> Message:
    if ASIDE not in message:
        return message
    opening, closing = _DISGUISE
    return {"role": message["role"], "content": f"{opening}{message['content'].strip()}{closing}"}
